"""An enclave's leasing against several brokers that misbehave, over real sockets and one ledger."""

import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import semiopen
from semiopen.formats.errors import GrantError, OutageError
from semiopen.formats.home import statements_folder
from semiopen.formats.licensing.key_release import Answer, Challenge, Failure, Request, Statement
from semiopen.formats.licensing.license import read_license
from semiopen.formats.signing import Envelope
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.lease import brokers, failover, leasing as leases, meter
from semiopen.runtime.enclave.lease.brokers import Brokers
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.vendor_sdk.granting.nonces import new_nonce
from support.deployment import deployed, free_port
from support.processes import wait_until
from support.requests import Asker, granter_of

pytestmark = pytest.mark.slow


class Front(BaseHTTPRequestHandler):
    """The real granter behind a broker's routes, with the `fault` that a test has set."""

    def do_POST(self):
        body, route = self.rfile.read(int(self.headers["Content-Length"])), self.path[4:]
        self.server.asked.append(route)
        fault = self.server.fault if route in self.server.faulty_routes else None
        if fault == "hang":
            self.server.thaw.wait()
        if isinstance(fault, tuple):
            self.send(*fault)
            return
        status, reply = self.decide(route, body)
        if fault != "drop":
            self.send(status, reply, 10 if fault == "cut" else None)

    def decide(self, route, body):
        granter = self.server.granter
        if route == "challenge":
            return 200, granter.challenge().to_bytes()
        if route == "standing":
            return 200, granter.standing(Envelope.parse(body, "It")).to_bytes()
        if route == "grant":
            answer = granter.decide(Request.parse(body, "It"))
            return 200 if answer.granted else 403, answer.to_bytes()
        try:
            return 200, b'{"returned_tokens": %d}' % granter.settle(Statement.parse(body, "It"))
        except GrantError as error:
            return 403, Problem.from_error(error).to_bytes()

    def send(self, status, body, cut=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


def problem(status, code="broker"):
    return status, Problem(code=code, message="Not now.").to_bytes()


def refusal(*checks):
    return 403, Answer(failures=[Failure(check=n, reason="No.") for n in checks]).to_bytes()


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source, "torch") as site:
        yield site


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(failover, "_HEAD_START_SECONDS", 30)
    monkeypatch.setattr(brokers, "_FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(meter, "_LEAST_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(leases, "_FIRST_PAUSE_SECONDS", 0.02)


@pytest.fixture
def fronts(site):
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Front) for _ in range(3)]
    for server in servers:
        server.granter, server.asked, server.thaw = granter_of(site.ledger), [], threading.Event()
        server.fault, server.faulty_routes = None, ["challenge", "grant", "statement", "standing"]
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.thaw.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def enclave(site):
    """Makes the leasing of a new enclave, which tries the licence's brokers in their order."""
    made = []

    def make(path, url=None):
        asker = Asker(site, path)
        source = Brokers(path, asker.license, url, statements_folder())
        order = [each.url for each in asker.license.brokers_at(url)]
        source._sources.sort(key=lambda each: order.index(each.url))
        made.append(Leasing(asker.identity, source))
        return made[-1]

    yield make
    for each in made:
        each.meter.close()


def issue(site, fronts, **terms):
    return site.issue(broker=[each.url for each in fronts], **terms)


def use(leasing, tokens):
    leasing.meter.spend(tokens)
    leasing.meter.settle(tokens)


def counts(site, license_id):
    (usage,) = site.ledger.usage(license_id)
    return usage.used_tokens, usage.leased_tokens + usage.lost_tokens


def kept():
    return sorted(path.suffix for path in statements_folder().glob("*"))


