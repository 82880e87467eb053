"""The enclave's count of tokens and time, and its use of nonces."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Lease, Request, Statement
from semiopen.formats.wire.frames import Status
from semiopen.runtime.enclave.lease.grant_sources import FileGrantSource
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.runtime.enclave.lease.meter import Meter, steady_clock
from semiopen.runtime.enclave.serving.limits import ByteBudget
from semiopen.runtime.enclave.serving.monitoring import Monitor
from support.processes import wait_until
from support.requests import Asker


def lease(tokens):
    return Lease(
        number=1,
        tokens=tokens,
        seconds=100,
        transit_seconds=60,
        license_id="00" * 16,
        lease_tokens=1000,
        lease_seconds=100,
        license_tokens=10**6,
        license_tokens_left=10**5,
        license_expires=int(time.time()) + 10**7,
    )


def test_racing_calls_never_spend_more_than_the_lease():
    meter = Meter(can_wait=False)
    meter.credit(lease(1000), steady_clock())
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(meter.spend, 7) for _ in range(200)]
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


def test_health_fails_from_a_refused_call_until_tokens_come():
    meter = Meter(can_wait=False)
    server = SimpleNamespace(status=lambda: Status.model_construct(**meter.status_fields()))

    def health():
        ours, theirs = socket.socketpair()
        with ours:
            ours.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            Monitor(server).attend(theirs)
            return int(ours.recv(100).split()[1])

    meter.credit(lease(5), steady_clock())
    assert health() == 200
    with pytest.raises(semiopen.LicenseError, match="5 left"):
        meter.spend(6)
    assert health() == 503
    meter.credit(lease(5), steady_clock())
    assert health() == 200


def test_a_failing_attester_uses_up_one_nonce_only(site):
    class Broken:
        tee = "simulated"

        def attest(self, report_data):
            raise semiopen.EnclaveError("The quote service is down.")

    _, path = site.issue(broker=None, nonces=3)
    source = FileGrantSource(site.folder / "exchange", path)
    leasing = Leasing(Asker(site, path, Broken()).identity, source)
    for _ in range(5):
        with pytest.raises(semiopen.EnclaveError, match="is down"):
            leasing.start()
    assert len((site.folder / "exchange/used-nonces.txt").read_text().split()) == 1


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
