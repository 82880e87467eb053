"""The ledger's tables."""

import sqlalchemy as sql
from sqlalchemy import Column, ForeignKey, Integer, LargeBinary, String, Table

SCHEMA_VERSION = 1

metadata = sql.MetaData()


def _license_id(primary_key: bool = False) -> Column[str]:
    return Column(
        "license_id", ForeignKey("licenses.license_id"), primary_key=primary_key, nullable=False
    )


about = Table(
    "about",
    metadata,
    Column("schema_version", Integer, nullable=False),
    Column("nonce_key", LargeBinary, nullable=False),
)
licenses = Table(
    "licenses",
    metadata,
    Column("license_id", String, primary_key=True),
    Column("package_id", String, nullable=False),
    Column("spent", Integer, sql.CheckConstraint("spent >= 0"), nullable=False),
    Column("revoked_at", Integer),
    Column("moved_at", Integer),  # Exported, so another ledger is its only one.
)
revisions = Table(
    "revisions",
    metadata,
    Column("sha256", String, primary_key=True),
    _license_id(),
    Column("revision", Integer, nullable=False),  # A restored home may use a number again.
    Column("issued_at", Integer, nullable=False),
    Column("envelope", LargeBinary, nullable=False),
    sql.Index("revisions_by_age", "license_id", "issued_at", "revision"),
)
offline_nonces = Table(
    "offline_nonces",
    metadata,
    _license_id(primary_key=True),
    Column("nonce", String, primary_key=True),
    Column("is_used", sql.Boolean, nullable=False),
)
enclaves = Table(
    "enclaves",
    metadata,
    _license_id(primary_key=True),
    Column("enclave", String, primary_key=True),  # The fingerprint of `key`.
    Column("key", LargeBinary, nullable=False),
    Column("leases", Integer, nullable=False),
    Column("granted", Integer, nullable=False),
    Column("returned", Integer),  # Set once, by its statement.
)
grants = Table(
    "grants",
    metadata,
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
    metadata,
    Column("seal_id", String, primary_key=True),
    Column("url", String, primary_key=True),
    Column("revision", String, primary_key=True),  # The tag, or else the commit.
    Column("is_tag", sql.Boolean, nullable=False),
    Column("pushed_at", Integer, nullable=False),
)
audits = Table(
    "audits",
    metadata,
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
# Rows are only ever added, so that a weak audit cannot erase a strong one. Release 0.1 ignores this
# table, so the schema's version stays.
attack_results = Table(
    "attack_results",
    metadata,
    Column("source_sha256", String, primary_key=True),
    Column("sealed_layers", Integer, primary_key=True),
    Column("measure", String, primary_key=True),
    Column("attack", String, primary_key=True),
    Column("query_tokens", Integer, primary_key=True),
    Column("recovery", sql.Float, primary_key=True),
    Column("is_audit", sql.Boolean, primary_key=True),
)


def add_attack_results(database: sql.Connection) -> None:
    """Give a ledger of release 0.1 that table, with what its audits found."""
    attack_results.create(database)
    old, ratio = audits.c, sql.literal("ratio")
    row = old.source_sha256, old.sealed_layers, ratio, old.attack, old.query_tokens, old.ratio
    known = old.sealed_layers.is_not(None), old.ratio.is_not(None)
    rows = sql.select(*row, sql.true()).where(*known).distinct()
    database.execute(attack_results.insert().from_select(attack_results.columns.keys(), rows))
