"""Which certificates of a broker a pin admits, in real handshakes."""

import contextlib
import datetime
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from semiopen.formats.licensing.license import Broker
from semiopen.runtime.enclave.lease.tls import broker_context

PEM = serialization.Encoding.PEM


def certified(name, issuer=None, *, is_authority=False):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    by, signer = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(by, subject, key.public_key(), serial, now - day, now + day)
    for extension, is_critical in (
        (x509.BasicConstraints(is_authority, None), True),
        (x509.KeyUsage(True, *[False] * 4, is_authority, *[False] * 3), True),
        (x509.SubjectAlternativeName([x509.DNSName(name)]), False),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
    ):
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(signer, hashes.SHA256()), key


def test_a_pin_may_be_anywhere_in_the_chain_and_admits_nothing_else(tmp_path):
    root = certified("root", is_authority=True)
    middle = certified("middle", root, is_authority=True)
    leaf, sibling = certified("broker.test", middle), certified("broker.test", middle)
    key = leaf[1].private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "pem").write_bytes(leaf[0].public_bytes(PEM) + middle[0].public_bytes(PEM) + key)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "pem")

    def version_agreed(pin, host="broker.test"):
        pem = pin and pin[0].public_bytes(PEM).decode()
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = broker_context(Broker(url=f"https://{host}", certificate=pem))
        client = context.wrap_bio(down, up, server_hostname=host)
        for side in [client, serving.wrap_bio(up, down, server_side=True)] * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.version()

    assert [version_agreed(pin) for pin in (root, middle, leaf)] == ["TLSv1.3"] * 3
    for wrong in ([sibling], [None], [leaf, "other.test"]):
        with pytest.raises(ssl.SSLCertVerificationError):
            version_agreed(*wrong)
