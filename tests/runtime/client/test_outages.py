"""A server's sequences on enclaves that restart, freeze, run out of tokens, or are several."""

import signal
import threading

import pytest

import semiopen
from semiopen.formats.errors import EnclaveError, LicenseError
from semiopen.runtime.client import connection
from semiopen.runtime.client.remote_enclaves import RemoteEnclaves
from semiopen.runtime.client.sequences import lanes, routing
from support.processes import enclave_process, wait_until
from support.sequences import Asker, text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning")]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lanes, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(lanes, "_PATIENCE_SECONDS", 0.2)


def started(site, *arguments, count=1, **terms):
    """The licence's id and file, and its enclaves."""
    license_id, license = site.issue(**terms)
    site.start_broker()
    enclaves = [site.start_enclave(license, *arguments) for _ in range(count)]
    return license_id, license, [each.ready() for each in enclaves]


def asker_of(site, stock, enclaves, **options):
    model = site.load(enclave=[each.file for each in enclaves])
    return Asker(model._stitch.boundary, stock, **options)


def used(enclave):
    return semiopen.enclave_status(enclave.file).tokens_used


def test_a_child_that_dies_is_replaced(stock, model):
    asker, tokens = Asker(model._stitch.boundary, stock), text(12, 0)
    asker.answer(("a", tokens[:10], 0), ("b", tokens[:5] + text(3, 1), 0))
    enclave_process(model).kill()
    enclave_process(model).wait()
    asker.answer(("a", tokens[:11], 10))
    assert asker.cost(("a", tokens, 11)) == 1


def test_checks_start_no_child_after_close_and_replace_a_killed_one_only_once(stock, model):
    asker = Asker(model._stitch.boundary, stock)
    asker.client.close()
    closed = enclave_process(model)
    assert "was stopped" in str(asker.sequences.trouble())
    assert enclave_process(model) is closed
    asker.answer(("a", text(5, 0), 0))

    def kill():
        process = enclave_process(model)
        process.kill()
        process.wait()
        return process

    kill()
    wait_until(lambda: not asker.sequences.trouble() and enclave_process(model).poll() is None)
    killed = kill()
    assert "keeps ending" in str(asker.sequences.trouble())
    assert enclave_process(model) is killed
    asker.answer(("a", text(6, 0), 5))


def test_the_only_enclave_restarts_freezes_and_stays_away(site, stock, monkeypatch):
    _, license, (enclave,) = started(site)
    asker, tokens = asker_of(site, stock, [enclave]), text(20, 0)
    asker.answer(("a", tokens[:10], 0))

    enclave.stop()
    assert "cannot be reached" in str(asker.sequences.trouble())
    enclave = site.start_enclave(license, file=enclave.file)
    asker.answer(("a", tokens[:11], 10))
    assert asker.sequences.trouble() is None

    with monkeypatch.context() as patch:
        patch.setattr(RemoteEnclaves, "reconnect_seconds", 0.5)
        patch.setattr(connection, "_LOGIN_SECONDS", 0.5)
        enclave.process.send_signal(signal.SIGSTOP)
        (frozen,) = asker.ask(("a", tokens[:12], 11))
        assert isinstance(frozen, EnclaveError)
        assert "timed out" in str(frozen)

        enclave.kill()
        patch.setattr(routing, "_RETRY_SECONDS", None)  # Any further wait would raise.
        (gone,) = asker.ask(("a", tokens[:12], 11))
        assert "cannot be reached" in str(gone)

    site.start_enclave(license, file=enclave.file).ready()
    wait_until(lambda: asker.sequences.trouble() is None)
    asker.answer(("a", tokens, 11))


def test_an_enclave_that_lets_clients_in_but_computes_nothing_is_given_up_on(site, stock):
    stuck = (
        "import time\nfrom semiopen.runtime.enclave.lease.meter import Meter\n"
        "Meter.spend = lambda *_: time.sleep(600)"
    )
    site.start_broker()
    enclave = site.start_enclave(site.issue()[1], prelude=stuck).ready()
    (failure,) = asker_of(site, stock, [enclave], step_seconds=1).ask(("a", text(4, 0), 0))
    assert "has not answered a step in 1 seconds" in str(failure)


def test_a_slow_step_is_waited_for_and_a_spent_licence_recovers(site, stock):
    license_id, _, (enclave,) = started(site, tokens=30, lease_tokens=30)
    asker, tokens = asker_of(site, stock, [enclave]), text(40, 0)
    asker.answer(("a", tokens[:25], 0))
    assert asker.sequences.trouble() is None

    # The refusal takes two attempts at renewal, which is longer than the patience of this test.
    refused, remembered = asker.ask(("a", tokens, 25), ("b", tokens[:20], 0))
    assert isinstance(refused, LicenseError)
    assert not isinstance(remembered, Exception)
    assert "top up" in str(asker.sequences.trouble())

    site.builder.renew(license_id, add_tokens="100")
    site.transfer()
    wait_until(lambda: asker.sequences.trouble() is None)  # With no call to prompt it.
    assert asker.cost(("a", tokens, 25)) == 15


