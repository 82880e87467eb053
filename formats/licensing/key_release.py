"""The messages of key release: an enclave's request and the vendor's answer.

docs/spec/protocol.md specifies them. The same bytes travel over any grant source.
"""

import enum
import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from cryptography.hazmat.primitives import hpke
from pydantic import ConfigDict, Field, StringConstraints, model_validator

from semiopen.formats.documents import (
    Base64,
    Count,
    Document,
    OpenRecord,
    RandomId,
    Record,
    Sha256,
    since,
)
from semiopen.formats.errors import GrantError
from semiopen.formats.protocols import (
    DEMAND_PROTOCOL,
    LEASE_BINDING_PROTOCOL,
    RELEASE_PROTOCOLS,
    Choice,
    agree,
)
from semiopen.formats.signing import Envelope, PublicKey

SIMULATED = "simulated"
MAX_MESSAGE_BYTES = 256 << 10
MAX_TRANSIT_SECONDS = 30 * 86_400  # For an answer that is carried by hand.
# An allowance of this size is metered, and never gets smaller. It is a count like any other, so
# that every released enclave reads it.
UNLIMITED = 2**53 - 1
KEY_WRAPPING = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

TeeName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]{1,32}$")]


class Check(enum.IntEnum):
    """What a request must pass. docs/spec/protocol.md and every refusal use these numbers."""

    LICENSE = 1
    HOLDER = 2
    REVOCATION = 3
    EXPIRY = 4
    NONCE = 5
    ROOT = 6
    PACKAGE = 7
    TEE_KIND = 8
    AUTHENTICITY = 9
    BINDING = 10
    MEASUREMENT = 11
    CHIP = 12
    TCB = 13
    ALLOWANCE = 14
    RUNNING = 15
    RETIREMENT = 16


class Challenge(Document):
    FORMAT = "semiopen.challenge"
    model_config = ConfigDict(extra="ignore")

    nonce: RandomId
    protocols: list[Count] = Field(default_factory=lambda: [*RELEASE_PROTOCOLS])


class Demand(Record):
    """From this the vendor bills, and chooses the size of the lease."""

    used_tokens: Count  # In the enclave's whole life.
    wanted_tokens: Count  # It needs to hold this many for the calls that are waiting.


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
    enclave_key: Annotated[Base64, Field(max_length=200)]  # Signs the statement at the end.
    unused_tokens: Count  # Carried over from the lease before.
    demand: Demand | None = since(2, None)  # Without it, the enclave gets a whole lease.

    @property
    def report_data(self) -> bytes:
        """The 64 bytes that go into the evidence."""
        fields = [
            b"semiopen.request.v1",
            bytes.fromhex(self.nonce),
            self.hpke_key,
            bytes.fromhex(self.package_id),
            bytes.fromhex(self.seal_id),
            bytes.fromhex(self.manifest_sha256),
            bytes.fromhex(self.root_fingerprint),
            bytes.fromhex(self.license_sha256 or ""),
            bytes.fromhex(self.tls_certificate_sha256),
            self.enclave_key,
            self.unused_tokens.to_bytes(8, "big"),
        ]
        if demand := self.demand:
            fields += [n.to_bytes(8, "big") for n in (demand.used_tokens, demand.wanted_tokens)]
        return hashlib.sha512(b"".join(len(f).to_bytes(4, "big") + f for f in fields)).digest()

    @property
    def request_sha256(self) -> str:
        """Names the request whatever became of its white space on the way."""
        return hashlib.sha256(self.report_data).hexdigest()


class Evidence(Record):
    tee: TeeName
    report: Base64
    certificates: Base64 = b""  # From the host, so never trusted in themselves.


class HolderProof(Document):
    """Signed by a licence's holder key: this request is the holder's."""

    FORMAT = "semiopen.holder-proof"

    request_sha256: Sha256


class Request(Document):
    FORMAT = "semiopen.request"
    VERSION = 2

    protocol: Count
    claims: Claims
    evidence: Evidence
    terms: Envelope | None = None
    holder_proof: Envelope | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any], what: str) -> Self:
        if fields.get("format") == cls.FORMAT:
            spoken = Choice.from_fields(fields, what).protocol
            agree("broker", RELEASE_PROTOCOLS, "enclave", [spoken])
        return super().from_fields(fields, what)

    @model_validator(mode="after")
    def _has_the_claims_of_its_protocol(self) -> Self:
        if (self.claims.demand is None) == (self.protocol >= DEMAND_PROTOCOL):
            raise ValueError("its demand does not agree with its protocol")
        return self


