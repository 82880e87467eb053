"""A ledger in one file of a home."""

import fcntl
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import require_room, sync
from semiopen.vendor_sdk.ledger.databases.interface import Scope

_LOCK_SECONDS = 30
_ROOM_FOR_A_GRANT = 1 << 20
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def ledger_path(home: Path) -> Path:
    return home / "ledger.sqlite3"


class SqliteFile:
    remedy = (
        "Move the file aside, and run `semiopen keys restore` on a good backup. "
        "`semiopen keys backup --keys-only` saves the keys first."
    )

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.where = str(self.path)
        # No pool: a connection is cheap, and none then outlives a file that was replaced.
        self.engine = sql.create_engine(
            "sqlite://", creator=self._connect, poolclass=sql.NullPool, hide_parameters=True
        )

    def _connect(self) -> sqlite3.Connection:
        never_create = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(never_create, _LOCK_SECONDS, isolation_level=None, uri=True)

    def begin(self, connection: sql.Connection, scope: Scope | str) -> None:
        if scope is Scope.READING:
            connection.exec_driver_sql("PRAGMA query_only = ON")
            connection.exec_driver_sql("BEGIN")
            return
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql("PRAGMA synchronous = EXTRA")
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def create_if_new(self, create: Callable[[sql.Connection], None]) -> None:
        """The file gets its name only when it is whole, so an empty one is always damage."""
        if self.path.exists():
            return
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if self.path.exists():
                return
            draft = SqliteFile(self.path.with_name(f".{self.path.name}.new"))
            # A journal that outlived its file would be played back into the new one.
            for leftover in (draft.path, f"{draft.path}-journal", f"{self.path}-journal"):
                Path(leftover).unlink(missing_ok=True)
            draft.path.touch(0o600)  # SQLite gives its journal the same mode.
            with draft.engine.begin() as connection:
                draft.begin(connection, Scope.WHOLE)
                create(connection)
            draft.path.replace(self.path)
            sync(self.path.parent)
        finally:
            os.close(folder)

    def check_room(self) -> None:
        require_room(self.path.parent, _ROOM_FOR_A_GRANT, "The ledger needs room for each grant.")

    def hint(self, error: BaseException) -> str:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE:
            return self.remedy
        return (
            "Check that the file is there, that you may write to its folder, and the disk's room."
        )

    def copy_to(self, path: Path) -> None:
        """Page by page, which holds grants up far more briefly than a copy of the rows would."""
        try:
            with closing(self._connect()) as live, closing(sqlite3.connect(path)) as copy:
                live.backup(copy)
                (verdict,) = copy.execute("PRAGMA integrity_check(1)").fetchone()
                if verdict != "ok":
                    raise sqlite3.DatabaseError(" ".join(verdict.split()))
                # Free pages may hold answers that were deleted.
                copy.executescript("DELETE FROM answers; VACUUM;")
        except sqlite3.Error as error:
            message = f"The ledger {self.where} cannot be copied to {path.parent}: {error}."
            raise LicenseError(message, self.hint(error)) from None
