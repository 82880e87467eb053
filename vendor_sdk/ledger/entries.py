"""What the ledger holds of a licence itself: its terms, its standing and its nonces."""

import warnings
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.licensing.license import Terms, terms_sha256
from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.ledger.databases.inserts import insert_missing
from semiopen.vendor_sdk.ledger.records import LicenseState
from semiopen.vendor_sdk.ledger.schema import licenses, offline_nonces, revisions
from semiopen.vendor_sdk.ledger.states import (
    STATES,
    DamageError,
    FindRoot,
    checked_row,
    checksum,
    read_revision,
    read_state,
)


class Entry:
    """It lasts for one transaction, in which no one else can change it. It may be unopened."""

    def __init__(self, database: sql.Connection, license_id: str, find_root: FindRoot) -> None:
        self._database, self._find_root = database, find_root
        self.license_id = license_id

    def open(self, package_id: str) -> None:
        row = dict.fromkeys(("revoked_at", "moved_at", "moved_to", "terms_sha256"))
        row |= {"license_id": self.license_id, "package_id": package_id, "spent": 0}
        self._database.execute(licenses.insert(), row | {"checksum": checksum(row)})

    def find_state(self) -> LicenseState | None:
        query = STATES.where(licenses.c.license_id == self.license_id)
        row = self._database.execute(query).first()
        return None if row is None else read_state(row, self._find_root)

    def state(self) -> LicenseState:
        if (state := self.find_state()) is None:
            raise LicenseError(
                f"This home's ledger has no licence {self.license_id[:80]!r}.",
                "`semiopen license list` shows their ids.",
            )
        return state

    def revisions(self) -> list[tuple[Envelope, Terms]]:
        query = self._select(revisions).order_by(revisions.c.revision, revisions.c.issued_at)
        found = [
            read_revision(self.license_id, row.sha256, row.signed_terms, self._find_root)[:2]
            for row in self._database.execute(query).all()
        ]
        if len({envelope.signatures[0].keyid for envelope, _ in found}) > 1:
            raise DamageError(f"the revisions of licence {self.license_id} have different signers")
        return found

    def add_revision(self, terms: Terms, envelope: Envelope) -> None:
        """The caller has made the signature, or checked it."""
        same_number = self._select(revisions).filter_by(revision=terms.revision)
        known = [row.sha256 for row in self._database.execute(same_number)]
        if terms_sha256(envelope) in known:
            return
        self._insert(
            revisions,
            sha256=terms_sha256(envelope),
            revision=terms.revision,
            issued_at=terms.issued_at,
            signed_terms=envelope.to_bytes(),
        )
        latest_first = self._select(revisions).order_by(
            revisions.c.issued_at.desc(), revisions.c.revision.desc(), revisions.c.sha256
        )
        self._change(terms_sha256=self._database.execute(latest_first.limit(1)).one().sha256)
        if known:
            warnings.warn(
                f"{terms.customer}'s licence {terms.license_id} was renewed twice as revision "
                f"{terms.revision}, as after a restore. The latest renewal alone applies, so "
                "repeat anything that it lacks.",
                SemiOpenWarning,
                stacklevel=2,
            )

    def revoke(self, when: int) -> None:
        """The earliest time stands."""
        if (known := self._row()["revoked_at"]) is None or when < known:
            self._change(revoked_at=when)

    def move(self, now: int, to: str | None = None) -> None:
        """Close the licence here. `to` is the id of the ledger that has it, if that is known."""
        row = self._row()
        self._change(moved_at=row["moved_at"] or now, moved_to=to or row["moved_to"])

    def take_back(self) -> None:
        """Open it again. The caller knows that no other ledger has it."""
        self._change(moved_at=None, moved_to=None)

    def add_nonces(self, nonces: Iterable[str], is_used: bool = False) -> None:
        """Add nonces for requests by file. One that is used stays so."""
        nonces = list(nonces)
        rows = [{"license_id": self.license_id, "nonce": n, "is_used": is_used} for n in nonces]
        if rows:
            self._database.execute(insert_missing(self._database, offline_nonces), rows)
        if rows and is_used:
            for nonce in set(nonces).intersection(self.nonces(is_used=False)):
                self._use_nonce(nonce)

    def nonces(self, is_used: bool) -> list[str]:
        query = self._select(offline_nonces).filter_by(is_used=is_used)
        in_order = query.order_by(offline_nonces.c.position, offline_nonces.c.nonce)
        return [row.nonce for row in self._database.execute(in_order)]

    def has_unused_nonce(self, nonce: str) -> bool:
        query = self._select(offline_nonces).filter_by(nonce=nonce, is_used=False)
        return self._database.execute(query).first() is not None

    def _use_nonce(self, nonce: str) -> None:
        row = offline_nonces.update().filter_by(license_id=self.license_id, nonce=nonce)
        self._database.execute(row.values(is_used=True))

    def _row(self) -> dict[str, Any]:
        return checked_row(self._database.execute(self._select(licenses)).one())

    def _change(self, **values: object) -> None:
        """The one way to change the licence's row, so that damage never gets a fresh checksum."""
        values["checksum"] = checksum(self._row() | values)
        self._database.execute(licenses.update().filter_by(license_id=self.license_id), values)

    def _select(self, table: sql.Table) -> sql.Select[Any]:
        return sql.select(table).filter_by(license_id=self.license_id)

    def _insert(self, table: sql.Table, **values: object) -> None:
        self._database.execute(table.insert(), {"license_id": self.license_id, **values})
