"""TLS contexts: one that checks a broker, and an enclave's own, which never touches a disk."""

import datetime
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.license import Broker


def broker_context(broker: Broker) -> ssl.SSLContext:
    """Trusts the broker's pinned certificates alone, or the public authorities if it has none."""
    try:
        context = ssl.create_default_context(cadata=broker.certificate)
    except (ssl.SSLError, TypeError, ValueError):
        raise LicenseError("The broker's certificate is not in PEM format.") from None
    if broker.certificate:  # Or only a self-signed one would count, before Python 3.13.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


@dataclass(frozen=True)
class TlsIdentity:
    context: ssl.SSLContext
    certificate: bytes  # DER. Clients trust it because the vendor's grant names its digest.


def new_identity() -> TlsIdentity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "semiopen enclave")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with _as_path(certificate.public_bytes(pem)) as chain, _as_path(key_pem) as secret:
        context.load_cert_chain(chain, secret)
    return TlsIdentity(context, certificate.public_bytes(serialization.Encoding.DER))


@contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """The ssl module loads keys only from paths, so give it the path of a pipe."""
    reader, writer = os.pipe()
    try:
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
