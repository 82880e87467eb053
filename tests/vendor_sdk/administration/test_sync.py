"""What a sync sends and fetches, and where each licence is then open."""

import json
import time

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Check
from semiopen.vendor_sdk.administration import fetching, responder, sync
from semiopen.vendor_sdk.administration.channel import Channel
from support.fleet import states, used
from support.processes import cli, cli_json


def seals_of(broker):
    return set(semiopen.KeyStore(broker.folder).catalog().seals)


def test_licences_go_out_and_usage_and_revocations_come_back(fleet):
    broker = fleet.start()
    (first, path), (second, other_path) = fleet.issue(broker), fleet.issue(broker)
    result = fleet.join(broker)
    assert (result.licenses, result.licenses_sent, result.keys_sent) == (2, 2, 2)
    assert fleet.asker(fleet.builder, path).failed_checks(), "the builder grants it no more"
    fleet.use(broker, path, 123)
    fleet.use(broker, path, 1000)
    semiopen.Licensing(broker.folder).revoke(second)
    fleet.builder.renew(first, add_tokens=5)
    assert fleet.sync(broker).licenses_sent == 1
    assert used(fleet.builder) == {first: 1123, second: 0}
    assert states(fleet.builder)[second].revoked_at
    assert states(broker)[first].tokens_left == 1_000_005 - 1123
    with pytest.raises(semiopen.LicenseError, match="still works"):
        fleet.builder.revoke(first)
    fleet.sync(broker)
    for each in (path, other_path):
        assert fleet.asker(broker, each).failed_checks() == [Check.REVOCATION]


def test_a_repeat_sends_nothing_and_rewrites_no_key_store(fleet):
    broker = fleet.start()
    fleet.issue(broker)
    fleet.join(broker)
    stores = [home / "keys/keystore.json" for home in (broker.folder, fleet.builder_home)]
    before = [store.stat().st_mtime_ns for store in stores]
    for result in (fleet.join(broker), *fleet.administration.sync()):
        assert (result.ok, result.licenses, result.licenses_sent, result.keys_sent) == (1, 1, 0, 0)
    assert [store.stat().st_mtime_ns for store in stores] == before
    assert broker.administration.init_broker() == broker.fingerprint


def test_a_broker_gets_only_its_own_licences_and_their_seals(fleet):
    one, other = fleet.start(), fleet.start()
    copies = [semiopen.rekey(fleet.package, fleet.new_path("copy")).output for _ in range(2)]
    first, _ = fleet.issue(one.url.upper().replace("HTTP", "http") + "/")
    second, _ = fleet.issue(other, copies[0])
    air_gapped, _ = fleet.issue(None, copies[1])
    with pytest.warns(
        semiopen.SemiOpenWarning, match=f"were not sent: 1. Acme's names {other.url}"
    ):
        fleet.join(one)
    fleet.join(other)
    assert (states(one).keys(), states(other).keys()) == ({first}, {second})
    assert states(fleet.builder)[air_gapped].moved_at is None
    assert seals_of(one) == {semiopen.inspect(fleet.package).seal_id}
    assert seals_of(other) == {semiopen.inspect(copies[0]).seal_id}
    catalog = semiopen.KeyStore().catalog()
    expected = {*seals_of(one), *catalog.grant_keys, one.fingerprint}
    assert one._home.keyring.read().secrets.keys() == expected


def test_an_alias_brings_the_licences_that_name_a_load_balancer(fleet):
    broker = fleet.start()
    fleet.join(broker, aliases="https://Keys.example.com:443/")
    license_id, _ = fleet.issue("https://keys.example.com")
    fleet.sync(broker)
    assert states(broker).keys() == {license_id}


def test_a_retirement_and_a_new_grant_key_reach_the_broker(fleet):
    broker = fleet.start()
    asker = fleet.asker(broker, fleet.issue(broker)[1])
    fleet.join(broker)
    new_key = semiopen.KeyStore().rotate()
    result = fleet.sync(broker)
    assert (result.keys_sent, result.retirements_sent) == (1, 1)
    granted = asker.granter.decide(asker.request().request).granted
    assert granted.grant.signatures[0].keyid == new_key
    with pytest.warns(semiopen.SemiOpenWarning):
        seal_id = fleet.builder.retire(fleet.package)
    fleet.sync(broker)
    assert asker.failed_checks() == [Check.RETIREMENT]
    with broker._home.ledger.reading() as books:
        assert books.is_retired(seal_id)


