"""The plain values that go into the ledger and come out of it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from semiopen.formats.documents import Base64, Count, RandomId, Record, Sha256
from semiopen.formats.licensing.license import Terms
from semiopen.formats.package.manifest import Measure
from semiopen.formats.signing import Envelope


@dataclass(frozen=True)
class LicenseState:
    """This is a licence as one ledger knows it. Its times are Unix times.

    Attributes:
        terms: These are the signed terms of its latest revision, such as `license_id`.
        spent: This many tokens were granted and not returned.
        revoked_at: The licence was revoked at this time, if at all.
        moved_at: An export moved the licence to a broker's ledger at this time, if at all.
    """

    terms: Terms
    spent: int
    revoked_at: int | None
    moved_at: int | None

    @property
    def tokens_left(self) -> int:
        """This many tokens of the allowance can still be granted."""
        return max(0, self.terms.tokens - self.spent)

    def status(self, now: float) -> Literal["active", "revoked", "moved", "expired", "spent"]:
        """Say why the licence is not in use at the Unix time `now`, or else `active`."""
        if self.revoked_at is not None:
            return "revoked"
        if self.moved_at is not None:
            return "moved"
        if now >= self.terms.expires:
            return "expired"
        return "active" if self.tokens_left else "spent"


@dataclass(frozen=True)
class GrantRecord:
    """This is one lease in a ledger's log.

    Attributes:
        license_id: The lease was debited to this licence.
        enclave: This is the fingerprint of a key that the enclave made when it started.
        lease: This number counts the enclave's leases from 1.
        tokens: The lease gave this many tokens.
        seconds: The lease lasted this long.
        issued_at: It was granted at this Unix time.
        tee: The enclave ran on this kind of trusted hardware, or was `simulated`.
        measurement: The hardware reported this digest of the enclave's image.
        chip_id: The hardware reported this id of its chip.
        returned: The enclave gave this many tokens back when it stopped. Only its last lease
            has the figure.
    """

    license_id: str
    enclave: str
    lease: int
    tokens: int
    seconds: int
    issued_at: int
    tee: str
    measurement: str | None
    chip_id: str | None
    returned: int | None


@dataclass(frozen=True)
class AttestedHardware:
    measurement: str | None = None
    chip_id: str | None = None


@dataclass(frozen=True)
class AuditNote:
    report: str
    source_sha256: str
    deployment: str
    source: str
    sealed_layers: int | None
    attack: str
    query_tokens: int
    ratio: float | None
    audited_at: int


@dataclass(frozen=True)
class AttackResult:
    """What one attack recovered of some weights, with their bottom layers sealed."""

    source_sha256: str
    sealed_layers: int
    measure: Measure
    attack: str
    query_tokens: int
    recovery: float
    is_audit: bool = True  # False for the quick table that is scored beside SOLID.


class EnclaveUsage(Record):
    """What one enclave has had from a licence. Exports store it in this form."""

    enclave: Sha256
    key: Base64
    leases: Count
    granted: Count
    returned: Count | None


class ExportedAccount(Record):
    revisions: Annotated[list[Envelope], Field(min_length=1)]
    was_moved: bool  # By an earlier export, so the figures below may be stale.
    enclaves: list[EnclaveUsage]
    spent: Count
    revoked_at: Count | None
    unused_nonces: list[RandomId]
    used_nonces: list[RandomId]