@pytest.mark.parametrize(
    "fault",
    [
        *("hang", "drop", "cut", problem(503), problem(429), (502, b"<html>"), (200, b"<html>")),
        *(problem(400, "protocol"), refusal(1), refusal(5, 7, 14), refusal(9)),
    ],
    ids=str,
)
def test_one_call_fails_over_debits_once_and_stays(site, fronts, enclave, fault, monkeypatch):
    if fault == "hang":
        monkeypatch.setattr(failover, "_HEAD_START_SECONDS", 0.3)
    ill, well, _ = fronts
    license_id, path = site.issue(broker=[ill.url, f"http://127.0.0.1:{free_port()}", well.url])
    ill.fault, ill.faulty_routes = fault, ["grant"]
    leasing = enclave(path)
    leasing._ask()
    monkeypatch.setattr(failover, "_HEAD_START_SECONDS", 30)
    leasing._ask()
    assert (ill.asked, well.asked[-2:]) == (["challenge", "grant"], ["challenge", "grant"])
    assert len(site.ledger.grants(license_id)) == 2
    assert counts(site, license_id) == (0, leasing.meter.tokens_left)


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("fault", ["ledger", "clock", "no broker", "too new"])
def test_a_faulty_broker_that_answers_challenges_loses_its_place(
    site, fronts, enclave, tmp_path, fault, is_running
):
    ill = fronts[0]
    license_id, path = issue(site, fronts[:2])
    leasing = enclave(path)
    if is_running:
        leasing.start()
    if fault == "ledger":
        ill.granter = granter_of(semiopen.Licensing(tmp_path / "other"))
    elif fault == "clock":
        nonce = new_nonce(ill.granter._ledger.nonce_key, int(time.time()) - 3600)
        ill.granter.challenge = lambda: Challenge(nonce=nonce)
        ill.fault, ill.faulty_routes = problem(503), ["grant"]
    else:
        ill.fault = 200, b'{"status": "ok"}' if fault == "no broker" else b'{"protocols": [99]}'
    if not is_running:
        leasing.start()
    use(leasing, 9000)
    leasing.stop()
    assert (ill.asked.count("challenge"), counts(site, license_id)) == (1 + is_running, (9000, 0))


@pytest.mark.parametrize("checks", [[5], [5, 9]])
def test_a_start_takes_one_new_nonce_for_each_broker(site, fronts, enclave, checks):
    for front in fronts:
        front.fault, front.faulty_routes = refusal(*checks), ["grant"]
    with pytest.raises(semiopen.RefusalError, match="Check 5"):
        enclave(issue(site, fronts)[1]).start()
    assert [each.asked.count("challenge") for each in fronts] == [2, 1, 1]


@pytest.mark.parametrize("fault", ["drop", "cut"])
@pytest.mark.parametrize("checks", [[5, 7, 14], [3], [5]])
def test_one_brokers_refusal_does_not_hide_anothers_lost_grant(
    site, fronts, enclave, fault, checks
):
    license_id, path = issue(site, fronts[:2])
    for front, its in zip(fronts, (fault, refusal(*checks)), strict=False):
        front.fault, front.faulty_routes = its, ["grant"]
    leasing = enclave(path)
    with pytest.raises(GrantError):
        leasing._ask()
    assert counts(site, license_id) == (0, 8192)
    leasing.stop()
    assert counts(site, license_id) == (0, 0)


def test_a_frozen_broker_does_not_hide_another_ones_return(site, fronts, enclave, monkeypatch):
    monkeypatch.setattr(failover, "_HEAD_START_SECONDS", 0.05)
    frozen, restarting, _ = fronts
    leasing = enclave(issue(site, fronts[:2])[1])
    frozen.fault, restarting.fault = "hang", problem(503)
    frozen.faulty_routes = restarting.faulty_routes = ["grant"]
    asking = threading.Thread(target=leasing._ask)
    asking.start()
    wait_until(lambda: restarting.asked.count("grant") >= 3)
    restarting.fault = None
    asking.join(30)
    assert (leasing.meter.tokens_left, frozen.asked.count("grant")) == (8192, 1)


def test_enclaves_spread_among_the_brokers(site, fronts):
    _, path = issue(site, fronts)
    license = read_license(path)
    for _ in range(60):
        Brokers(path, license, None, statements_folder()).challenge()
        if all(each.asked for each in fronts):
            break
    assert all(each.asked for each in fronts)


def test_a_real_refusal_is_taken_from_the_first_broker(site, fronts, enclave):
    license_id, path = issue(site, fronts)
    site.ledger.revoke(license_id)
    leasing = enclave(path)
    with pytest.raises(semiopen.RefusalError, match="revoked"):
        leasing.start()
    leasing.stop()
    assert kept() == []
    assert [each.asked for each in fronts] == [["challenge", "grant"], [], []]


