"""The ledger's notes of pushes and audits. Losing one weakens only a listing or a hint."""

import time
import warnings
from pathlib import Path

import sqlalchemy as sql

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.vendor_sdk.release.ledger import Ledger, audits, pushes

_MAX_LABEL = 200


def note_push(home: Path, seal_id: str, url: str, commit: str, tag: str | None) -> None:
    _note(
        home,
        pushes,
        "The push",
        seal_id=seal_id,
        url=url,
        revision=tag or commit,
        is_tag=tag is not None,
        pushed_at=int(time.time()),
    )


def note_audit(home: Path, **row: object) -> None:
    _note(home, audits, "The audit", audited_at=int(time.time()), **row)


def _note(home: Path, table: sql.Table, what: str, **row: object) -> None:
    try:
        with Ledger(home).transaction() as database:
            database.execute(table.insert().prefix_with("OR REPLACE").values(row))
    except (SemiOpenError, OSError, UnicodeError) as error:
        message = f"{what} is done, but `semiopen list` will not show it. {error}"
        warnings.warn(message, SemiOpenWarning, stacklevel=4)


def revision_to_pin(database: sql.Connection, seal_id: str) -> str | None:
    """The newest tag, or else commit, that holds this seal in every repo it was pushed to."""
    query = sql.select(pushes).where(pushes.c.seal_id == seal_id)
    rows = database.execute(query.order_by(pushes.c.is_tag.desc(), sql.text("rowid DESC"))).all()
    urls = {row.url for row in rows}
    for revision in (str(row.revision) for row in rows if len(row.revision) <= _MAX_LABEL):
        if urls == {row.url for row in rows if row.revision == revision}:
            return revision
    return None
