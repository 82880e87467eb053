"""The two inserts that standard SQL lacks."""

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite


def insert_missing(database: sql.Connection, table: sql.Table) -> sql.Insert:
    return _insert(database, table).on_conflict_do_nothing()


def insert_or_replace(database: sql.Connection, table: sql.Table) -> sql.Insert:
    insert = _insert(database, table)
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_=dict(insert.excluded.items())
    )


def _insert(database: sql.Connection, table: sql.Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if database.dialect.name == "sqlite" else postgresql.insert(table)
