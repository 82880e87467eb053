"""The enclave's count of tokens and time, and its use of nonces."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import semiopen
from semiopen.formats.licensing.key_release import UNLIMITED, Challenge, Lease, Request, Statement
from semiopen.formats.wire.frames import Status
from semiopen.runtime.enclave.lease import meter as metering
from semiopen.runtime.enclave.lease.grant_sources import FileGrantSource
from semiopen.runtime.enclave.lease.key_request import KeyRequest
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.runtime.enclave.lease.meter import Meter, steady_clock
from semiopen.runtime.enclave.serving.limits import ByteBudget
from semiopen.runtime.enclave.serving.monitoring import Monitor
from support.deployment import deployed
from support.processes import wait_until
from support.requests import Asker


def lease(tokens, **terms):
    usual = {"lease_tokens": 1000, "license_tokens": 10**6, "license_tokens_left": 10**5}
    return Lease(
        number=1,
        tokens=tokens,
        seconds=100,
        transit_seconds=60,
        license_id="00" * 16,
        lease_seconds=100,
        license_expires=int(time.time()) + 10**7,
        **usual | terms,
    )


def granted(meter, tokens, **terms):
    """Returns the demand of the request that the grant answers."""
    demand = meter.open_request()[1]
    meter.credit(lease(tokens, **terms), steady_clock())
    return demand


def use(meter, tokens):
    meter.spend(tokens)
    meter.settle(tokens)


def page(meter, route):
    counts = {"clients": 0, "cache_bytes": 0}
    server = SimpleNamespace(
        status=lambda: Status.model_construct(**counts, **meter.status_fields()),
        events={"steps": 0, "refused_steps": 0, "refused_logins": 0},
    )
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(f"GET /{route} HTTP/1.0\r\n\r\n".encode())
        Monitor(server).attend(theirs)
        return ours.makefile().read()


def health(meter):
    return int(page(meter, "health").split()[1])


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source, "torch") as site:
        yield site


@pytest.fixture
def meter():
    return Meter(can_wait=True)


@pytest.fixture
def pool(meter):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        meter.close()


def waiting(meter, pool, tokens):
    before = len(meter._waiting)
    call = pool.submit(use, meter, tokens)
    wait_until(lambda: len(meter._waiting) > before)
    return call


def test_racing_calls_never_spend_more_than_the_lease():
    meter = Meter(can_wait=False)
    meter.credit(lease(1000), steady_clock())
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(use, meter, 7) for _ in range(200)]
    assert sum(call.exception() is None for call in calls) == 142
    assert meter.close() == 994
    with pytest.raises(semiopen.LicenseError, match="has ended"):
        meter.spend(1)


@pytest.mark.parametrize(("age", "most"), [(50, 100), (130, 30), (200, 0)])
def test_an_answer_that_was_held_back_gives_a_shorter_lease(age, most):
    meter = Meter(can_wait=False)
    meter.credit(lease(10), steady_clock() - age)
    assert most - 10 < meter.status_fields()["seconds_left"] <= most
    assert meter.has_ended == (most == 0)


def test_small_calls_wait_behind_a_large_one():
    meter = Meter(can_wait=True)
    meter.credit(lease(500), steady_clock())
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(meter.spend, 995)
        wait_until(lambda: meter._waiting)
        small = pool.submit(meter.spend, 5)
        wait_until(lambda: len(meter._waiting) == 2 or small.done())
        assert meter.tokens_left == 500
        meter.credit(lease(500), steady_clock())
    assert (large.exception(), small.exception(), meter.tokens_left) == (None, None, 0)


def test_a_renewal_is_due_at_half_of_a_small_lease_and_no_sooner(meter, pool):
    granted(meter, 100)
    due = pool.submit(meter.await_renewal_due)
    use(meter, 50)
    time.sleep(0.1)
    assert not due.done()
    use(meter, 1)
    assert due.result(30)
    assert granted(meter, 151).used_tokens == 51
    due = pool.submit(meter.await_renewal_due)
    use(meter, 100)
    time.sleep(0.1)
    assert not due.done()
    use(meter, 1)
    assert due.result(30)


def test_a_request_asks_for_all_that_waits_and_a_grant_is_shared_out_at_once(meter, pool):
    granted(meter, 100)
    calls = [waiting(meter, pool, tokens) for tokens in (700, 600, 50)]
    assert granted(meter, 900).wanted_tokens == 1350
    # Were the first call's tokens still in the lease, the next request would get none.
    assert meter.tokens_left == 300
    assert granted(meter, 350).wanted_tokens == 650
    assert [call.exception(30) for call in calls] == [None] * 3


def test_a_call_larger_than_any_lease_is_refused_once_the_vendor_has_heard_of_it(meter, pool):
    granted(meter, 100)
    meter.open_request()
    call = waiting(meter, pool, 1500)
    meter.credit(lease(0), steady_clock())
    use(meter, 1)
    assert not call.done()
    assert granted(meter, 901).wanted_tokens == 1500
    assert "whole lease only 1,000" in str(call.exception(30))
    assert (meter.tokens_left, meter.notices(), granted(meter, 0).wanted_tokens) == (1000, {}, 0)


def test_reported_use_leaves_out_what_may_yet_be_refunded(meter, pool):
    granted(meter, 100)
    use(meter, 7)
    meter.spend(20)
    assert granted(meter, 0).used_tokens == 7
    final = pool.submit(meter.close)
    wait_until(lambda: meter.has_ended)
    meter.settle(20, refunded=15)
    assert final.result(30) == 12


def test_a_call_outlasts_an_outage_but_not_a_refusal(meter, pool):
    granted(meter, 10)
    call = waiting(meter, pool, 20)
    for _ in range(10):
        meter.note_trouble("The broker is down.", may_pass=True)
    use(meter, 1)  # What there is need not wait for that.
    time.sleep(0.1)
    granted(meter, 11)
    assert call.exception(30) is None
    call = waiting(meter, pool, 20)
    for _ in range(2):
        meter.note_trouble("It is revoked.")
    assert "It is revoked." in str(call.exception(30))


def test_calls_wait_only_a_moment_in_a_long_outage_and_health_returns_after_it(meter, monkeypatch):
    monkeypatch.setattr(metering, "_LAST_CHANCE_SECONDS", 0.05)
    granted(meter, 10)
    with monkeypatch.context() as patch:
        patch.setattr(metering, "steady_clock", lambda: steady_clock() - metering.OUTAGE_SECONDS)
        meter.note_trouble("The broker is down.", may_pass=True)
    began = time.monotonic()
    with pytest.raises(semiopen.LicenseError, match=r"10 left\. The broker is down"):
        meter.spend(20)
    assert time.monotonic() - began < metering.OUTAGE_SECONDS / 2
    assert health(meter) == 503
    assert granted(meter, 10).wanted_tokens == 20
    assert health(meter) == 200


def test_a_small_lease_is_not_taken_for_a_spent_licence(meter):
    granted(meter, 10)
    meter.note_trouble("The broker is down.", may_pass=True)
    assert meter.notices() == {}
    use(meter, 10)
    assert (health(meter), *meter.notices()) == (503, "lease_tokens")
    granted(meter, 10)
    use(meter, 10)
    assert (health(meter), meter.notices()) == (200, {})
    granted(meter, 0, license_tokens_left=0)
    assert (health(meter), *meter.notices()) == (503, "license_tokens")


def test_an_unlimited_licence_reads_as_infinite(meter):
    granted(meter, 10, license_tokens=UNLIMITED, license_tokens_left=UNLIMITED)
    assert "semiopen_enclave_license_tokens_left +Inf\n" in page(meter, "metrics")
    assert meter.notices() == {}


def test_health_fails_from_a_refused_call_until_tokens_come():
    meter = Meter(can_wait=False)
    granted(meter, 5)
    assert health(meter) == 200
    with pytest.raises(semiopen.LicenseError, match="5 left"):
        meter.spend(6)
    assert health(meter) == 503
    granted(meter, 5)
    assert health(meter) == 200


def test_a_restart_loop_uses_up_no_nonce_and_only_an_answer_does(site, monkeypatch):
    class Broken:
        tee = "simulated"

        def attest(self, report_data):
            raise semiopen.EnclaveError("The quote service is down.")

    def crash(_):
        raise KeyboardInterrupt

    def start(attester=None):
        leasing = Leasing(Asker(site, path, attester).identity, FileGrantSource(exchange, path))
        leasing.start()

    license_id, path = site.issue(broker=None, nonces=3)
    exchange, nonces = site.folder / "exchange", []
    for _ in range(5):
        with pytest.raises(semiopen.EnclaveError, match="is down"):
            start(Broken())
    assert not list(exchange.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", crash)
        for _ in range(7):
            with pytest.raises(KeyboardInterrupt):
                start()
            nonces.append(json.loads((exchange / "request.json").read_text())["claims"]["nonce"])
    assert len(set(nonces[:3])) == 3, "one that may have been carried comes last"

    def carry(_):
        site.ledger.grant(exchange / "request.json", exchange / "answer.json")

    monkeypatch.setattr(time, "sleep", carry)
    for _ in range(3):
        start()
    assert len(site.ledger.grants(license_id)) == 3
    with pytest.raises(semiopen.LicenseError, match="no unused nonce"):
        start()


@pytest.mark.parametrize("blocked", ["answer.read.json", "used-nonces.txt"])
def test_a_carried_answer_counts_though_its_folder_cannot_be_written(
    site, tmp_path, monkeypatch, blocked
):
    def carry(_):
        if not (tmp_path / "answer.json").exists():
            site.ledger.grant(tmp_path / "request.json", tmp_path / "answer.json")
            (tmp_path / blocked).mkdir()

    _, path = site.issue(broker=None)
    leasing = Leasing(Asker(site, path).identity, FileGrantSource(tmp_path, path))
    monkeypatch.setattr(time, "sleep", carry)
    assert leasing._ask().grant.lease.tokens == 100_000


@pytest.mark.parametrize(("offered", "version"), [([1], 1), ([1, 2], 1), ([1, 2, 3, 9], 2)])
def test_a_request_has_a_demand_just_when_its_protocol_does(site, offered, version):
    asker = Asker(site, site.issue()[1])
    offer = Challenge(nonce=asker.granter.challenge().nonce, protocols=offered)
    pending = KeyRequest(asker.identity, offer.to_bytes())
    fields = json.loads(pending.request.to_bytes())
    assert (fields["format_version"], "demand" in fields["claims"]) == (version, version == 2)
    answer = asker.granter.decide(Request.from_fields(fields, "It"))
    assert pending.accept(answer.to_bytes()).grant.lease.tokens == (100_000, 8192)[version - 1]
    with pytest.raises(semiopen.FormatError, match="does not agree with its protocol"):
        Request.from_fields(fields | {"protocol": 2 if version == 2 else 3}, "It")


def test_a_lost_answer_is_handed_back_though_the_next_try_is_refused(site):
    license_id, path = site.issue()
    asker, source = Asker(site, path), SimpleNamespace(is_manual=False)

    def lose_the_first(request):
        answer = asker.granter.decide(Request.parse(request, "It"))
        if answer.granted:
            site.ledger.revoke(license_id)
            raise semiopen.GrantError("The line dropped.")
        return answer.to_bytes()

    source.challenge = lambda: asker.granter.challenge().to_bytes()
    source.exchange = lose_the_first
    source.report = lambda data: asker.granter.settle(Statement.parse(data, "It"))
    leasing = Leasing(asker.identity, source)
    with pytest.raises(semiopen.RefusalError):
        leasing.start()
    assert site.state(license_id).spent > 0
    leasing.stop()
    assert site.state(license_id).spent == 0


def test_memory_in_hand_is_refused_until_it_is_given_back():
    budget = ByteBudget(10)
    with budget.holding(6), pytest.raises(semiopen.EnclaveError), budget.holding(5):
        pass
    with budget.holding(10):
        pass
