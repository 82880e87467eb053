"""A licence: terms that the root signed, and the private key of their holder."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from semiopen.formats.documents import Base64, Count, Document, Label, RandomId, Record, since
from semiopen.formats.errors import FormatError
from semiopen.formats.files import StrPath, read_given
from semiopen.formats.licensing.key_release import SIMULATED, UNLIMITED, TeeName
from semiopen.formats.package.signed import ExpectedPackage, SignedPackage
from semiopen.formats.signing import Envelope, PublicKey, SigningKey
from semiopen.formats.tee.hardware_policy import HARDWARE_KINDS, HardwarePolicy

MAX_NONCES = 10_000
MAX_BROKERS = 8
MAX_LEASE_SECONDS = 366 * 86_400

_MAX_FILE_BYTES = 1 << 20

_Url = Annotated[
    str, StringConstraints(pattern=r"^https?://[^\s/?#@]+(/[^\s?#]*)?$", max_length=500)
]


class Broker(Record):
    url: _Url
    # PEM, for a broker whose TLS certificate no public authority signed.
    certificate: Annotated[str, Field(max_length=32 << 10)] | None = None


class Terms(Document):
    FORMAT = "semiopen.license-terms"
    VERSION = 2

    license_id: RandomId
    revision: Count  # A renewal keeps the id, and the ledger applies the highest revision.
    customer: Label
    package_id: RandomId
    seal_ids: Annotated[list[RandomId], Field(min_length=1, max_length=1000)]
    name: Label
    version: Label
    hub_revision: Label | None  # Where the newest seal was pushed, if the issuer knew.
    holder_key: Base64
    issued_at: Count
    expires: Annotated[int, Field(ge=0, lt=253_402_300_800)]  # Before the year 10000.
    tees: Annotated[list[TeeName], Field(min_length=1)]
    hardware: HardwarePolicy | None
    tokens: Count  # The whole allowance, from the first issue on.
    lease_tokens: Annotated[Count, Field(ge=1)]
    lease_seconds: Annotated[int, Field(ge=1, le=MAX_LEASE_SECONDS)]
    broker: Broker | None
    # They share the ledger of the first.
    more_brokers: Annotated[list[Broker], Field(max_length=MAX_BROKERS - 1)] = since(2, [])

    @property
    def brokers(self) -> list[Broker]:
        return [self.broker, *self.more_brokers] if self.broker else []

    @property
    def is_unlimited(self) -> bool:
        return self.tokens == UNLIMITED

    @property
    def is_simulated(self) -> bool:
        return self.tees == [SIMULATED]

    @model_validator(mode="after")
    def _is_simulated_or_hardware(self) -> Self:
        is_hardware = set(self.tees) <= set(HARDWARE_KINDS) and self.hardware is not None
        if not (is_hardware or (self.is_simulated and self.hardware is None)):
            raise ValueError("a licence is for simulated enclaves or for hardware, never both")
        return self


class LicenseFile(Document):
    FORMAT = "semiopen.license"

    root_key: Base64
    terms: Envelope
    holder_private_key: Base64 = Field(repr=False)
    nonces: Annotated[list[RandomId], Field(max_length=MAX_NONCES)]


def terms_sha256(envelope: Envelope) -> str:
    """The licence digest of requests and grants."""
    return hashlib.sha256(envelope.unverified_payload).hexdigest()


@dataclass(frozen=True)
class License:
    """A licence file whose terms are signed by the root that it names."""

    root: PublicKey
    terms: Terms
    envelope: Envelope
    holder: SigningKey
    nonces: list[str]

    def brokers_at(self, url: str | None) -> list[Broker]:
        """The terms' brokers, or the one at `url`, which may show any of their certificates."""
        brokers = self.terms.brokers
        if url is None:
            return brokers
        if named := [each for each in brokers if each.url.rstrip("/") == url.rstrip("/")]:
            return named[:1]
        pinned = "\n".join(dict.fromkeys(each.certificate for each in brokers if each.certificate))
        given = Broker.from_fields({"url": url}, "The broker's address")
        return [given.model_copy(update={"certificate": pinned or None})]

    def supersedes(self, other: "License") -> bool:
        """Whether this is the same licence, and no older. The ledger ranks terms in this order."""
        ours, theirs = self.terms, other.terms
        return (
            self.root.der == other.root.der
            and ours.license_id == theirs.license_id
            and (ours.issued_at, ours.revision) >= (theirs.issued_at, theirs.revision)
        )

    def require_covers(self, package: SignedPackage) -> None:
        package.require_signer(self.root, "the licence's root key")
        terms = self.terms
        wanted = ExpectedPackage(
            terms.name, terms.version, terms.package_id, tuple(terms.seal_ids), terms.hub_revision
        )
        package.require_seal(wanted, "The licence is for")


def read_license(path: StrPath) -> License:
    what = f"The licence {path}"
    file = LicenseFile.parse(
        read_given(path, _MAX_FILE_BYTES, "The licence"), what, is_carried=True
    )
    root = PublicKey.load(file.root_key, what)
    terms = root.open(file.terms, Terms, what)
    holder = SigningKey.load(file.holder_private_key, f"The holder key of {path}")
    if holder.public.der != terms.holder_key:
        raise FormatError(f"{what} holds another key than its terms name.")
    return License(root, terms, file.terms, holder, file.nonces)