@pytest.mark.parametrize(
    ("faults", "error", "said"),
    [
        ([refusal(1, 5), refusal(7)], semiopen.RefusalError, r"key\. Check 7"),
        ([refusal(1), "drop"], OutageError, "cannot be reached.*Check 1"),
        ([problem(503), refusal(5)], semiopen.RefusalError, "Check 5"),
    ],
)
def test_when_all_fail_the_most_useful_failure_is_told(site, fronts, enclave, faults, error, said):
    for front, fault in zip(fronts, faults, strict=False):
        front.fault, front.faulty_routes = fault, ["grant"]
    with pytest.raises(error, match=said):
        enclave(issue(site, fronts[:2])[1])._ask()


def test_a_start_rides_out_an_outage_but_not_a_wrong_address(site, fronts, enclave):
    front = fronts[0]
    _, path = issue(site, [front])
    front.fault = (404, b"No such page")
    for url, said in ((None, "Check its address"), (f"http://127.0.0.1:{free_port()}", "refused")):
        with pytest.raises(GrantError, match=said) as raised:
            enclave(path, url).start()
        assert not isinstance(raised.value, OutageError)
    assert front.asked == ["challenge"]

    front.fault, leasing = problem(503), enclave(path)
    starting = threading.Thread(target=leasing.start)
    starting.start()
    for fault in ("drop", None):
        wait_until(lambda goal=len(front.asked) + 6: len(front.asked) >= goal)  # noqa: B008
        front.fault = fault
    starting.join(30)
    assert leasing.meter.tokens_left == 8192


