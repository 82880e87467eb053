"""Moving a whole ledger to another database, so that at no moment are both open.

The copy arrives closed, then the source is closed, and only then is the copy opened. A move that
is cut short at any point is finished by running it again.
"""

from typing import Any

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.copying import CONTENTS, copy_identity, copy_missing_rows
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.schema import about, licenses


def move(source: Ledger, target: Ledger) -> int:
    """Returns the number of licences. Both ledgers must have been opened as `may_be_closed`."""
    with target.reading() as books:
        arrival = _about(books)
    with source.reading() as books:
        departure = _about(books)
    is_same_ledger = source.id == target.id
    if departure.moving_from is not None:
        raise LicenseError(
            f"The ledger is still moving from {departure.moving_from} to {source.where}.",
            "Run that move again first.",
        )
    if departure.moved_to is None:
        # Checked before any lock, since two URLs of one database would wait for each other.
        if is_same_ledger and not _is_closed(arrival):
            raise LicenseError(f"{target.where} already holds this ledger, or a restored copy.")
        _copy_and_close(source, target)
    elif departure.moved_to != target.where or not is_same_ledger or arrival.moved_to:
        raise LicenseError(
            f"The ledger {source.where} has already moved to {departure.moved_to}.",
            "To move it on, name its present place in SEMIOPEN_LEDGER, or with --ledger.",
        )
    with target.transaction() as books:
        if _about(books).moving_from == source.where:
            books.database.execute(about.update().values(moving_from=None))
        elif _is_closed(_about(books)):
            raise LicenseError(f"Another move of {target.where} is under way.")
        return _count(books)


def _copy_and_close(source: Ledger, target: Ledger) -> None:
    with source.transaction() as theirs:
        if _is_closed(_about(theirs)):
            raise LicenseError(f"Another move of {source.where} is under way.")
        theirs.check_whole()
        with target.transaction() as ours:
            if source.id == target.id and _is_closed(_about(ours)):
                for table in reversed(CONTENTS):  # What an earlier move left behind.
                    ours.database.execute(table.delete())
            elif _count(ours) or _is_closed(_about(ours)):
                raise LicenseError(
                    f"{target.where} holds another ledger.", "Move this one to a new database."
                )
            copy_missing_rows(theirs.database, ours.database, CONTENTS)
            copy_identity(theirs.database, ours.database)
            ours.database.execute(about.update().values(moved_to=None, moving_from=source.where))
            ours.check_whole()
        theirs.database.execute(about.update().values(moved_to=target.where))


def _about(books: Books) -> sql.Row[Any]:
    return books.database.execute(sql.select(about)).one()


def _is_closed(row: sql.Row[Any]) -> bool:
    return row.moved_to is not None or row.moving_from is not None


def _count(books: Books) -> int:
    return books.database.execute(sql.select(sql.func.count()).select_from(licenses)).scalar_one()
