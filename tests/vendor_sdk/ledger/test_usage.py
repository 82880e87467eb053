"""Used, leased and lost tokens, and the size of leases."""

import csv
import datetime
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import semiopen
from semiopen.formats.licensing.key_release import UNLIMITED, Check
from support.metered import Metered, counts
from support.processes import cli, cli_json
from support.requests import granter_of

pytestmark = pytest.mark.slow

HOUR, DAY = 3600, 86_400


@pytest.mark.parametrize("protocol", [1, 3])
def test_tokens_go_from_leased_to_used_or_lost_and_a_late_statement_recovers_them(
    either, clock, protocol
):
    enclave = Metered(either, either.issue(tokens=10_000, lease_tokens=1000)[1], protocol)
    enclave.renew()
    assert counts(either.ledger) == (0, 1000, 0, 9000)
    clock.now += HOUR // 2
    enclave.renew(use=643)
    clock.now += HOUR - 1
    assert counts(either.ledger) == (643, 1000, 0, 8357)
    clock.now += 1
    assert counts(either.ledger) == (643, 0, 1000, 8357)
    assert enclave.stop(use=400) == 600
    assert counts(either.ledger) == (1043, 0, 0, 8957)


def test_a_lease_grows_with_use_and_need_and_never_past_its_terms(either):
    _, path = either.issue(tokens="10M")
    idle, busy, large = (Metered(either, path) for _ in range(3))
    assert [idle.renew() for _ in range(3)] == [8192] * 3
    held = [busy.renew(use=busy.held) for _ in range(8)]
    assert held == [8192, 16_384, 49_152, 147_456, 442_368, 10**6, 10**6, 10**6]
    assert (large.renew(wanted=700_000), large.renew(wanted=10**9)) == (700_000, 10**6)
    assert Metered(either, path, protocol=2).renew() == 10**6


def test_a_request_by_file_gets_a_whole_lease_which_is_not_lost_in_transit(site, clock):
    enclave = Metered(site, site.issue(tokens="10M", nonces=1, expires="90d")[1])
    assert enclave.renew(nonce=enclave.license.nonces[0]) == 10**6
    clock.now += 29 * DAY
    assert counts(site.ledger) == (0, 10**6, 0, 9 * 10**6)


def test_a_refusal_says_where_the_tokens_are_and_still_counts_the_use(either, clock):
    _, path = either.issue(tokens=1000, lease_tokens=400)
    crashed, running = Metered(either, path), Metered(either, path)
    crashed.renew()
    clock.now += HOUR
    running.renew()
    running.renew(use=300)
    newcomer = Metered(either, path)
    (failure,) = newcomer.granter.decide(newcomer.request().request).failures
    assert "300 are used, 300 are leased to enclaves, and 400 were lost" in failure.reason
    running.use(300)
    assert running.failed_checks() == [Check.ALLOWANCE]
    assert counts(either.ledger) == (600, 0, 400, 0)


def test_an_unlimited_licence_is_metered_and_outlasts_any_claim(either):
    _, path = either.issue(tokens="unlimited", lease_tokens="1T")
    enclave = Metered(either, path)
    enclave.renew(wanted=10**12)
    enclave.use(10**12)
    assert enclave.lease().license_tokens_left == UNLIMITED
    assert counts(either.ledger) == (10**12, 10**12, 0, None)
    for _ in range(3):
        liar = Metered(either, path)
        liar.used = UNLIMITED
        assert liar.renew() == 10**12
    assert counts(either.ledger)[0] < 2**53
    assert either.ledger.licenses()[0].status(0) == "active"


def test_requests_out_of_order_or_repeated_return_nothing(either):
    enclave = Metered(either, either.issue(tokens=10_000, lease_tokens=1000)[1])
    enclave.renew()
    held_back, repeated = enclave.request().request, enclave.request().request
    assert enclave.failed_checks(repeated) == []
    enclave.renew(use=900)
    assert enclave.failed_checks(repeated) == [Check.NONCE]
    assert enclave.failed_checks(held_back) == []
    assert counts(either.ledger) == (900, 1000, 0, 8100)


@pytest.mark.filterwarnings("ignore:Licences restored")
def test_an_enclave_that_outlives_a_restore_tells_the_ledger_what_it_forgot(site, tmp_path):
    enclave = Metered(site, site.issue(tokens=10_000, lease_tokens=1000)[1])
    store = semiopen.KeyStore(site.broker_home)
    enclave.renew()
    store.backup(tmp_path / "older")
    for _ in range(3):
        enclave.renew(use=700)
    store.backup(tmp_path / "newer")
    restored = semiopen.KeyStore(tmp_path / "new")
    restored.restore(tmp_path / "older")
    ledger = semiopen.Licensing(tmp_path / "new")
    enclave.granter = granter_of(ledger)
    enclave.renew(use=50)
    assert counts(ledger) == (2150, 1000, 0, 6850)
    restored.restore(tmp_path / "newer")
    assert counts(ledger) == (2150, 1000, 0, 6850)


