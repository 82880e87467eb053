"""Choosing the database that a URL names."""

import re
from pathlib import Path

from semiopen.formats.errors import LicenseError
from semiopen.vendor_sdk.ledger.databases.interface import Database
from semiopen.vendor_sdk.ledger.databases.sqlite import SqliteFile, ledger_path

IN_THE_HOME = "home"  # In place of a URL.


def is_absent(home: Path, url: str | None) -> bool:
    """Whether opening this ledger would create a file."""
    return url in (None, IN_THE_HOME) and not ledger_path(home).exists()


def database_at(home: Path, url: str | None) -> Database:
    if url in (None, IN_THE_HOME):
        return SqliteFile(ledger_path(home))
    if not (found := re.fullmatch(r"postgres(?:ql)?(?:\+psycopg)?(://.*)", str(url).strip())):
        raise LicenseError(
            "The ledger's URL does not start with postgresql://.",
            f"Write it as postgresql://USER@HOST/DATABASE, or `{IN_THE_HOME}` for the home's own.",
        )
    try:
        from semiopen.vendor_sdk.ledger.databases.postgresql import Postgresql
    except ImportError:
        raise LicenseError(
            "A ledger in PostgreSQL needs psycopg.", "Install semiopen with its `postgres` extra."
        ) from None
    return Postgresql(f"postgresql{found[1]}")