@pytest.mark.parametrize("protocol", [2, pytest.param(1, marks=pytest.mark.system)])
def test_a_step_that_a_lease_or_the_licence_cannot_cover_is_split(
    site, stock, monkeypatch, protocol
):
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (protocol,))
    _, _, enclaves = started(site, tokens=100, lease_tokens=20)
    asker, long = asker_of(site, stock, enclaves), text(90, 0)
    assert asker.cost(("b", text(12, 1), 0), ("c", text(12, 2), 0), ("a", long[:45], 0)) == 69

    # Of the 31 that are left, none goes to a sequence that cannot be finished.
    *answered, refused = asker.ask(("b", text(15, 1), 12), ("d", long[:50], 0), ("a", long, 45))
    assert not any(isinstance(each, Exception) for each in answered)
    assert isinstance(refused, LicenseError)
    assert "top up" in str(refused)
    assert asker.used() == 69 + 3 + 5


@pytest.mark.parametrize("can_crop", [True, pytest.param(False, marks=pytest.mark.system)])
def test_sequences_that_overflow_the_enclaves_cache_still_advance(site, stock, can_crop):
    _, _, enclaves = started(site, "--cache-mib", 1)
    asker = asker_of(site, stock, enclaves, can_crop=can_crop)
    texts = [text(100, 99) + text(140, seed) for seed in range(24)]
    asker.answer(*((key, tokens[:238], 0) for key, tokens in enumerate(texts)))
    for end in (239, 240):
        asker.answer(*((key, tokens[:end], end - 1) for key, tokens in enumerate(texts)))
    assert asker.client.status().replays


def test_several_enclaves_share_the_load_and_stand_in_for_each_other(site, stock, monkeypatch):
    _, license, enclaves = started(site, count=2)
    asker, system = asker_of(site, stock, enclaves), text(40, 99)
    chats = [system + text(20, seed) for seed in range(12)]
    for key, tokens in enumerate(chats):
        asker.answer((key, tokens, 0))
    assert list(map(used, enclaves)) == [40 + 6 * 20] * 2

    with monkeypatch.context() as patch:
        both, answer = threading.Barrier(2, timeout=60), lanes.Lane.answer
        patch.setattr(lanes.Lane, "answer", lambda *given: (both.wait(), answer(*given))[1])
        asker.answer(*((key, [*tokens, 5], 60) for key, tokens in enumerate(chats)))

    # Later turns go where their history is, however uneven that leaves the load.
    asker.sequences.finish(range(12))
    asker.answer(*((key, [*chats[key], 5, 6], 0) for key in range(8)))
    assert sum(map(used, enclaves)) == 2 * 40 + 12 * 21 + 8

    first, second = enclaves
    first.kill()
    with monkeypatch.context() as patch:
        patch.setattr(routing, "_RETRY_SECONDS", None)  # Any wait would raise.
        asker.answer(*((key, [*chats[key], 5, 6, 7], 62) for key in range(8)))
    assert asker.sequences.trouble() is None

    first = site.start_enclave(license, file=first.file).ready()
    wait_until(lambda: all(lane.trouble is None for lane in asker.sequences._lanes))
    before = used(second)
    asker.answer(("new", text(10, 50), 0))
    assert (used(first), used(second)) == (10, before)


@pytest.mark.system
def test_sequences_leave_an_enclave_whose_licence_is_spent(site, stock):
    _, _, enclaves = started(site, tokens=15, lease_tokens=15)
    enclaves.append(site.start_enclave(site.issue()[1]).ready())
    asker, tokens = asker_of(site, stock, enclaves), text(20, 0)
    asker.answer(("a", tokens[:10], 0))
    asker.answer(("a", tokens, 10))
    assert asker.sequences.trouble() is None
    asker.answer(("b", text(3, 1), 0))
    assert list(map(used, enclaves)) == [10, 23]


@pytest.mark.system
def test_a_check_that_is_turned_away_does_not_stop_the_steps(site, stock):
    _, _, enclaves = started(site, "--max-clients", 2)
    asker = asker_of(site, stock, enclaves)
    asker.answer(("a", text(5, 0), 0))
    assert "limit of 2 clients" in str(asker.sequences.trouble())
    asker.answer(("b", text(5, 1), 0))


@pytest.mark.system
def test_a_licence_that_has_ended_is_named_and_not_waited_for(site, stock, monkeypatch):
    license_id, _, (enclave,) = started(site, lease_time="12s")
    asker = asker_of(site, stock, [enclave])
    site.ledger.revoke(license_id)
    assert "revoked" in str(wait_until(asker.sequences.trouble))
    monkeypatch.setattr(routing, "_RETRY_SECONDS", None)  # Any wait would raise.
    (refused,) = asker.ask(("a", text(5, 0), 0))
    assert isinstance(refused, LicenseError)
