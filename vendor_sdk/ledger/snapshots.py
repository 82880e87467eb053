"""Copying a ledger for a backup, and merging such a copy back in."""

import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import write_private
from semiopen.formats.licensing.license import Terms
from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.schema import (
    about,
    attack_results,
    audits,
    enclaves,
    grants,
    licenses,
    offline_nonces,
    pushes,
    revisions,
)
from semiopen.vendor_sdk.ledger.sqlite import (
    WRITING_ORDER,
    image_without_answers,
    insert_missing,
    ledger_path,
)

_ROWS_AT_ONCE = 10_000


def take_snapshot(home: Path) -> bytes | None:
    """The ledger's database, compressed. None if the home has none."""
    ledger = Ledger.find(home)
    return zlib.compress(image_without_answers(ledger.path)) if ledger else None


@contextmanager
def restoring(home: Path, snapshot: bytes | None) -> Iterator[int]:
    """Merge a snapshot in, unless the block raises. Gives the number of licences that are new."""
    if snapshot is None:
        yield 0
        return
    try:
        data = zlib.decompress(snapshot)
    except zlib.error:
        raise KeyStoreError("The backup's ledger is damaged.") from None
    ledger = Ledger(home)
    with tempfile.TemporaryDirectory(prefix=".restore-", dir=home) as folder:
        write_private(ledger_path(Path(folder)), data)
        # Opened as any ledger is, so that its version is checked.
        with Ledger(Path(folder)).transaction() as theirs, ledger.transaction() as ours:
            yield _merge(ours.database, theirs.database)


def _merge(ours: sql.Connection, theirs: sql.Connection) -> int:
    """Either side may be the older, so each fact comes from the side that knows more."""
    known = {row.license_id: row for row in ours.execute(sql.select(licenses))}
    if not known:
        their_key = theirs.execute(sql.select(about.c.nonce_key)).scalar_one()
        ours.execute(about.update().values(nonce_key=their_key))
    opened = 0
    for row in theirs.execute(sql.select(licenses).order_by(WRITING_ORDER)):
        if (own := known.get(row.license_id)) is None:
            ours.execute(licenses.insert().values(row._asdict() | {"spent": 0}))
            opened += 1
            continue
        ours.execute(
            licenses.update()
            .filter_by(license_id=row.license_id)
            .values(
                revoked_at=own.revoked_at or row.revoked_at, moved_at=own.moved_at or row.moved_at
            )
        )
    for data in theirs.execute(sql.select(revisions.c.envelope)).scalars():
        envelope = Envelope.parse(data, "The backup's licence")
        terms = Terms.parse(envelope.unverified_payload, "The backup's licence")
        Account(ours, terms.license_id).add_revision(terms, envelope)
    _merge_leases(ours, theirs)
    for table in (offline_nonces, pushes, audits, attack_results):
        _copy_missing_rows(ours, theirs, table)
    for row in theirs.execute(sql.select(offline_nonces).where(offline_nonces.c.is_used)):
        Account(ours, row.license_id).use_nonce(row.nonce)
    _count_usage(ours)
    return opened


def _merge_leases(ours: sql.Connection, theirs: sql.Connection) -> None:
    """An enclave that ran on after a restore has leases on both sides, which the log adds up."""
    own_log, their_log = _logged_tokens(ours), _logged_tokens(theirs)
    _copy_missing_rows(ours, theirs, grants)
    whole_log = _logged_tokens(ours)
    for row in theirs.execute(sql.select(enclaves)):
        same = (enclaves.c.license_id == row.license_id, enclaves.c.enclave == row.enclave)
        if (own := ours.execute(sql.select(enclaves).where(*same)).first()) is None:
            ours.execute(enclaves.insert().values(row._asdict()))
            continue
        key = (row.license_id, row.enclave)
        # What was granted before an export comes with no log.
        unlogged = max(own.granted - own_log[key], row.granted - their_log[key])
        merged = {
            "leases": max(own.leases, row.leases),
            "granted": max(unlogged + whole_log[key], row.granted),
            "returned": row.returned if own.returned is None else own.returned,
        }
        ours.execute(enclaves.update().where(*same).values(merged))


def _logged_tokens(database: sql.Connection) -> Counter[tuple[str, str]]:
    owner = (grants.c.license_id, grants.c.enclave)
    sums = database.execute(sql.select(*owner, sql.func.sum(grants.c.tokens)).group_by(*owner))
    return Counter({(license_id, enclave): tokens for license_id, enclave, tokens in sums})


def _count_usage(database: sql.Connection) -> None:
    """A licence has spent what its enclaves were granted, less what they returned."""
    used = sql.func.sum(enclaves.c.granted - sql.func.coalesce(enclaves.c.returned, 0))
    total = sql.select(used).where(enclaves.c.license_id == licenses.c.license_id)
    database.execute(licenses.update().values(spent=sql.func.coalesce(total.scalar_subquery(), 0)))


def _copy_missing_rows(ours: sql.Connection, theirs: sql.Connection, table: sql.Table) -> None:
    columns = [column for column in table.columns if column.name != "id"]
    found = theirs.execute(sql.select(*columns).order_by(WRITING_ORDER))
    for rows in found.partitions(_ROWS_AT_ONCE):
        ours.execute(insert_missing(table), [row._asdict() for row in rows])
