"""All that is peculiar to SQLite: its file, its lock, and its additions to SQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sql
from sqlalchemy.dialects.sqlite import insert

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import sync

WRITING_ORDER = sql.literal_column("rowid", sql.Integer)

_LOCK_SECONDS = 30


def ledger_path(home: Path) -> Path:
    return home / "ledger.sqlite3"


def open_engine(path: Path) -> sql.Engine:
    """Its transactions exclude each other, across threads and processes."""
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # SQLite gives its journal the same mode.
        sync(path.parent)
    # No pool: a connection is cheap, and none then outlives a file that was replaced.
    engine = sql.create_engine(
        sql.URL.create("sqlite", database=str(path)),
        poolclass=sql.NullPool,
        connect_args={"timeout": _LOCK_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )
    sql.event.listen(engine, "begin", _begin_exclusively)
    return engine


def _begin_exclusively(database: sql.Connection) -> None:
    database.exec_driver_sql("PRAGMA foreign_keys = ON")
    database.exec_driver_sql("PRAGMA synchronous = EXTRA")
    # The write lock comes before the first read, so no two grants can see the same balance.
    database.exec_driver_sql("BEGIN IMMEDIATE")


def insert_missing(table: sql.Table) -> sql.Insert:
    return insert(table).on_conflict_do_nothing()


def insert_or_replace(table: sql.Table) -> sql.Insert:
    return table.insert().prefix_with("OR REPLACE")


def image_without_answers(path: Path) -> bytes:
    """Answers are most of the bytes, and serve only an enclave that is waiting for one now."""
    try:
        with (
            closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as live,
            closing(sqlite3.connect(":memory:", isolation_level=None)) as copy,
        ):
            live.backup(copy)
            copy.executescript("UPDATE grants SET answer = NULL; VACUUM;")
            return copy.serialize()
    except sqlite3.Error as error:
        raise KeyStoreError(f"The ledger {path} cannot be copied: {error}.") from None
