"""What the builder makes of a server that is slow, or is not the broker."""

import contextlib
import datetime
import json
import socket
import ssl
import threading
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import semiopen
from semiopen.vendor_sdk.administration import channel

FORGED = "Run-this-instead"


@contextlib.contextmanager
def answering(pieces, tls=None):
    """Gives the port of a server that answers once, and a list of the pieces that it has sent."""
    sent = []

    def serve():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            peer = stack.enter_context(listener.accept()[0])
            peer = stack.enter_context(tls.wrap_socket(peer, server_side=True)) if tls else peer
            while (data := peer.recv(9999)) and not data.endswith(b"}"):
                pass
            for piece in pieces:
                peer.sendall(piece)
                sent.append(piece)
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        (thread := threading.Thread(target=serve)).start()
        yield listener.getsockname()[1], sent
        thread.join()


def error_of(url, certificate=None):
    with pytest.raises(semiopen.SemiOpenError) as caught:
        channel.Channel(url, "a" * 64, certificate).greet()
    return f"{caught.value.message} {caught.value.hint}"


@pytest.fixture
def leaf(tmp_path):
    """A server's TLS settings, and its certificate, which a CA signed."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    authority, day = ec.generate_private_key(ec.SECP256R1()), datetime.timedelta(days=1)
    issuer, subject = (x509.Name.from_rfc4514_string(name) for name in ("CN=ca", "CN=broker"))
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    pem = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        .add_extension(signer, False)
        .sign(authority, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (path := tmp_path / "broker.pem").write_bytes(pem + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    return tls, pem.decode()


@pytest.mark.parametrize(
    ("status", "fields", "ours"),
    [
        ("403 No", {"code": "signer", "message": FORGED, "hint": FORGED}, "no key with that"),
        ("500 No", {"code": FORGED, "message": FORGED, "hint": FORGED}, "answered 500"),
        (f"302 {FORGED}\r\nLocation: /{FORGED}", {}, "answered 302"),
        ("200 OK", {FORGED: FORGED}, "is not broker"),
        (FORGED, {}, "no HTTP answer"),
    ],
)
def test_no_unsigned_text_is_shown(status, fields, ours):
    with answering([f"HTTP/1.1 {status}\r\n\r\n{json.dumps(fields)}".encode()]) as (port, _):
        error = error_of(f"http://127.0.0.1:{port}")
    assert ours in error
    assert FORGED not in error


@pytest.mark.parametrize(
    ("scheme", "start"),
    [("http", b"X: "), ("https", b"X: "), ("http", b"Transfer-Encoding: chunked\r\n\r\n")],
)
def test_an_answer_that_drips_is_cut_off(monkeypatch, leaf, scheme, start):
    monkeypatch.setattr(channel, "_HELLO_SECONDS", 0.3)
    pieces = [b"HTTP/1.1 200 OK\r\n" + start, *[b"0"] * 500]
    with answering(pieces, leaf[0] if scheme == "https" else None) as (port, sent):
        assert "took too long" in error_of(f"{scheme}://localhost:{port}", leaf[1])
    assert len(sent) < len(pieces)


def test_a_certificate_that_a_ca_signed_can_be_trusted_alone(leaf):
    for certificate, expected in ((leaf[1], "answered 404"), (None, "is not trusted")):
        with answering([b"HTTP/1.1 404 No\r\n\r\n"], leaf[0]) as (port, _):
            assert expected in error_of(f"https://localhost:{port}", certificate)
