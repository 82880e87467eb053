"""Opening a ledger, and the transactions through which all else reaches it."""

import hashlib
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sql
from pydantic import ValidationError

from semiopen.formats.errors import LicenseError, NewerFormatError
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.databases.choice import database_at, is_absent
from semiopen.vendor_sdk.ledger.databases.interface import Scope
from semiopen.vendor_sdk.ledger.records import AttackResult
from semiopen.vendor_sdk.ledger.schema import SCHEMA_VERSION, about, alembic_version, metadata
from semiopen.vendor_sdk.ledger.states import DamageError, FindRoot
from semiopen.vendor_sdk.ledger.whereabouts import refuse_if_elsewhere, remember

_HEALTH_SECONDS = 0.25  # Anyone may ask for a check, so a write is not repeated sooner than this.


class Ledger:
    """Created on first use, and migrated when opened. Threads and processes may share it.

    With no `url`, it is the file in `home`.
    """

    def __init__(
        self,
        home: Path,
        url: str | None = None,
        find_root: FindRoot = lambda _: None,
        *,
        may_be_closed: bool = False,
    ) -> None:
        self.database = database_at(home, url)  # For this folder's modules alone.
        self.where = self.database.where
        self._find_root, self._may_be_closed = find_root, may_be_closed
        self._written_at = -math.inf
        if url is None and is_absent(home, url) and not may_be_closed:
            refuse_if_elsewhere(home)
        with self._explained():
            self.database.create_if_new(_create)
        with self._connection(Scope.READING) as database:
            self.was_migrated = self._version(database) < SCHEMA_VERSION
        if self.was_migrated:
            self._upgrade()
        with self.reading() as books:
            if url is None and not (may_be_closed or books.has_licenses()):
                refuse_if_elsewhere(home)
        if url is not None and not may_be_closed:
            remember(home, url, self.where)

    @classmethod
    def find(
        cls, home: Path, url: str | None = None, find_root: FindRoot = lambda _: None
    ) -> Self | None:
        """Open a ledger, but create no file for one."""
        if not is_absent(home, url):
            return cls(home, url, find_root)
        if url is None:
            refuse_if_elsewhere(home)
        return None

    @property
    def id(self) -> str:
        """It follows the ledger through a move, and through a restore into an empty one."""
        return hashlib.sha256(b"semiopen.ledger-id" + self.nonce_key).hexdigest()[:32]

    def transaction(self) -> AbstractContextManager[Books]:
        """It excludes every other writer. On disk when the block ends, or undone if that raises."""
        return self._books(Scope.WHOLE)

    def reading(self) -> AbstractContextManager[Books]:
        return self._books(Scope.READING)

    @contextmanager
    def account(self, license_id: str) -> Iterator[Account]:
        """A transaction that concerns one licence."""
        with self._books(license_id) as books:
            yield books.account(license_id)

    def attack_results(self) -> list[AttackResult]:
        with self.reading() as books:
            return books.attack_results()

    def check_health(self) -> None:
        """Raises unless a grant could be entered."""
        is_due = time.monotonic() - self._written_at > _HEALTH_SECONDS
        with self._books("health" if is_due else Scope.READING) as books:
            if is_due:
                books.database.execute(about.update().values(checked_at=time.time_ns()))
        self.database.check_room()
        if is_due:
            self._written_at = time.monotonic()

    @contextmanager
    def _books(self, scope: Scope | str) -> Iterator[Books]:
        with self._connection(scope) as database:
            # Each time, since another process may have moved, migrated or restored the ledger.
            self._version(database)
            self._admit(database)
            yield Books(database, self._find_root)

    @contextmanager
    def _connection(self, scope: Scope | str) -> Iterator[sql.Connection]:
        with self._explained(), self.database.engine.begin() as database:
            self.database.begin(database, scope)
            yield database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DamageError, ValidationError) as error:
            fault = error if isinstance(error, DamageError) else f"{error.title} is malformed"
            message = f"The ledger {self.where} is damaged: {fault}."
            raise LicenseError(message, self.database.remedy) from None
        except sql.exc.SQLAlchemyError as error:
            cause = getattr(error, "orig", None) or error
            reason = str(cause).partition("\n")[0].rstrip(".")
            message = f"The ledger {self.where} cannot be used: {reason}."
            raise LicenseError(message, self.database.hint(cause)) from None

    def _version(self, database: sql.Connection) -> int:
        version: Any = database.execute(sql.select(about.c.schema_version)).scalar_one()
        if not isinstance(version, int) or version < 1:
            raise DamageError("it has no schema version")
        if version > SCHEMA_VERSION:
            raise NewerFormatError(
                f"{self.where} has schema version {version}; "
                f"this semiopen reads up to {SCHEMA_VERSION}.",
                "Upgrade semiopen.",
            )
        return version

    def _admit(self, database: sql.Connection) -> None:
        row = database.execute(sql.select(about)).one()
        self.nonce_key: bytes = row.nonce_key
        if self._may_be_closed:
            return
        if row.moved_to is not None:
            raise LicenseError(
                f"The ledger {self.where} has moved to {row.moved_to}.",
                "Name its new place in SEMIOPEN_LEDGER, or with --ledger.",
            )
        if row.moving_from is not None:
            raise LicenseError(
                f"The move of the ledger from {row.moving_from} to {self.where} is not finished.",
                "Run the same `semiopen ledger move` again.",
            )

    def _upgrade(self) -> None:
        # Alembic is slow to import, and is needed once in each release.
        from semiopen.vendor_sdk.ledger.migrations.upgrading import upgrade

        with self._connection(Scope.WHOLE) as database:
            if (version := self._version(database)) < SCHEMA_VERSION:
                upgrade(database, version)


def _create(database: sql.Connection) -> None:
    metadata.create_all(database, checkfirst=False)
    database.execute(alembic_version.insert().values(version_num=str(SCHEMA_VERSION)))
    database.execute(
        about.insert().values(schema_version=SCHEMA_VERSION, nonce_key=secrets.token_bytes(32))
    )