class Usage(Document):
    """Signed by an enclave as it stops: the tokens that it used in its whole life."""

    FORMAT = "semiopen.usage"

    license_id: RandomId
    used_tokens: Count


class Statement(Document):
    FORMAT = "semiopen.statement"

    license_id: RandomId
    usage: Envelope


class Receipt(OpenRecord):
    """A broker's word that the ledger has taken a statement."""

    returned_tokens: Count


class GrantKeyCertificate(Document):
    """Signed by the root: this key may sign grants between these Unix times."""

    FORMAT = "semiopen.grant-key"

    key: Base64
    not_before: Count
    not_after: Count


class Lease(OpenRecord):
    """A new restriction needs a new version of the grant, since unknown fields are ignored."""

    number: Count  # Counts this enclave's leases, from 1.
    tokens: Count  # Added to those that the enclave carried over.
    seconds: Count
    # `seconds` starts on acceptance, or this long after the request was made if that is sooner,
    # so a host gains little by holding an answer back.
    transit_seconds: Count
    license_id: RandomId
    # The licence as the ledger has it now, which a renewal may have changed.
    lease_tokens: Count
    lease_seconds: Count
    license_tokens: Count
    license_tokens_left: Count
    license_expires: Count


class Grant(Document):
    FORMAT = "semiopen.grant"

    request_sha256: Sha256
    license_sha256: Sha256 | None
    package_id: RandomId
    seal_id: RandomId
    tee: TeeName
    tls_certificate_sha256: Sha256
    lease: Lease | None  # None is unmetered, and only for a request with no licence.
    issued_at: Count
    wrapped_key: Base64


def wrapping_info(protocol: int, grant_fields: Mapping[str, Any]) -> bytes:
    """HPKE's `info`, from a grant's JSON.

    One grant key serves all of a root's packages, so its signature cannot vouch for a lease. With
    the terms in here, only someone who holds the content key can grant other ones.
    """
    info = b"semiopen.grant.v%d" % protocol + bytes.fromhex(grant_fields["request_sha256"])
    if protocol < LEASE_BINDING_PROTOCOL:
        return info
    terms = {name: value for name, value in grant_fields.items() if name != "wrapped_key"}
    text = json.dumps(terms, sort_keys=True, separators=(",", ":"))
    return info + hashlib.sha256(text.encode()).digest()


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
                "Check this machine's clock. Then restart the enclave, or ask the vendor to renew "
                "the grant key.",
            )
        return grant


class Failure(OpenRecord):
    check: Count
    reason: str

    def __str__(self) -> str:
        return f"Check {self.check}: {self.reason}"


class Answer(Document):
    """A grant, or every check that the request failed."""

    FORMAT = "semiopen.answer"
    model_config = ConfigDict(extra="ignore")

    granted: SignedGrant | None = None
    failures: list[Failure] = Field(default_factory=list)


class Inquiry(Document):
    """Signed by a licence's holder key: would this licence be granted this seal?"""

    FORMAT = "semiopen.inquiry"

    nonce: RandomId
    license_sha256: Sha256
    seal_id: RandomId


class Standing(Document):
    """The reply to an inquiry. It is unsigned, so it only informs."""

    FORMAT = "semiopen.standing"
    model_config = ConfigDict(extra="ignore")

    failures: list[Failure]
    time: Count  # By the broker's clock.
    expires: Annotated[Count, Field(lt=253_402_300_800)] | None = None
    tokens: Count | None = None
    tokens_left: Count | None = None


class RefusalError(GrantError):
    """The vendor refused a request. `failures` holds every check that it failed."""

    def __init__(self, failures: list[Failure], hint: str | None = None) -> None:
        reasons = " ".join(map(str, failures))
        super().__init__(f"The vendor refused to release the key. {reasons}", hint)
        self.args = (failures, hint)
        self.failures = failures
