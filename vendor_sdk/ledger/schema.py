"""The ledger's tables. A change to them needs a migration, and the next SCHEMA_VERSION."""

import time

import sqlalchemy as sql
from sqlalchemy import Column, ForeignKey, LargeBinary, String, Table

SCHEMA_VERSION = 2  # Also the name of Alembic's newest revision.

metadata = sql.MetaData()

_Number = sql.BigInteger().with_variant(sql.Integer, "sqlite")  # 64 bits in both.


def _license_id(primary_key: bool = False) -> Column[str]:
    return Column(
        "license_id", ForeignKey("licenses.license_id"), primary_key=primary_key, nullable=False
    )


def _from_zero(name: str) -> Column[int]:
    return Column(name, _Number, nullable=False, server_default="0")


def _position() -> Column[int]:
    """It orders rows as they were written, and means nothing more."""
    return Column(
        "position", _Number, nullable=False, server_default="0", default=lambda: time.time_ns()
    )


about = Table(
    "about",
    metadata,
    Column("schema_version", _Number, nullable=False),  # Every release reads this first.
    Column("nonce_key", LargeBinary, nullable=False),
    Column("moved_to", String),  # Where the ledger is now. This copy is then closed.
    Column("moving_from", String),  # This copy is closed until that one is.
    _from_zero("checked_at"),  # Written only to learn whether anything can be.
)
alembic_version = Table(
    "alembic_version", metadata, Column("version_num", String(32), primary_key=True)
)
roles = Table(
    "roles",
    metadata,
    Column("root", String, primary_key=True),
    Column("role", String, primary_key=True),  # Of a home that has used this ledger.
)
# A restored copy of a ledger has its id. Only what is written later tells the two apart.
markers = Table(
    "markers",
    metadata,
    Column("root", String, primary_key=True),
    Column("marker", String, nullable=False),  # Random, from that root's latest sync.
)
retirements = Table(
    "retirements",
    metadata,
    Column("seal_id", String, primary_key=True),
    Column("retired_at", _Number, nullable=False),
)
licenses = Table(
    "licenses",
    metadata,
    Column("license_id", String, primary_key=True),
    Column("package_id", String, nullable=False),
    Column("spent", _Number, sql.CheckConstraint("spent >= 0"), nullable=False),
    Column("revoked_at", _Number),
    Column("moved_at", _Number),  # Handed to a broker, so another ledger is its only one.
    Column("moved_to", String),  # That ledger's id, unless a file carried it.
    Column("terms_sha256", String),  # Of the revision that applies.
    Column("checksum", String),  # Of the columns above.
    _position(),
)
revisions = Table(
    "revisions",
    metadata,
    Column("sha256", String, primary_key=True),
    _license_id(),
    Column("revision", _Number, nullable=False),  # A restored home may use a number again.
    Column("issued_at", _Number, nullable=False),
    Column("signed_terms", LargeBinary, nullable=False),
    sql.Index("revisions_by_age", "license_id", "issued_at", "revision"),
)
offline_nonces = Table(
    "offline_nonces",
    metadata,
    _license_id(primary_key=True),
    Column("nonce", String, primary_key=True),
    Column("is_used", sql.Boolean, nullable=False),
    _position(),
)
enclaves = Table(
    "enclaves",
    metadata,
    _license_id(primary_key=True),
    Column("enclave", String, primary_key=True),  # The fingerprint of `key`.
    Column("key", LargeBinary, nullable=False),
    Column("leases", _Number, nullable=False),
    Column("granted", _Number, nullable=False),
    Column("returned", _Number),  # Set by its statement.
    _from_zero("used"),  # As it last reported.
    _from_zero("ends_at"),  # Of its lease.
    _from_zero("changed_at"),
)
# Running totals and not differences, so that two copies of a ledger merge by their union.
reports = Table(
    "reports",
    metadata,
    _license_id(primary_key=True),
    Column("enclave", String, primary_key=True),
    Column("is_statement", sql.Boolean, primary_key=True),
    Column("reported_at", _Number, primary_key=True),
    Column("used", _Number, primary_key=True),
    sqlite_with_rowid=False,
)
grants = Table(
    "grants",
    metadata,
    Column("id", _Number, primary_key=True),
    Column("request_sha256", String, nullable=False, unique=True),
    Column("nonce", String, nullable=False, unique=True),
    _license_id(),
    Column("enclave", String, nullable=False),
    Column("lease", _Number, nullable=False),
    Column("tokens", _Number, nullable=False),
    Column("seconds", _Number, nullable=False),
    Column("issued_at", _Number, nullable=False),
    Column("tee", String, nullable=False),
    Column("measurement", String),
    Column("chip_id", String),
)
# An enclave waits for one answer at a time, so only its last can be asked for again.
answers = Table(
    "answers",
    metadata,
    _license_id(primary_key=True),
    Column("enclave", String, primary_key=True),
    Column("request_sha256", String, nullable=False),
    Column("useless_at", _Number, nullable=False),
    Column("answer", LargeBinary, nullable=False),
    sql.Index("answers_by_age", "license_id", "useless_at"),
)
pushes = Table(
    "pushes",
    metadata,
    Column("seal_id", String, primary_key=True),
    Column("url", String, primary_key=True),
    Column("revision", String, primary_key=True),  # The tag, or else the commit.
    Column("is_tag", sql.Boolean, nullable=False),
    Column("pushed_at", _Number, nullable=False),
    _position(),
)
audits = Table(
    "audits",
    metadata,
    Column("report", String, primary_key=True),  # Its folder.
    Column("source_sha256", String, primary_key=True),
    Column("deployment", String, primary_key=True),
    Column("source", String, nullable=False),
    Column("sealed_layers", _Number),  # Null unless just the bottom layers were sealed.
    Column("attack", String, nullable=False),
    Column("query_tokens", _Number, nullable=False),
    Column("ratio", sql.Float),
    Column("audited_at", _Number, nullable=False),
)
# Rows are only ever added, so that a weak audit cannot erase a strong one.
attack_results = Table(
    "attack_results",
    metadata,
    Column("source_sha256", String, primary_key=True),
    Column("sealed_layers", _Number, primary_key=True),
    Column("measure", String, primary_key=True),
    Column("attack", String, primary_key=True),
    Column("query_tokens", _Number, primary_key=True),
    Column("recovery", sql.Float, primary_key=True),
    Column("is_audit", sql.Boolean, primary_key=True),
)
