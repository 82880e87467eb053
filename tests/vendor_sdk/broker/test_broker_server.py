"""A real broker, spoken to over HTTP."""

import contextlib
import datetime
import http.client
import ipaddress
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import semiopen
from semiopen.formats.licensing.key_release import Answer
from semiopen.formats.licensing.license import Broker, read_license
from semiopen.runtime.enclave.lease.grant_sources import HttpGrantSource
from support.deployment import deployed
from support.requests import Asker, with_claims

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("broker"), source) as site:
        site.broker = site.start_broker("--max-requests-per-second", 10_000)
        yield site
        assert site.broker.stop() == 0


def ask(site, route, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.port, 30)) as client:
        client.request("GET" if body is None else "POST", route, body, headers or {})
        response = client.getresponse()
        return response.status, json.loads(response.read())


def test_it_listens_on_loopback_and_is_healthy(running):
    assert f"Ready on {running.url}" in running.broker.log
    assert ask(running, "/health") == (200, {"status": "ok", "protocols": [1, 2, 3]})


def test_racing_requests_cannot_overspend_and_a_replay_gains_nothing(running):
    license_id, path = running.issue(tokens=1000, lease_tokens=300)
    requests = [Asker(running, path).request().request for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda each: ask(running, "/v1/grant", each.to_bytes()), requests))
    assert sorted(status for status, _ in answers) == [200] * 4 + [403] * 12
    winner = [status for status, _ in answers].index(200)
    assert ask(running, "/v1/grant", requests[winner].to_bytes()) == answers[winner]
    replay = Asker(running, path).request(nonce=requests[winner].claims.nonce).request
    _, refusal = ask(running, "/v1/grant", replay.to_bytes())
    assert [failure["check"] for failure in refusal["failures"]] == [5, 14]
    assert running.state(license_id).spent == 1000


def test_a_licence_opens_no_other_package_at_the_same_broker(running, source, monkeypatch):
    asker = Asker(running, running.issue()[1])
    monkeypatch.setenv("SEMIOPEN_HOME", str(running.builder_home))
    other = semiopen.pack(source, running.folder / "other", layers=2)
    running.builder.export_keys(other.output, running.folder / "other.json")
    running.ledger.import_keys(running.folder / "other.json")
    record = semiopen.KeyStore(running.broker_home).catalog().seals[other.manifest.seal_id]
    names = {name: getattr(record, name) for name in ("package_id", "seal_id", "manifest_sha256")}
    status, refusal = ask(running, "/v1/grant", with_claims(asker, **names).to_bytes())
    assert (status, [failure["check"] for failure in refusal["failures"]]) == (403, [7])


def test_no_damage_to_a_request_gets_a_grant_or_a_server_error(running):
    license_id, path = running.issue()
    good = Asker(running, path).request().request.to_bytes()
    generator, statuses = random.Random(0), set()
    for _ in range(200):
        at = generator.randrange(good.index(b'"evidence"'))
        body = good[:at] + bytes([good[at] ^ 1 << generator.randrange(8)]) + good[at + 1 :]
        statuses |= {ask(running, route, body)[0] for route in ("/v1/grant", "/v1/statement")}
    assert statuses == {400, 403}
    assert running.state(license_id).spent == 0


def test_an_oversized_body_is_refused_before_it_is_sent(running):
    assert ask(running, "/v1/grant", b"", {"Content-Length": str(2**40)})[0] == 413


def test_stalled_peers_shut_nobody_out_and_are_dropped(running):
    with contextlib.ExitStack() as stack:
        for n in range(600):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", running.port), 60))
            peer.sendall(
                b"POST /v1/grant HTTP/1.1\r\nHost: x\r\n" + n % 2 * b"Content-Length: 9\r\n\r\n{"
            )
        assert ask(running, "/health")[0] == 200
        with contextlib.suppress(ConnectionResetError):
            assert peer.recv(1) == b""


def test_an_address_that_asks_too_often_is_told_to_wait(site):
    site.start_broker("--max-requests-per-second", 1)
    assert {ask(site, "/v1/challenge", b"")[0] for _ in range(20)} == {200, 429}


def test_a_broken_ledger_fails_closed_without_naming_files(site):
    request = Asker(site, site.issue()[1]).request().request
    site.start_broker()
    (site.broker_home / "ledger.sqlite3").write_bytes(b"damaged" * 1000)
    for status, body in (ask(site, "/health"), ask(site, "/v1/grant", request.to_bytes())):
        assert status == 503
        assert str(site.broker_home) not in str(body)


def test_tls_with_a_private_certificate_that_the_licence_carries(site):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "broker")])
    today = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, today - day, today + day)
    pem = serialization.Encoding.PEM
    both = site.folder / "broker.pem"
    both.write_bytes(
        builder.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    site.start_broker("--tls-certificate", both)
    url = site.url.replace("http", "https")
    _, path = site.issue(broker=url, broker_certificate=both)
    broker = read_license(path).terms.broker
    assert "PRIVATE" not in broker.certificate
    answer = HttpGrantSource(broker).exchange(Asker(site, path).request().request.to_bytes())
    assert Answer.parse(answer, "It").granted
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 5))
            for _ in range(600)
        ]
        assert HttpGrantSource(broker).challenge()
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(1) == b"", "a peer that never starts its handshake is dropped"
    with pytest.raises(semiopen.GrantError, match="certificate verify failed"):
        HttpGrantSource(Broker(url=url)).challenge()
