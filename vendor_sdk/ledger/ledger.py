"""Opening a home's ledger, and the transactions through which all else reaches it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError, NewerFormatError
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import AttackResult
from semiopen.vendor_sdk.ledger.schema import (
    SCHEMA_VERSION,
    about,
    add_attack_results,
    attack_results,
    metadata,
    revisions,
)
from semiopen.vendor_sdk.ledger.sqlite import ledger_path, open_engine


class Ledger:
    """Created on first use. Several threads and processes may share it."""

    def __init__(self, home: Path) -> None:
        self.path = ledger_path(home)
        self._engine = open_engine(self.path)
        with self.transaction() as books:
            database = books.database
            if not sql.inspect(database).get_table_names():
                metadata.create_all(database)
                database.execute(
                    about.insert().values(
                        schema_version=SCHEMA_VERSION, nonce_key=secrets.token_bytes(32)
                    )
                )
            version: int = database.execute(sql.select(about.c.schema_version)).scalar_one()
            if version > SCHEMA_VERSION:
                raise NewerFormatError(
                    f"{self.path} has schema version {version}; "
                    f"this semiopen reads up to {SCHEMA_VERSION}.",
                    "Upgrade semiopen.",
                )
            if not sql.inspect(database).has_table(attack_results.name):
                add_attack_results(database)
            self.nonce_key: bytes = database.execute(sql.select(about.c.nonce_key)).scalar_one()

    @classmethod
    def find(cls, home: Path) -> Self | None:
        """Open a home's ledger, but create none."""
        return cls(home) if ledger_path(home).exists() else None

    @contextmanager
    def transaction(self) -> Iterator[Books]:
        """On disk when the block ends, or rolled back if it raises."""
        try:
            with self._engine.begin() as database:
                yield Books(database)
        except sql.exc.DBAPIError as error:
            raise LicenseError(f"The ledger {self.path} cannot be used: {error.orig}.") from error

    @contextmanager
    def account(self, license_id: str) -> Iterator[Account]:
        """A transaction that concerns one licence."""
        with self.transaction() as books:
            yield books.account(license_id)

    def attack_results(self) -> list[AttackResult]:
        with self.transaction() as books:
            return books.attack_results()

    def check_health(self) -> None:
        with self.transaction() as books:
            books.database.execute(sql.select(revisions.c.sha256).limit(1))
