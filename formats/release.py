"""The messages of key release: an enclave's request and the vendor's answer.

docs/protocol.md specifies them. The same bytes travel over any grant source.
"""

import hashlib
from typing import Annotated

from cryptography.hazmat.primitives import hpke
from pydantic import Field, StringConstraints

from semiopen.formats.documents import Base64, Count, Document, RandomId, Record, Sha256
from semiopen.formats.errors import GrantError
from semiopen.formats.signing import Envelope, PublicKey

SIMULATED = "simulated"
MAX_MESSAGE_BYTES = 256 << 10
KEY_WRAPPING = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

TeeKind = Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]{1,32}$")]


class Challenge(Document):
    FORMAT = "semiopen.challenge"

    nonce: RandomId


class Claims(Record):
    """What the enclave says of itself. Its evidence binds every field."""

    nonce: RandomId
    hpke_key: Annotated[Base64, Field(min_length=32, max_length=32)]
    package_id: RandomId
    seal_id: RandomId
    manifest_sha256: Sha256
    root_fingerprint: Sha256
    license_sha256: Sha256 | None
    tls_certificate_sha256: Sha256

    @property
    def report_data(self) -> bytes:
        """The 64 bytes that go into the evidence."""
        fields = (
            b"semiopen.request.v1",
            bytes.fromhex(self.nonce),
            self.hpke_key,
            bytes.fromhex(self.package_id),
            bytes.fromhex(self.seal_id),
            bytes.fromhex(self.manifest_sha256),
            bytes.fromhex(self.root_fingerprint),
            bytes.fromhex(self.license_sha256 or ""),
            bytes.fromhex(self.tls_certificate_sha256),
        )
        return hashlib.sha512(b"".join(len(f).to_bytes(4, "big") + f for f in fields)).digest()

    @property
    def request_sha256(self) -> str:
        """Names the request whatever became of its white space on the way."""
        return hashlib.sha256(self.report_data).hexdigest()

    @property
    def wrapping_info(self) -> bytes:
        return b"semiopen.grant.v1" + bytes.fromhex(self.request_sha256)


class Evidence(Record):
    tee: TeeKind
    report: Base64
    certificates: Base64 = b""  # From the host, so never trusted in themselves.


class Request(Document):
    FORMAT = "semiopen.request"

    claims: Claims
    evidence: Evidence


class GrantKeyCertificate(Document):
    """Signed by the root: this key may sign grants between these Unix times."""

    FORMAT = "semiopen.grant-key"

    key: Base64
    not_before: Count
    not_after: Count


class Grant(Document):
    FORMAT = "semiopen.grant"

    request_sha256: Sha256
    license_sha256: Sha256 | None
    package_id: RandomId
    seal_id: RandomId
    tee: TeeKind
    tls_certificate_sha256: Sha256
    lease: Count
    tokens: Count | None  # None, like `seconds`, means unmetered: only without a licence.
    seconds: Count | None
    issued_at: Count
    wrapped_key: Base64


class SignedGrant(Record):
    grant: Envelope
    certificate: Envelope

    def open(self, root: PublicKey, now: float | None = None) -> Grant:
        """Follow the chain from `root`. With `now`, the certificate must not have expired."""
        what = "The grant key's certificate"
        certificate = root.open(self.certificate, GrantKeyCertificate, what)
        grant = PublicKey.load(certificate.key, what).open(self.grant, Grant, "The grant")
        latest = max(grant.issued_at, now or 0)
        if grant.issued_at < certificate.not_before or latest > certificate.not_after:
            raise GrantError(
                "The grant was signed by a key whose certificate is out of date.",
                "Check this machine's clock, or ask the vendor to renew the grant key.",
            )
        return grant


class Failure(Record):
    check: Count
    reason: str


class Answer(Document):
    """A grant, or every check that the request failed."""

    FORMAT = "semiopen.answer"

    granted: SignedGrant | None = None
    failures: list[Failure] = Field(default_factory=list)
