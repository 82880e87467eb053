"""The ledger's notes of pushes and audits. Losing one weakens only a listing or a hint."""

import dataclasses
import time
import warnings
from pathlib import Path

import sqlalchemy as sql

from semiopen.formats.environment import setting
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.vendor_sdk.ledger.databases.inserts import insert_or_replace
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.records import AttackResult
from semiopen.vendor_sdk.ledger.schema import attack_results, audits, pushes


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


def note_attack(home: Path, result: AttackResult) -> None:
    _note(home, attack_results, "The attack", **dataclasses.asdict(result))


def _note(home: Path, table: sql.Table, what: str, **row: object) -> None:
    try:
        with Ledger(home, setting("SEMIOPEN_LEDGER")).transaction() as books:
            books.database.execute(insert_or_replace(books.database, table).values(row))
    except (SemiOpenError, OSError, UnicodeError) as error:
        message = f"{what} is done, but `semiopen list` will not show it. {error}"
        warnings.warn(message, SemiOpenWarning, stacklevel=4)