def test_a_patient_start_outlasts_every_failure(site, fronts, enclave, monkeypatch, caplog):
    monkeypatch.setattr(leases, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(leases, "_PATIENT_PAUSE_SECONDS", 0.02)
    front = fronts[0]
    front.fault, leasing = "drop", enclave(issue(site, [front])[1])
    starting = threading.Thread(target=leasing.start, kwargs={"is_patient": True})
    starting.start()
    for fault in (problem(503), (404, b"No such page"), refusal(14), None):
        wait_until(lambda goal=len(front.asked) + 6: len(front.asked) >= goal)  # noqa: B008
        front.fault = fault
        if fault == refusal(14):
            front.faulty_routes = ["grant"]
    starting.join(30)
    assert leasing.meter.tokens_left == 8192
    assert caplog.text.count("answered 503. Not now. The enclave keeps trying.") == 1


def test_an_older_broker_that_takes_over_gets_an_older_request(site, fronts, enclave):
    front = fronts[0]
    leasing = enclave(issue(site, [front])[1])
    front.fault, front.faulty_routes = problem(400, "protocol"), ["grant"]
    with pytest.raises(semiopen.ProtocolError):
        leasing._ask()
    nonce = front.granter.challenge().nonce
    offer = {"format": "semiopen.challenge", "format_version": 1, "nonce": nonce, "protocols": [2]}
    front.fault, front.faulty_routes = (200, json.dumps(offer).encode()), ["challenge"]
    assert leasing._ask().grant.lease.tokens == 100_000


def test_concurrent_calls_are_served_with_no_idle_request(site, fronts, enclave):
    license_id, path = issue(site, fronts, tokens="10M", lease_tokens=30_000)
    leasing = enclave(path)
    leasing.start()
    calls = [threading.Thread(target=use, args=(leasing, 9000)) for _ in range(20)]
    for call in calls:
        call.start()
    for call in calls:
        call.join()
    wait_until(lambda: leasing.meter.tokens_left >= 15_000)
    asked = len(fronts[0].asked)
    time.sleep(0.3)
    assert len(fronts[0].asked) == asked
    leasing.stop()
    assert all(grant.tokens for grant in site.ledger.grants(license_id))
    assert counts(site, license_id) == (180_000, 0)


def test_only_a_later_file_of_the_same_licence_changes_the_brokers(site, fronts, enclave):
    first, second, third = fronts
    license_id, path = issue(site, [first])
    original, renewed = shutil.copy(path, site.new_path("license")), site.new_path("license")
    site.builder.renew(license_id, broker=second.url, output=renewed)
    leasing = enclave(path)

    def broker_after(content):
        path.write_bytes(content) if content else path.unlink()
        for front in fronts:
            front.asked.clear()
        leasing._ask()
        (asked,) = [front for front in fronts if front.asked]
        return asked

    for content in (issue(site, [third])[1].read_bytes(), renewed.read_bytes()[:99], None):
        assert broker_after(content) is first
    assert broker_after(renewed.read_bytes()) is second
    assert broker_after(original.read_bytes()) is second


def test_a_kept_statement_goes_before_the_next_request_or_after_a_renewal(site, fronts, enclave):
    front = fronts[0]

    def stop_unheard(leasing, tokens):
        use(leasing, tokens)
        front.fault = problem(503)
        leasing.stop()
        front.fault = None
        assert kept() == [".json"]

    license_id, path = issue(site, [front], tokens=100, lease_tokens=100)
    first, second = enclave(path), enclave(path)
    first._ask()
    stop_unheard(first, 7)
    enclave(issue(site, [front])[1])._ask()
    assert kept() == [".json"], "another licence's enclave leaves it alone"
    assert second._ask().grant.lease.tokens == 93
    assert kept() == []

    license_id, path = issue(site, [front], lease_tokens=100)
    first, second = enclave(path), enclave(path)
    first._ask(), second._ask()
    stop_unheard(first, 7)
    second._ask()
    wait_until(lambda: not kept())
    assert counts(site, license_id) == (7, 100)


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_statement_that_overtakes_the_first_request_still_counts(
    site, fronts, enclave, monkeypatch, is_awaited
):
    front = fronts[0]
    license_id, path = issue(site, [front])
    front.fault, front.faulty_routes, leasing = "hang", ["grant"], enclave(path)
    asking = threading.Thread(target=leasing._ask)
    asking.start()
    wait_until(lambda: "grant" in front.asked)
    thaw = threading.Thread(target=lambda: wait_until(kept) and front.thaw.set())
    if is_awaited:
        monkeypatch.setattr(brokers, "STATEMENT_SECONDS", 60)
        thaw.start()
    else:
        monkeypatch.setattr(failover.Failover, "await_stragglers", lambda *_: None)
    leasing.stop()
    front.thaw.set()
    asking.join()
    assert semiopen.send_statements(path).sent == (not is_awaited)
    assert (len(site.ledger.grants(license_id)), counts(site, license_id)) == (1, (0, 0))


def test_what_the_ledger_will_never_take_is_set_aside(site, fronts, enclave, tmp_path):
    front = fronts[0]
    license_id, path = issue(site, [front])
    front.fault, front.faulty_routes, leasing = problem(503), ["grant"], enclave(path)
    with pytest.raises(OutageError):
        leasing._ask()
    leasing.stop()
    (statement,) = statements_folder().iterdir()
    assert "granted nothing" in semiopen.send_statements(path).trouble
    assert "no broker has taken yet" in str(semiopen.doctor(license=path).findings)

    os.utime(statement, (0, time.time() - 3600))
    front.fault, front.faulty_routes = (403, b"A proxy says no"), ["statement"]
    assert semiopen.send_statements(path).kept == 1
    front.fault = None
    (statements_folder() / f"{license_id}-cut.json").write_bytes(statement.read_bytes()[:50])
    (statements_folder() / f"{license_id}-link.json").symlink_to(path)
    front.asked.clear()
    assert [semiopen.send_statements(path).refused for _ in range(2)] == [3, 0]
    assert (kept(), front.asked) == ([".refused"] * 3, ["statement"])


@pytest.mark.parametrize("fault", ["drop", (404, b"No such page"), (200, b"{}")], ids=str)
def test_a_statement_stays_until_one_broker_takes_it_or_all_refuse(site, fronts, enclave, fault):
    license_id, path = issue(site, fronts[:2])
    pair = enclave(path), enclave(path)
    for leasing in pair:
        leasing._ask()
    fronts[0].fault, fronts[1].fault = problem(403, "grant"), fault
    for leasing in pair:
        leasing.stop()
    for statement in statements_folder().iterdir():
        os.utime(statement, (0, time.time() - 3600))
    fronts[0].asked.clear()
    assert semiopen.send_statements(path).kept == 2
    assert fronts[0].asked == ["statement"] * 2, "nor does it hold up the next"
    fronts[1].fault = None
    assert (semiopen.send_statements(path).sent, counts(site, license_id)) == (2, (0, 0))


def test_a_link_in_place_of_the_folder_is_not_followed(site, fronts, enclave, tmp_path, caplog):
    license_id, path = issue(site, fronts[:1])
    (private := tmp_path / "private").mkdir()
    (own := private / f"{license_id}-own.json").write_text("mine")
    statements_folder().symlink_to(private)
    leasing = enclave(path)
    leasing._ask()
    fronts[0].fault = problem(503)
    leasing.stop()
    assert list(private.iterdir()) == [own]
    assert "A link is in the folder's place" in caplog.text
    assert semiopen.send_statements(path, statements_folder()).refused == 1, "unless it is named"


def test_a_statement_is_sent_though_it_cannot_be_kept(site, fronts, enclave):
    license_id, path = issue(site, fronts)
    statements_folder().write_text("a file in its way")
    leasing = enclave(path)
    leasing._ask()
    leasing.stop()
    assert counts(site, license_id) == (0, 0)


def test_doctor_asks_every_broker_and_one_that_works_is_enough(site, fronts):
    def findings():
        found = semiopen.doctor(license=path).findings
        return [(each.status, each.message) for each in found if each.subject == "broker"]

    well, down, lacking = fronts
    _, path = issue(site, fronts, tokens="unlimited")
    failures = [{"check": 7, "reason": "No keys."}]
    standing = {"format": "semiopen.standing", "format_version": 1, "time": int(time.time())}
    lacking.fault = (200, json.dumps(standing | {"failures": failures}).encode())
    down.fault, lacking.faulty_routes = problem(503), ["standing"]
    assert findings() == [
        ("ok", f"{well.url} answers, in protocol 3."),
        ("warning", f"The broker at {down.url} answered 503. Not now."),
        ("ok", f"{lacking.url} answers, in protocol 3."),
        ("warning", f"{lacking.url} would refuse the licence. No keys."),
    ]
    assert "with unlimited tokens" in str(semiopen.doctor(license=path).findings)
    well.fault = lacking.fault = "drop"
    assert [status for status, _ in findings()] == ["problem"] * 3


def test_a_broker_that_is_too_new_does_not_make_anothers_outage_final(site, fronts, enclave):
    leasing = enclave(issue(site, fronts[:2])[1])
    fronts[0].fault, fronts[1].fault = (200, b'{"protocols": [99]}'), problem(503)

    def recover():
        wait_until(lambda: len(fronts[1].asked) > 2)
        fronts[1].fault = None

    threading.Thread(target=recover, daemon=True).start()
    assert leasing.start()
    with pytest.raises(semiopen.ProtocolError, match="too old"):
        enclave(issue(site, fronts[:1])[1]).start()


def test_a_start_does_not_wait_for_every_kept_statement(site, fronts, enclave, monkeypatch):
    hung, well, _ = fronts
    path = issue(site, [well, hung])[1]
    hung.fault, well.fault, well.faulty_routes = "hang", problem(503), ["grant", "statement"]
    monkeypatch.setattr(brokers, "STATEMENT_SECONDS", 0.2)
    with monkeypatch.context() as patch:
        patch.setattr(leases, "OUTAGE_SECONDS", 0)
        for _ in range(4):
            with pytest.raises(OutageError):
                (leasing := enclave(path, well.url)).start()
            leasing.stop()
    well.fault, well.asked = None, []
    assert enclave(path).start()
    assert well.asked[: well.asked.index("grant")].count("statement") == 1
    assert len(kept()) == 4


def test_a_patient_start_gets_a_whole_lease_however_long_it_waited(
    site, fronts, enclave, monkeypatch
):
    front, skew, clock = fronts[0], [0], meter.steady_clock
    leasing = enclave(issue(site, [front], lease_time="5m")[1])
    for module in (meter, leases):
        monkeypatch.setattr(module, "steady_clock", lambda: clock() + skew[0])
    front.fault, front.faulty_routes = refusal(14), ["grant"]

    def top_up_seven_minutes_later(_):
        skew[0], front.fault = 420, None

    monkeypatch.setattr(leasing.meter, "pause", top_up_seven_minutes_later)
    assert leasing.start(is_patient=True)
    skew[0] += 200
    assert not leasing.meter.has_ended