@pytest.mark.slow
@pytest.mark.parametrize("is_delivered", [False, True])
def test_after_any_lost_message_no_licence_is_open_twice_and_a_retry_works(
    fleet, monkeypatch, is_delivered
):
    ask = Channel.ask
    for lost in range(20):
        broker, count = fleet.start(), iter(range(100))
        license_id, path = fleet.issue(broker)

        def losing(*arguments, count=count, lost=lost):
            is_lost = next(count) == lost
            reply = ask(*arguments) if is_delivered or not is_lost else None
            if is_lost:
                raise semiopen.GrantError("Lost.")
            return reply

        with monkeypatch.context() as patch:
            patch.setattr(Channel, "ask", losing)
            (result,) = fleet.administration.sync(broker.url, fingerprint=broker.fingerprint)
        assert license_id not in states(broker) or states(fleet.builder)[license_id].moved_at
        fleet.join(broker)
        fleet.use(broker, path, 1)
        fleet.administration.forget_broker(broker.url)  # Or the next sync would ask it too.
        if result.ok:
            break
    assert 3 < lost < 19


def test_a_licence_that_names_two_ledgers_opens_in_one(fleet):
    one, other = fleet.start(), fleet.start()
    license_id, _ = fleet.issue([one.url, other.url])
    fleet.join(one)
    for options in ({"fingerprint": other.fingerprint}, {"reopen": True}):
        (left_out,) = fleet.sync(other, ok=False, **options).left_out
        assert left_out.license_id == license_id
        assert f"ledger of {one.url}" in left_out.reason
    assert not states(other)
    assert not seals_of(other)


def test_a_broker_that_was_set_up_by_file_joins_and_an_unimported_export_is_reported(fleet):
    broker = fleet.start()
    imported, path = fleet.issue(None)
    fleet.administration.export_keys(fleet.package, file := fleet.new_path("x"), air_gapped=True)
    broker.administration.import_keys(file)
    fleet.use(broker, path, 77)
    stranded, _ = fleet.issue(broker)
    fleet.administration.export_keys(fleet.package, fleet.new_path("never-imported"))
    assert [each.license_id for each in fleet.join(broker, ok=False).left_out] == [stranded]
    assert (used(fleet.builder)[imported], states(broker).keys()) == (77, {imported})
    fleet.sync(broker, reopen=True)
    assert states(broker).keys() == {imported, stranded}


def test_many_batches_and_pages_add_up(fleet, monkeypatch):
    for module in (sync, responder):
        monkeypatch.setattr(module, "BATCH_BYTES", 1)
    monkeypatch.setattr(fetching, "_FETCHES_PER_TASK", 2)
    broker = fleet.start()
    issued = [fleet.issue(broker) for _ in range(3)]
    fleet.join(broker)
    for tokens, (_, path) in enumerate(issued, 1):
        fleet.use(broker, path, tokens)
    fleet.sync(broker)
    assert list(used(fleet.builder).values()) == [1, 2, 3]


def test_use_that_a_slow_clock_dated_long_ago_is_still_fetched(fleet, monkeypatch):
    broker = fleet.start()
    license_id, path = fleet.issue(broker)
    fleet.join(broker)
    fleet.use(broker, path, 5)
    fleet.sync(broker)
    with monkeypatch.context() as patch:
        earlier = time.time() - 7 * 3600
        patch.setattr(time, "time", lambda: earlier)
        fleet.use(broker, path, 40)
    fleet.sync(broker)
    assert used(fleet.builder) == {license_id: 45}


def test_init_refuses_the_builders_home_and_needs_to_know_the_root(fleet, tmp_path):
    with pytest.raises(semiopen.KeyStoreError, match="is the builder's home"):
        fleet.administration.init_broker()
    with pytest.raises(semiopen.MissingKeyError, match="--vendor-key"):
        type(fleet.administration)(tmp_path / "empty").init_broker()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "No broker is known yet"),
        ({"url": "http://127.0.0.1:1"}, "No broker is known at"),
        ({"reopen": True}, "Give its URL"),
        ({"url": "broker:8750"}, "http or https"),
        ({"url": "http://me:secret@127.0.0.1"}, "no user name"),
        ({"url": "http://127.0.0.1:99999"}, "http or https"),
        ({"url": "http://127.0.0.1:1", "fingerprint": "abc"}, "64 hex digits"),
        ({"url": "http://127.0.0.1:1", "certificate": __file__}, "no PEM certificate"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_sent(fleet, arguments, message):
    with pytest.raises(semiopen.SemiOpenError, match=message) as caught:
        fleet.administration.sync(**arguments)
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_the_commands(fleet):
    one, other = fleet.start(), fleet.start()
    fleet.issue(one)
    assert cli("broker", "init", home=one.folder).stdout == one.fingerprint + "\n"
    out = cli("broker", "sync", one.url, "--fingerprint", one.fingerprint.upper()).stdout
    assert out == f"{one.url}: in step. Licences: 1. Sent: licences 1, keys 2, retirements 0.\n"
    fleet.join(other)
    other.stop()
    failed = cli("broker", "sync", "--json", check=False)
    assert "cannot be reached" in failed.stderr
    by_url = {each["url"]: each["ok"] for each in json.loads(failed.stdout)["brokers"]}
    assert by_url == {one.url: True, other.url: False}
    cli("broker", "forget", other.url)
    assert [each["url"] for each in cli_json("broker", "list")["brokers"]] == [one.url]
    assert cli_json("broker", "sync")["ok"]
