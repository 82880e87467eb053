"""A licence's entry in the ledger."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sql
from sqlalchemy.dialects.sqlite import insert

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.license import Terms, terms_sha256
from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.release.ledger import licenses, offline_nonces, revisions


@dataclass(frozen=True)
class LicenseState:
    terms: Terms  # The latest revision.
    spent: int  # Tokens granted and not returned.
    revoked_at: int | None
    moved_at: int | None

    @property
    def tokens_left(self) -> int:
        return max(0, self.terms.tokens - self.spent)

    def status(self, now: float) -> Literal["active", "revoked", "moved", "expired", "spent"]:
        if self.revoked_at is not None:
            return "revoked"
        if self.moved_at is not None:
            return "moved"
        if now >= self.terms.expires:
            return "expired"
        return "active" if self.tokens_left else "spent"


def find_license(database: sql.Connection, license_id: str) -> LicenseState | None:
    row = database.execute(
        sql.select(licenses, revisions.c.envelope)
        .join(revisions)
        .where(licenses.c.license_id == license_id)
        .order_by(revisions.c.issued_at.desc(), revisions.c.revision.desc(), revisions.c.sha256)
        .limit(1)
    ).first()
    if row is None:
        return None
    # Its signature was made or checked before it entered the ledger.
    payload = Envelope.parse(row.envelope, "The ledger's licence").unverified_payload
    return LicenseState(
        Terms.parse(payload, "The ledger's licence"), row.spent, row.revoked_at, row.moved_at
    )


def require_license(database: sql.Connection, license_id: str) -> LicenseState:
    if (state := find_license(database, license_id)) is None:
        raise LicenseError(
            f"This home's ledger has no licence {license_id[:80]!r}.",
            "`semiopen license list` shows their ids.",
        )
    return state


def all_licenses(database: sql.Connection) -> list[LicenseState]:
    query = sql.select(licenses.c.license_id).order_by(sql.text("rowid"))
    return [require_license(database, each) for each in database.execute(query).scalars().all()]


def open_account(database: sql.Connection, terms: Terms, spent: int = 0) -> None:
    ids = {"license_id": terms.license_id, "package_id": terms.package_id}
    database.execute(licenses.insert().values(**ids, spent=spent))


def update_account(database: sql.Connection, license_id: str, **values: object) -> None:
    database.execute(licenses.update().where(licenses.c.license_id == license_id).values(values))


def add_revision(database: sql.Connection, terms: Terms, envelope: Envelope) -> None:
    same_number = sql.select(revisions.c.sha256).where(
        revisions.c.license_id == terms.license_id, revisions.c.revision == terms.revision
    )
    known = database.execute(same_number).scalars().all()
    if terms_sha256(envelope) in known:
        return
    database.execute(
        revisions.insert().values(
            sha256=terms_sha256(envelope),
            license_id=terms.license_id,
            revision=terms.revision,
            issued_at=terms.issued_at,
            envelope=envelope.to_bytes(),
        )
    )
    if known:
        warnings.warn(
            f"{terms.customer}'s licence {terms.license_id} was renewed twice as revision "
            f"{terms.revision}, as after a restore. The latest renewal alone applies, so repeat "
            "anything that it lacks.",
            SemiOpenWarning,
            stacklevel=2,
        )


def add_nonces(
    database: sql.Connection, license_id: str, nonces: Iterable[str], is_used: bool = False
) -> None:
    rows = [{"license_id": license_id, "nonce": nonce, "is_used": is_used} for nonce in nonces]
    if rows:
        database.execute(insert(offline_nonces).on_conflict_do_nothing(), rows)


def nonces_of(database: sql.Connection, license_id: str, is_used: bool) -> list[str]:
    query = sql.select(offline_nonces.c.nonce).where(
        offline_nonces.c.license_id == license_id, offline_nonces.c.is_used == is_used
    )
    return list(database.execute(query.order_by(sql.text("rowid"))).scalars())