def test_periods_share_the_use_out_as_a_plain_diary_does(either, clock):
    _, path = either.issue(tokens="1M", lease_tokens=1000, expires="90d", lease_time="9d")
    first = datetime.datetime.fromtimestamp(clock.now, datetime.UTC).date()
    days = [first + datetime.timedelta(n) for n in range(1, 6)]
    enclaves, diary, chance = [Metered(either, path) for _ in range(3)], {}, random.Random(0)
    for day in days:
        midnight = int(datetime.datetime.combine(day, datetime.time(), datetime.UTC).timestamp())
        for second in (0, 0, DAY - 1):
            clock.now = midnight + second
            for enclave in enclaves:
                enclave.renew(use=(tokens := chance.randint(0, enclave.held)))
                diary[day] = diary.get(day, 0) + tokens
    enclaves[0].stop(use=7)
    diary[days[-1]] += 7

    def used(**period):
        return counts(either.ledger, **period)[0]

    assert {day: used(start=day, end=str(day)) for day in days} == diary
    assert used(end=days[1]) + used(start=days[2]) == used() == sum(diary.values())
    noon = f"{days[2]}T14:00+02:00"
    assert 0 < used(end=noon) == used() - used(start=noon) == used(end=f"{days[2]}T12:00")
    clock.now += 10 * DAY
    lost_on = days[-1] + datetime.timedelta(9)
    assert counts(either.ledger, start=lost_on, end=lost_on)[:3] == (0, 0, 2000)
    assert counts(either.ledger, end=days[-1])[2] == 0
    for period, cause in (
        ({"start": "01/02/2030"}, "start cannot be"),
        ({"end": "2030-02-30"}, "end cannot be"),
        ({"start": days[1], "end": days[0]}, "is empty"),
    ):
        with pytest.raises(semiopen.LicenseError, match=cause):
            used(**period)


def test_brokers_that_race_neither_overspend_nor_debit_a_request_twice(either, ledger_url):
    _, path = either.issue(tokens=1000, lease_tokens=300)
    ledgers = [semiopen.Licensing(either.broker_home, ledger=ledger_url) for _ in range(4)]
    requests = [Metered(either, path).request().request for _ in range(6)]
    with ThreadPoolExecutor(24) as pool:
        asked = [[pool.submit(granter_of(at).decide, one) for at in ledgers] for one in requests]
    grants = [{str(each.result().granted) for each in repeats} for repeats in asked]
    assert [len(each) for each in grants] == [1] * 6
    assert [grant.tokens for grant in either.ledger.grants()] == [300, 300, 300, 100]
    assert counts(either.ledger) == (0, 1000, 0, 0)


def test_a_seal_that_one_broker_has_retired_is_refused_by_the_others(either):
    enclave = Metered(either, either.issue()[1])
    with either.ledger._home.ledger.transaction() as books:
        books.retire(enclave.license.terms.seal_ids[0], 1)
    assert enclave.failed_checks() == [Check.RETIREMENT]


def test_the_command_gives_json_and_a_sheet_in_which_names_stay_text(site):
    risky = ["=1+2", "+1", "-1", "@SUM(A1)", " =1", "007", "1e5", "2030-01-02", "\uff1d1", "'x"]
    risky += ["TRUE", "May 2030", "3 PM"]
    plain = ['Zoë, "GmbH"; =1', "3M"]
    for name in [*risky, *plain]:
        _, path = site.issue(customer=name, tokens=1000 if name == "007" else "unlimited")
    Metered(site, path).renew()
    listed = cli_json("license", "usage", home=site.broker_home)["licenses"]
    sheet = cli("license", "usage", "--csv", home=site.broker_home).stdout
    assert sheet.startswith("\ufefflicense_id,customer,")
    rows = list(csv.DictReader(io.StringIO(sheet[1:])))
    names = [each["customer"] for each in listed]
    assert [row["customer"] for row in rows] == [f"'{n}" for n in names[: len(risky)]] + plain
    assert (listed[-1]["leased_tokens"], listed[-1]["tokens_left"]) == (8192, None)
    assert (rows[-1]["leased_tokens"], rows[-1]["tokens_left"]) == ("8192", "unlimited")
    (one,) = cli_json("license", "usage", "007", "--to", "2999-12-31", home=site.broker_home)[
        "licenses"
    ]
    assert (one["customer"], one["tokens_left"]) == ("007", 1000)
    assert "8,192" in cli("license", "usage", "3M", home=site.broker_home).stdout
