"""The whole ledger, as one transaction sees it."""

import sqlalchemy as sql

from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.databases.inserts import insert_missing, insert_or_replace
from semiopen.vendor_sdk.ledger.records import (
    AttackResult,
    AuditNote,
    GrantRecord,
    LicenseState,
    LicenseUsage,
)
from semiopen.vendor_sdk.ledger.schema import (
    attack_results,
    audits,
    enclaves,
    grants,
    licenses,
    markers,
    pushes,
    retirements,
    revisions,
    roles,
)
from semiopen.vendor_sdk.ledger.states import STATES, FindRoot, read_state
from semiopen.vendor_sdk.ledger.totals import add_up

_MAX_LABEL = 200
_OLDEST_FIRST = (licenses.c.position, licenses.c.license_id)


class Books:
    """Every list is oldest first."""

    def __init__(self, database: sql.Connection, find_root: FindRoot) -> None:
        self.database = database  # For this folder's modules alone.
        self._find_root = find_root

    def account(self, license_id: str) -> Account:
        return Account(self.database, license_id, self._find_root)

    def accounts(self, package_id: str | None = None) -> list[Account]:
        query = sql.select(licenses.c.license_id).order_by(*_OLDEST_FIRST)
        if package_id is not None:
            query = query.filter_by(package_id=package_id)
        return [self.account(license_id) for license_id in self.database.scalars(query)]

    def licenses(self) -> list[LicenseState]:
        rows = self.database.execute(STATES.order_by(*_OLDEST_FIRST))
        return [state for row in rows if (state := read_state(row, self._find_root))]

    def usage(
        self, now: float, start: int | None = None, end: int | None = None
    ) -> list[LicenseUsage]:
        return add_up(self.database, self.licenses(), int(now), start, end)

    def has_licenses(self) -> bool:
        return self.database.execute(sql.select(licenses).limit(1)).first() is not None

    def check_whole(self) -> None:
        """Raises if any part of a licence is damaged, so that a restore could not read it."""
        self.usage(now=0)
        for account in self.accounts():
            account.exported()

    def roles(self, root: str) -> set[str]:
        """What the homes that have used this ledger are for this root."""
        return set(self.database.scalars(sql.select(roles.c.role).filter_by(root=root)))

    def note_role(self, root: str, role: str) -> None:
        self.database.execute(
            insert_missing(self.database, roles), {"root": root, "role": str(role)}
        )

    def marker(self, root: str) -> str | None:
        found: str | None = self.database.scalar(sql.select(markers.c.marker).filter_by(root=root))
        return found

    def set_marker(self, root: str, marker: str) -> None:
        """Whoever then reads a new, random marker has this very database, and not a copy."""
        row = {"root": root, "marker": marker}
        self.database.execute(insert_or_replace(self.database, markers), row)

    def retire(self, seal_id: str, when: int) -> None:
        """For the brokers that share this ledger, whose own key stores may not know yet."""
        row = {"seal_id": seal_id, "retired_at": when}
        self.database.execute(insert_missing(self.database, retirements), row)

    def is_retired(self, seal_id: str) -> bool:
        query = sql.select(retirements).filter_by(seal_id=seal_id)
        return self.database.execute(query).first() is not None

    def license_with_terms(self, sha256: str | None) -> LicenseState | None:
        """The licence, as it is now, of which some revision has this digest."""
        query = sql.select(revisions.c.license_id).filter_by(sha256=sha256)
        license_id = self.database.scalar(query)
        return self.account(license_id).state() if license_id else None

    def grants(self, license_id: str | None) -> list[GrantRecord]:
        names = [name for name in GrantRecord.__dataclass_fields__ if name != "returned"]
        returned = sql.case((grants.c.lease == enclaves.c.leases, enclaves.c.returned))
        same = sql.and_(*(grants.c[name] == enclaves.c[name] for name in ("license_id", "enclave")))
        query = sql.select(*(grants.c[name] for name in names), returned.label("returned"))
        if license_id is not None:
            self.account(license_id).state()  # An unknown licence is an error, not an empty log.
            query = query.where(grants.c.license_id == license_id)
        rows = self.database.execute(query.join(enclaves, same).order_by(grants.c.id))
        return [GrantRecord(**row._asdict()) for row in rows]

    def audits(self) -> list[AuditNote]:
        rows = self.database.execute(sql.select(audits).order_by(audits.c.audited_at))
        return [AuditNote(**row._asdict()) for row in rows]

    def attack_results(self) -> list[AttackResult]:
        return [
            AttackResult(**row._asdict())
            for row in self.database.execute(sql.select(attack_results))
        ]

    def pushes(self) -> list[tuple[str, str, str]]:
        """The seal id, URL and revision of each."""
        rows = self.database.execute(
            sql.select(pushes).order_by(pushes.c.pushed_at, pushes.c.position)
        )
        return [(row.seal_id, row.url, row.revision) for row in rows]

    def revision_to_pin(self, seal_id: str) -> str | None:
        """The newest tag, or else commit, that holds this seal in every repo it was pushed to."""
        best_first = sql.select(pushes).order_by(pushes.c.is_tag.desc(), pushes.c.position.desc())
        rows = self.database.execute(best_first.filter_by(seal_id=seal_id)).all()
        urls = {row.url for row in rows}
        for revision in (str(row.revision) for row in rows if len(row.revision) <= _MAX_LABEL):
            if urls == {row.url for row in rows if row.revision == revision}:
                return revision
        return None
