"""Who may say what in a sync, and what an onlooker sees."""

import base64
import contextlib
import http.client
import re
import time

import pytest

import semiopen
from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.administration import messages, sync
from semiopen.vendor_sdk.administration.channel import Channel
from semiopen.vendor_sdk.administration.merging import AccountCopy
from semiopen.vendor_sdk.administration.messages import Fetched, Task
from semiopen.vendor_sdk.administration.responder import Responder
from semiopen.vendor_sdk.broker import http_gate
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.ledger.usage_records import AccountUsage, EnclaveUsage, Report
from support.fleet import states


@pytest.fixture
def traffic(monkeypatch):
    """Each request that the builder sends, as route, headers and body, with its answer."""
    seen, send = [], Channel._send

    def recording(channel, request, *limits):
        status, answer = send(channel, request, *limits)
        seen.append((request.selector, dict(request.headers), request.data, answer))
        return status, answer

    monkeypatch.setattr(Channel, "_send", recording)
    return seen


def post(broker, route, headers, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", broker.port, 30)) as client:
        client.request("POST", route, body, headers)
        response = client.getresponse()
        return response.status, response.read()


def orders_in(traffic):
    return [each[:3] for each in traffic if each[0] == messages.ORDER_ROUTE]


def unsent_order(fleet, broker, monkeypatch, task=None):
    kept = []

    def keep(_, route, body, headers, *limits):
        if route == messages.HELLO_ROUTE:
            return post(broker, route, headers, body)[1]
        kept.extend((route, headers, body))
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
        patch.setattr(Channel, "_post", keep)
        ask(fleet, broker, task or Task(wants_survey=True))
    return kept


def ask(fleet, broker, task, root=None, ledger=None):
    root = root or fleet.builder._home.keyring.signing_root(None)[0]
    channel = Channel(broker.url, broker.fingerprint, None)
    return channel.ask(root, ledger or broker._home.ledger.id, task)


def unwrapped(data):
    """The bytes, with all that any run of base64 in them holds, at any depth."""
    runs = re.findall(rb"(?:[A-Za-z0-9+/]{4}){8,}", data)
    return data + b"".join(unwrapped(base64.b64decode(run)) for run in runs)


def test_an_onlooker_sees_no_key_name_or_id(fleet, traffic):
    broker = fleet.start()
    license_id, _ = fleet.issue(broker, customer="Hidden Customer")
    fleet.join(broker)
    seen = b"".join(unwrapped(repr(h).encode() + body + answer) for _, h, body, answer in traffic)
    seal_id = semiopen.inspect(fleet.package).seal_id
    key = fleet.builder._home.keyring.seal(seal_id)[1]
    assert b"semiopen.admin-introduction" in seen, "this looks inside envelopes"
    for text in ("Hidden Customer", license_id, seal_id, broker._home.ledger.id, "admin-order"):
        assert text.encode() not in seen
    assert key[:24] not in seen


def test_a_replay_is_refused_by_that_broker_by_another_and_after_a_restart(fleet, traffic):
    broker, other = fleet.start(), fleet.start()
    fleet.issue(broker)
    fleet.join(broker)
    orders = orders_in(traffic)
    assert len(orders) > 3
    assert {post(each, *order)[0] for each in (broker, other) for order in orders} == {403}
    broker.stop()
    restarted = fleet.start(broker.folder, port=broker.port)
    assert {post(restarted, *order)[0] for order in orders} == {403}
    fleet.sync(restarted)


def test_an_order_that_was_held_back_or_whose_task_was_changed_is_refused(fleet, monkeypatch):
    broker = fleet.start()
    good, changed, late = (unsent_order(fleet, broker, monkeypatch) for _ in range(3))
    assert post(broker, *good)[0] == 200
    assert post(broker, *changed[:2], good[2])[0] == 403
    later = time.time() + messages.ORDER_SECONDS + 5
    monkeypatch.setattr(time, "time", lambda: later)
    assert b"stale" in post(broker, *late)[1]


def test_only_the_pinned_root_is_obeyed_and_only_for_this_ledger(fleet):
    broker = fleet.start()
    with pytest.raises(semiopen.GrantError, match=r"answered 403\. .* not its root's"):
        ask(fleet, broker, Task(wants_survey=True), root=SigningKey.generate())
    keys = fleet.builder._home.keyring.for_broker(semiopen.inspect(fleet.package).package_id)
    with pytest.raises(semiopen.LicenseError, match="for another ledger"):
        ask(fleet, broker, Task(keys=keys), ledger="0" * 32)
    assert not semiopen.KeyStore(broker.folder).catalog().seals


def test_a_broker_never_takes_the_root_or_loses_its_own_key(fleet):
    broker, keyring = fleet.start(), fleet.builder._home.keyring
    keys = keyring.for_broker(semiopen.inspect(fleet.package).package_id)
    retirement = StoreContents(catalog=Catalog(retired={broker.fingerprint: 1}))
    for sent in (keyring.read(), keys.merged(retirement)):
        with pytest.raises(semiopen.LicenseError, match="not all root"):
            ask(fleet, broker, Task(keys=sent))
    assert broker._home.keyring.read().secrets.keys() == {broker.fingerprint}


def test_a_stranger_is_refused_before_its_body_is_read(fleet):
    broker, huge = fleet.start(), {"Content-Length": str(10**8)}
    for order, status in (("", 400), ("?", 400), ("A" * 8000, 400), ("A" * 2000, 403)):
        assert (
            post(broker, messages.ORDER_ROUTE, huge | {"Semiopen-Order": order}, b"")[0] == status
        )
    assert post(broker, messages.HELLO_ROUTE, {"Content-Length": "5000"}, b"")[0] == 413


@pytest.mark.slow
def test_the_builder_may_take_longer_than_a_stranger_to_send(fleet, monkeypatch):
    broker = fleet.start()
    route, headers, body = unsent_order(fleet, broker, monkeypatch)
    monkeypatch.setattr(http_gate, "_REQUEST_SECONDS", 0.4)

    def slowly():
        yield body[:1]
        time.sleep(0.9)
        yield body[1:]

    assert post(broker, route, headers, slowly())[0] == 200
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        post(broker, "/v1/grant", {}, slowly())


def test_nothing_is_sent_to_a_server_without_the_pinned_key(fleet, traffic, monkeypatch):
    broker, impostor = fleet.start(), fleet.start()
    license_id, _ = fleet.issue(impostor)
    result = fleet.sync(impostor, fingerprint=broker.fingerprint, ok=False)
    assert "no key with that fingerprint" in result.error.message
    named = Responder._key_named
    monkeypatch.setattr(Responder, "_key_named", lambda self, _: named(self, impostor.fingerprint))
    result = fleet.sync(impostor, fingerprint=broker.fingerprint, ok=False)
    assert "is not broker" in result.error.message
    assert not orders_in(traffic)
    assert not fleet.administration.brokers()
    assert states(fleet.builder)[license_id].moved_at is None


def test_an_old_introduction_is_not_believed(fleet, traffic, monkeypatch):
    broker = fleet.start()
    fleet.join(broker)
    monkeypatch.setattr(Channel, "_send", lambda *_: (200, traffic[0][3]))
    assert "another greeting" in fleet.sync(broker, ok=False).error.message


def test_a_reply_must_be_the_brokers_and_for_this_order(fleet, monkeypatch):
    broker, carry_out = fleet.start(), Responder.carry_out
    for change, message in (
        ({"key": SigningKey.generate()}, "is signed by key"),
        ({"sha256": "0" * 64}, "another order"),
    ):

        def changed(self, admitted, body, change=change):
            return carry_out(self, type(admitted)(**vars(admitted) | change), body)

        monkeypatch.setattr(Responder, "carry_out", changed)
        assert message in fleet.join(broker, ok=False).error.message


def test_a_replaced_key_is_obeyed_no_more(fleet):
    broker = fleet.start()
    fleet.join(broker)
    broker.fingerprint = broker.administration.init_broker(replace_key=True)
    fleet.sync(broker, ok=False)
    fleet.join(broker)
    assert [each.fingerprint for each in fleet.administration.brokers()] == [broker.fingerprint]


def test_a_pinned_broker_cannot_switch_to_the_builders_other_root(fleet, monkeypatch):
    broker = fleet.start()
    fleet.join(broker)
    pins, keys = fleet.administration.brokers(), broker._home.keyring.read().secrets
    other, _ = (store := semiopen.KeyStore(fleet.new_path("other"))).create()
    store.backup(backup := fleet.new_path("backup"))
    with pytest.warns(semiopen.SemiOpenWarning, match="still signs with"):
        semiopen.KeyStore().restore(backup)
    root, named = fleet.builder._home.find_root(other), Responder._key_named
    monkeypatch.setattr(Responder, "_key_named", lambda *given: (named(*given)[0], root))
    for attempt in (fleet.sync, fleet.join):
        assert f"now names {other}" in attempt(broker, ok=False).error.message
    assert (fleet.administration.brokers(), broker._home.keyring.read().secrets) == (pins, keys)


@pytest.mark.parametrize("step", ["_place", "pin", "_send_keys"])
def test_a_sync_under_way_does_not_undo_a_forget(fleet, monkeypatch, step):
    broker = fleet.start()
    fleet.join(broker)
    license_id, _ = fleet.issue(broker)
    owner, keys = sync.pins if step == "pin" else sync._Sync, broker._home.keyring.read().secrets
    go_on = getattr(owner, step)

    def forgetting(*args, **kwargs):
        type(fleet.administration)(fleet.builder_home).forget_broker(broker.url)
        semiopen.KeyStore().rotate()
        return go_on(*args, **kwargs)

    monkeypatch.setattr(owner, step, forgetting)
    assert "was forgotten" in fleet.sync(broker, ok=False).error.message
    assert (fleet.administration.brokers(), broker._home.keyring.read().secrets) == ([], keys)
    assert (states(fleet.builder)[license_id].moved_at is None) == (step == "_place")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("enclaves", "reports", "is_returned"),
    [(1100, 0, False), (1100, 1, True), (200, 1, True), (1, 200, True)],
)
def test_no_usage_is_taken_that_could_not_be_added_up(
    fleet, monkeypatch, enclaves, reports, is_returned
):
    broker, most = fleet.start(), 2**53 - 1
    license_id, _ = fleet.issue(broker)
    fleet.join(broker)
    counts = {"key": b"", "leases": 1, "granted": most, "returned": most if is_returned else None}
    results = []
    for turn in range(2):
        names = [f"{turn}{number:063x}" for number in range(enclaves)]
        usage = AccountUsage(
            enclaves=[EnclaveUsage(enclave=name, **counts) for name in names],
            reports=[
                Report(enclave=name, is_statement=False, reported_at=when, used=most)
                for name in names
                for when in range(reports)
            ],
        )
        copy = AccountCopy(license_id=license_id, revoked_at=None, usage=usage)
        monkeypatch.setattr(Responder, "_fetch", lambda *_, c=copy: [Fetched(account=c, spent=0)])
        results += fleet.administration.sync()
    assert results[0].ok == (enclaves < 1100), "what fits once must not fit again and again"
    assert "impossible usage" in results[1].error.message


def test_a_broker_that_lies_harms_only_its_own_licences(fleet, monkeypatch):
    broker = fleet.start()
    (own, _), (other, _) = fleet.issue(broker), fleet.issue(None)
    fleet.join(broker)
    huge = [
        EnclaveUsage(enclave=digit * 64, key=b"", leases=1, granted=2**53 - 1, returned=None)
        for digit in "12"
    ]
    for copy in (
        AccountCopy(license_id=other, revoked_at=1),
        AccountCopy(license_id=own, revoked_at=1, usage=AccountUsage(enclaves=huge, reports=[])),
    ):
        monkeypatch.setattr(Responder, "_fetch", lambda *_, c=copy: [Fetched(account=c, spent=0)])
        fleet.sync(broker, ok=False)
    assert not any(state.revoked_at or state.spent for state in states(fleet.builder).values())
