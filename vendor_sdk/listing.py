"""`list`: what a vendor's home has packed, pushed, audited and licensed."""

from dataclasses import dataclass

import sqlalchemy as sql

from semiopen.formats.files import StrPath
from semiopen.formats.manifest import Audit
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.release.accounts import LicenseState, all_licenses
from semiopen.vendor_sdk.release.ledger import LEDGER_FILE, Ledger, audits, pushes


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


@dataclass(frozen=True)
class ListedPackage:
    name: str
    version: str
    package_id: str
    layers: int
    seals: list[ListedSeal]
    audit: Audit | None  # The one in its manifest, from `pack --max-recovery`.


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
    packages: list[ListedPackage]
    audits: list[ListedAudit]
    licenses: list[LicenseState]


def list_packages(home: StrPath | None = None) -> Listing:
    """A home's packages with their seals, and its audits and licences, each oldest first.

    Needs no passphrase.
    """
    keyring = Keyring(home)
    catalog = keyring.catalog()
    pushed, audited, licenses = [], [], []
    if (keyring.home / LEDGER_FILE).exists():
        with Ledger(keyring.home).transaction() as database:
            pushed = [*database.execute(sql.select(pushes).order_by(pushes.c.pushed_at))]
            audited = [*database.execute(sql.select(audits).order_by(audits.c.audited_at))]
            licenses = all_licenses(database)
    by_package: dict[str, list[SealRecord]] = {}
    for seal in sorted(catalog.seals.values(), key=lambda seal: seal.created):
        by_package.setdefault(seal.package_id, []).append(seal)
    firsts = [seals[0] for seals in by_package.values()]

    def listed(seal: SealRecord) -> ListedSeal:
        places = [
            ListedPush(row.url, row.revision) for row in pushed if row.seal_id == seal.seal_id
        ]
        retired_at = catalog.retired.get(seal.seal_id)
        return ListedSeal(seal.seal_id, seal.created, seal.rekeyed_from, retired_at, places)

    return Listing(
        packages=[
            ListedPackage(
                name=first.name,
                version=first.version,
                package_id=first.package_id,
                layers=first.sealed_layers,
                seals=list(map(listed, by_package[first.package_id])),
                audit=first.audit,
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
