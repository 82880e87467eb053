"""`list`: what a vendor's home has packed, pushed, audited and licensed."""

from dataclasses import dataclass

from semiopen.formats.files import StrPath
from semiopen.formats.package.manifest import Audit
from semiopen.vendor_sdk.home.audits import KnownRecovery, known_recovery
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.ledger.records import LicenseState


@dataclass(frozen=True)
class ListedPush:
    url: str
    revision: str  # The tag, or else the commit.


@dataclass(frozen=True)
class ListedSeal:
    seal_id: str
    created: int
    rekeyed_from: str | None
    retired_at: int | None
    pushes: list[ListedPush]
    marked_for: str | None = None  # The customer whose marked copy this is.


@dataclass(frozen=True)
class ListedPackage:
    name: str
    version: str
    package_id: str
    layers: int
    seals: list[ListedSeal]
    audit: Audit | None  # The one in its manifest, from `pack --max-recovery`.
    known_recovery: KnownRecovery | None = None


@dataclass(frozen=True)
class ListedAudit:
    """The strongest attack on one deployment, in a run of `audit`."""

    source: str
    deployment: str
    attack: str
    query_tokens: int
    ratio: float | None
    audited_at: int
    report: str  # The folder that it was written to.
    package_ids: list[str]  # Those with the same weights, sealed in the same way.


@dataclass(frozen=True)
class Listing:
    """This is what `list_packages` found in a home. Each list is oldest first.

    Attributes:
        packages: These were packed here. Each has its seals, and the places they were pushed to.
        audits: Each of these is the strongest attack on one deployment, in a run of `audit`.
        licenses: These are in the home's ledger.
    """

    packages: list[ListedPackage]
    audits: list[ListedAudit]
    licenses: list[LicenseState]


def list_packages(home: StrPath | None = None, *, ledger: str | None = None) -> Listing:
    """Return the packages, audits and licences in the folder `home`, by default SEMIOPEN_HOME.

    This needs no passphrase. `ledger` is the URL of a ledger in PostgreSQL, by default
    SEMIOPEN_LEDGER.
    """
    vendor = Home(home, ledger=ledger)
    catalog = vendor.keyring.catalog()
    pushed, audited, found, licenses = [], [], [], []
    if opened := vendor.find_ledger():
        with opened.reading() as books:
            pushed, audited, licenses = books.pushes(), books.audits(), books.licenses()
            found = books.attack_results()
    by_package: dict[str, list[SealRecord]] = {}
    for seal in sorted(catalog.seals.values(), key=lambda seal: seal.created):
        by_package.setdefault(seal.package_id, []).append(seal)
    firsts = [seals[0] for seals in by_package.values()]

    def listed(seal: SealRecord) -> ListedSeal:
        places = [ListedPush(*place) for seal_id, *place in pushed if seal_id == seal.seal_id]
        retired_at = catalog.retired.get(seal.seal_id)
        customer = mark.customer if (mark := catalog.marks.get(seal.seal_id)) else None
        return ListedSeal(
            seal.seal_id, seal.created, seal.rekeyed_from, retired_at, places, customer
        )

    return Listing(
        packages=[
            ListedPackage(
                name=first.name,
                version=first.version,
                package_id=first.package_id,
                layers=first.sealed_layers,
                seals=list(map(listed, by_package[first.package_id])),
                audit=first.audit,
                known_recovery=known_recovery(first, found),
            )
            for first in firsts
        ],
        audits=[
            ListedAudit(
                source=row.source,
                deployment=row.deployment,
                attack=row.attack,
                query_tokens=row.query_tokens,
                ratio=row.ratio,
                audited_at=row.audited_at,
                report=row.report,
                package_ids=[
                    each.package_id
                    for each in firsts
                    if (each.source_sha256, each.sealed_layers)
                    == (row.source_sha256, row.sealed_layers)
                ],
            )
            for row in audited
        ],
        licenses=licenses,
    )
