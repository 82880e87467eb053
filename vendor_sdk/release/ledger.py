"""The ledger's database: its schema, and transactions that exclude each other."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Column, ForeignKey, Integer, LargeBinary, String, Table

from semiopen.formats.errors import LicenseError, NewerFormatError
from semiopen.formats.files import sync

LEDGER_FILE = "ledger.sqlite3"
SCHEMA_VERSION = 1

_metadata = sql.MetaData()


def _license_id(primary_key: bool = False) -> Column[str]:
    return Column(
        "license_id", ForeignKey("licenses.license_id"), primary_key=primary_key, nullable=False
    )


about = Table(
    "about",
    _metadata,
    Column("schema_version", Integer, nullable=False),
    Column("nonce_key", LargeBinary, nullable=False),
)
licenses = Table(
    "licenses",
    _metadata,
    Column("license_id", String, primary_key=True),
    Column("package_id", String, nullable=False),
    Column("spent", Integer, sql.CheckConstraint("spent >= 0"), nullable=False),
    Column("revoked_at", Integer),
    Column("moved_at", Integer),  # Exported, so another ledger is its only one.
)
revisions = Table(
    "revisions",
    _metadata,
    Column("sha256", String, primary_key=True),
    _license_id(),
    Column("revision", Integer, nullable=False),  # A restored home may use a number again.
    Column("issued_at", Integer, nullable=False),
    Column("envelope", LargeBinary, nullable=False),
    sql.Index("revisions_by_age", "license_id", "issued_at", "revision"),
)
offline_nonces = Table(
    "offline_nonces",
    _metadata,
    _license_id(primary_key=True),
    Column("nonce", String, primary_key=True),
    Column("is_used", sql.Boolean, nullable=False),
)
enclaves = Table(
    "enclaves",
    _metadata,
    _license_id(primary_key=True),
    Column("enclave", String, primary_key=True),  # The fingerprint of `key`.
    Column("key", LargeBinary, nullable=False),
    Column("leases", Integer, nullable=False),
    Column("granted", Integer, nullable=False),
    Column("returned", Integer),  # Set once, by its statement.
)
grants = Table(
    "grants",
    _metadata,
    Column("id", Integer, primary_key=True),
    Column("request_sha256", String, nullable=False, unique=True),
    Column("nonce", String, nullable=False, unique=True),
    _license_id(),
    Column("enclave", String, nullable=False),
    Column("lease", Integer, nullable=False),
    Column("tokens", Integer, nullable=False),
    Column("seconds", Integer, nullable=False),
    Column("issued_at", Integer, nullable=False),
    Column("tee", String, nullable=False),
    Column("measurement", String),
    Column("chip_id", String),
    Column("answer", LargeBinary),  # Null once restored from a backup.
)
pushes = Table(
    "pushes",
    _metadata,
    Column("seal_id", String, primary_key=True),
    Column("url", String, primary_key=True),
    Column("revision", String, primary_key=True),  # The tag, or else the commit.
    Column("is_tag", sql.Boolean, nullable=False),
    Column("pushed_at", Integer, nullable=False),
)
audits = Table(
    "audits",
    _metadata,
    Column("report", String, primary_key=True),  # Its folder.
    Column("source_sha256", String, primary_key=True),
    Column("deployment", String, primary_key=True),
    Column("source", String, nullable=False),
    Column("sealed_layers", Integer),  # Null unless just the bottom layers were sealed.
    Column("attack", String, nullable=False),
    Column("query_tokens", Integer, nullable=False),
    Column("ratio", sql.Float),
    Column("audited_at", Integer, nullable=False),
)


class Ledger:
    """Created on first use. Several threads and processes may share it."""

    def __init__(self, home: Path) -> None:
        self.path = home / LEDGER_FILE
        if not self.path.exists():
            home.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)  # SQLite gives its journal the same mode.
            sync(home)
        # No pool: a connection is cheap, and none then outlives a file that was replaced.
        self._engine = sql.create_engine(
            sql.URL.create("sqlite", database=str(self.path)),
            poolclass=sql.NullPool,
            connect_args={"timeout": 30, "isolation_level": None},
            hide_parameters=True,
        )
        sql.event.listen(self._engine, "begin", _begin_exclusively)
        with self.transaction() as database:
            if not sql.inspect(database).get_table_names():
                _metadata.create_all(database)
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
            self.nonce_key: bytes = database.execute(sql.select(about.c.nonce_key)).scalar_one()

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        """On disk when the block ends, or rolled back if it raises."""
        try:
            with self._engine.begin() as database:
                yield database
        except sql.exc.DBAPIError as error:
            raise LicenseError(f"The ledger {self.path} cannot be used: {error.orig}.") from error


def _begin_exclusively(database: Any) -> None:
    database.exec_driver_sql("PRAGMA foreign_keys = ON")
    database.exec_driver_sql("PRAGMA synchronous = EXTRA")
    # The write lock comes before the first read, so no two grants can see the same balance.
    database.exec_driver_sql("BEGIN IMMEDIATE")
