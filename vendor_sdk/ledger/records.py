"""The plain values that go into the ledger and come out of it."""

from dataclasses import dataclass
from typing import Literal

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.key_release import UNLIMITED
from semiopen.formats.licensing.license import Terms
from semiopen.formats.package.manifest import Measure

Status = Literal["active", "revoked", "moved", "expired", "spent"]


@dataclass(frozen=True)
class LicenseState:
    """This is a licence as one ledger knows it. Its times are Unix times.

    Attributes:
        terms: These are the signed terms of its latest revision, such as `license_id`.
        spent: This many tokens were granted and not returned. `LicenseUsage` tells how many of them
            were used.
        revoked_at: The licence was revoked at this time, if at all.
        moved_at: The licence moved to a broker's ledger at this time, if at all.
        moved_to: That ledger has this id. It is None if a file carried the licence.
        signed_by: The root with this fingerprint signed the terms. It is None if the home does not
            have that root, so that the signature could not be checked.
    """

    terms: Terms
    spent: int
    revoked_at: int | None
    moved_at: int | None
    moved_to: str | None = None
    signed_by: str | None = None

    @property
    def tokens_left(self) -> int:
        """This many tokens of the allowance can still be granted. If unlimited, it is 2^53 - 1."""
        return UNLIMITED if self.terms.is_unlimited else max(0, self.terms.tokens - self.spent)

    def require_signed_by(self, root: str) -> None:
        """Raise `LicenseError` unless the root with this fingerprint signed the terms."""
        if self.signed_by != root:
            raise LicenseError(
                f"The ledger's licence {self.terms.license_id} is not signed by root {root}.",
                "Someone may have written to the ledger's database. Restore it from a backup.",
            )

    def status(self, now: float) -> Status:
        """Say why the licence is not in use at the Unix time `now`, or else `active`."""
        if self.revoked_at is not None:
            return "revoked"
        if self.moved_at is not None:
            return "moved"
        if now >= self.terms.expires:
            return "expired"
        return "active" if self.tokens_left else "spent"


@dataclass(frozen=True)
class LicenseUsage:
    """This is what has become of a licence's tokens.

    With no period given, the used, leased, lost and left tokens add up to the allowance.

    Attributes:
        license_id: The licence has this id.
        customer: This is your name for the customer.
        name: The licence is for the package with this name.
        version: The package has this version.
        status: This is `active`, `revoked`, `moved`, `expired` or `spent`.
        tokens: This is the whole allowance, or None if it is unlimited.
        used_tokens: Enclaves reported, within the period, that they had used this many.
        leased_tokens: Running enclaves now hold this many, or have used them since they reported.
        lost_tokens: Enclaves whose leases ended within the period never accounted for this many.
        tokens_left: This many can still be granted now. It is None if the licence is unlimited.
    """

    license_id: str
    customer: str
    name: str
    version: str
    status: Status
    tokens: int | None
    used_tokens: int
    leased_tokens: int
    lost_tokens: int
    tokens_left: int | None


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
