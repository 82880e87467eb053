"""Copying rows from one ledger's database to another's, of either kind."""

from collections.abc import Iterable

import sqlalchemy as sql

from semiopen.vendor_sdk.ledger.databases.inserts import insert_missing
from semiopen.vendor_sdk.ledger.schema import about, alembic_version, metadata

# Each comes after the tables that it refers to.
CONTENTS = [table for table in metadata.sorted_tables if table not in (about, alembic_version)]

_ROWS_AT_ONCE = 2000


def copy_missing_rows(
    source: sql.Connection, target: sql.Connection, tables: Iterable[sql.Table]
) -> None:
    for table in tables:
        # The target numbers the log itself, in the same order.
        query = sql.select(*(column for column in table.columns if column.name != "id"))
        in_pieces = query.order_by(*table.primary_key).execution_options(yield_per=_ROWS_AT_ONCE)
        with source.execute(in_pieces) as found:
            for rows in found.partitions():
                target.execute(insert_missing(target, table), [row._asdict() for row in rows])


def copy_identity(source: sql.Connection, target: sql.Connection) -> None:
    """The target then has the source's id, and honours its nonces."""
    nonce_key = source.execute(sql.select(about.c.nonce_key)).scalar_one()
    target.execute(about.update().values(nonce_key=nonce_key))
