"""Keep use apart from leases, answers apart from the log, and a checksum of each licence.

Version 1 was only ever in SQLite, so this speaks its dialect.
"""

import json

import sqlalchemy as sql
from alembic import op
from sqlalchemy import Boolean, Column, Integer, LargeBinary, String

from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.ledger.states import checksum

revision = "2"
down_revision = "1"

_ITS_GRANTS = (
    "FROM last_grants WHERE (license_id, enclave) = (enclaves.license_id, enclaves.enclave)"
)


def upgrade() -> None:
    _add_columns()
    _add_tables()
    _pin_terms()
    _estimate_use()
    with op.batch_alter_table("grants", recreate="always") as grants:
        grants.drop_column("answer")
    # A broker of release 0.1 that is still running reads this column before each of its writes,
    # and the version only at its start. It must fail, or it would leave the checksums wrong.
    op.alter_column("revisions", "envelope", new_column_name="signed_terms")
    if not sql.inspect(op.get_bind()).has_table("attack_results"):
        _add_attack_results()


def _add_columns() -> None:
    for table, texts, numbers in (
        ("about", ["moved_to", "moving_from"], ["checked_at"]),
        ("licenses", ["moved_to", "terms_sha256", "checksum"], ["position"]),
        ("offline_nonces", [], ["position"]),
        ("pushes", [], ["position"]),
        ("enclaves", [], ["used", "ends_at", "changed_at"]),
    ):
        for name in texts:
            op.add_column(table, Column(name, String))
        for name in numbers:
            op.add_column(table, Column(name, Integer, nullable=False, server_default="0"))
        if "position" in numbers:
            op.execute(sql.table(table, sql.column("position")).update().values(position=_ROWID))


_ROWID = sql.literal_column("rowid", Integer)


def _owner() -> tuple[Column[str], Column[str]]:
    return (
        Column("license_id", String, sql.ForeignKey("licenses.license_id"), primary_key=True),
        Column("enclave", String, primary_key=True),
    )


def _add_tables() -> None:
    op.create_table(
        "roles", Column("root", String, primary_key=True), Column("role", String, primary_key=True)
    )
    op.create_table(
        "markers",
        Column("root", String, primary_key=True),
        Column("marker", String, nullable=False),
    )
    op.create_table(
        "retirements",
        Column("seal_id", String, primary_key=True),
        Column("retired_at", Integer, nullable=False),
    )
    op.create_table(
        "reports",
        *_owner(),
        Column("is_statement", Boolean, primary_key=True),
        Column("reported_at", Integer, primary_key=True),
        Column("used", Integer, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "answers",
        *_owner(),
        Column("request_sha256", String, nullable=False),
        Column("useless_at", Integer, nullable=False),
        Column("answer", LargeBinary, nullable=False),
    )
    op.create_index("answers_by_age", "answers", ["license_id", "useless_at"])


def _pin_terms() -> None:
    op.execute(
        "UPDATE licenses SET terms_sha256 = (SELECT sha256 FROM revisions"
        " WHERE license_id = licenses.license_id"
        " ORDER BY issued_at DESC, revision DESC, sha256 LIMIT 1)"
    )
    database = op.get_bind()
    for row in database.exec_driver_sql("SELECT * FROM licenses").all():
        database.exec_driver_sql(
            "UPDATE licenses SET checksum = ? WHERE license_id = ?",
            (checksum(row._asdict()), row.license_id),
        )


def _estimate_use() -> None:
    """An enclave never held more than one lease, so it has used at least all the rest.

    Its use is dated at its last grant, or at 0 if that was in another ledger's log.
    """
    database = op.get_bind()
    pinned = (
        "SELECT licenses.license_id, envelope FROM licenses JOIN revisions ON sha256 = terms_sha256"
    )
    for license_id, envelope in database.exec_driver_sql(pinned).all():
        terms = json.loads(Envelope.parse(envelope, "The ledger's licence").unverified_payload)
        database.exec_driver_sql(
            "UPDATE enclaves SET used = max(0, granted - coalesce(returned, ?))"
            " WHERE license_id = ?",
            (terms["lease_tokens"], license_id),
        )
    for statement in (
        "CREATE TEMP TABLE last_grants AS SELECT * FROM grants"
        " WHERE id IN (SELECT max(id) FROM grants GROUP BY license_id, enclave)",
        "CREATE INDEX last_grants_by_owner ON last_grants (license_id, enclave)",
        f"UPDATE enclaves SET changed_at = coalesce((SELECT issued_at {_ITS_GRANTS}), 0),"  # noqa: S608
        f" ends_at = coalesce((SELECT issued_at + seconds {_ITS_GRANTS}), 0)",
        "INSERT INTO reports SELECT license_id, enclave, returned IS NOT NULL, changed_at, used"
        " FROM enclaves WHERE used > 0",
        "INSERT INTO answers SELECT license_id, enclave, request_sha256,"
        " issued_at + seconds + 30 * 86400, answer FROM last_grants WHERE answer IS NOT NULL",
        "DROP TABLE last_grants",
    ):
        op.execute(statement)


def _add_attack_results() -> None:
    op.create_table(
        "attack_results",
        Column("source_sha256", String, primary_key=True),
        Column("sealed_layers", Integer, primary_key=True),
        Column("measure", String, primary_key=True),
        Column("attack", String, primary_key=True),
        Column("query_tokens", Integer, primary_key=True),
        Column("recovery", sql.Float, primary_key=True),
        Column("is_audit", Boolean, primary_key=True),
    )
    op.execute(
        "INSERT INTO attack_results"
        " SELECT DISTINCT source_sha256, sealed_layers, 'ratio', attack, query_tokens, ratio, 1"
        " FROM audits WHERE sealed_layers IS NOT NULL AND ratio IS NOT NULL"
    )
