"""Copying a ledger for a backup, and merging such a copy back in.

A snapshot is a SQLite file, whatever database it was taken from. It has no answers,
which serve only an enclave that is waiting for one now.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql

from semiopen.vendor_sdk.ledger import schema
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.copying import CONTENTS, copy_identity, copy_missing_rows
from semiopen.vendor_sdk.ledger.databases.sqlite import SqliteFile, ledger_path
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.states import FindRoot
from semiopen.vendor_sdk.ledger.usage_records import EnclaveUsage

_MERGED_BY_UNION = (
    schema.grants,
    schema.retirements,
    schema.pushes,
    schema.audits,
    schema.attack_results,
)
_Logged = Counter[tuple[str, str]]  # Tokens in the log of grants, by licence and enclave.


def take_snapshot(ledger: Ledger, folder: Path) -> Path:
    """Copy it into an empty folder, and return the file. A damaged ledger raises."""
    with ledger.reading() as books:
        books.check_whole()
    if isinstance(ledger.database, SqliteFile):
        ledger.database.copy_to(ledger_path(folder))
    else:
        with Ledger(folder).transaction() as copy, ledger.reading() as live:
            tables = (table for table in CONTENTS if table is not schema.answers)
            copy_missing_rows(live.database, copy.database, tables)
            copy_identity(live.database, copy.database)
    return ledger_path(folder)


def open_snapshot(folder: Path, unpack: Callable[[Path], None], find_root: FindRoot) -> Ledger:
    """It is migrated and checked in an empty folder. `find_root` knows the backup's own roots."""
    unpack(ledger_path(folder))
    snapshot = Ledger(folder, None, find_root)
    with snapshot.reading() as books:
        books.check_whole()
    return snapshot


@contextmanager
def restoring(ledger: Ledger, snapshot: Ledger) -> Iterator[int]:
    """Merge a snapshot in, unless the block raises. Gives the number of licences that are new."""
    with snapshot.reading() as theirs, ledger.transaction() as ours:
        yield _merge(ours, theirs)


def _merge(ours: Books, theirs: Books) -> int:
    """Either side may be the older, so each fact comes from the side that knows more."""
    known = {state.terms.license_id: state for state in ours.licenses()}
    if not known:
        copy_identity(theirs.database, ours.database)
    states = theirs.licenses()
    for state in states:
        if state.terms.license_id not in known:
            ours.account(state.terms.license_id).open(state.terms.package_id)
    own_log, their_log = _logged_tokens(ours), _logged_tokens(theirs)
    copy_missing_rows(theirs.database, ours.database, _MERGED_BY_UNION)
    whole_log = _logged_tokens(ours)
    for state in states:
        license_id = state.terms.license_id
        account, copy = ours.account(license_id), theirs.account(license_id)
        for envelope, terms in copy.revisions():
            account.add_revision(terms, envelope)
        for is_used in (False, True):
            account.add_nonces(copy.nonces(is_used), is_used)
        if state.revoked_at is not None:
            account.revoke(state.revoked_at)
        if state.moved_at is not None:
            own = known.get(license_id)
            account.move(state.moved_at, own.moved_to if own and own.moved_to else state.moved_to)
        usage, enclaves = copy.usage_since(0), []
        for enclave in usage.enclaves:
            if own_enclave := own_log and account.enclave(enclave.enclave):
                owner = license_id, enclave.enclave
                unlogged = min(
                    own_enclave.granted - own_log[owner], enclave.granted - their_log[owner]
                )
                enclave = _with_at_least(enclave, unlogged + whole_log[owner])
            enclaves.append(enclave)
        account.merge_usage(usage.model_copy(update={"enclaves": enclaves}))
    return len({state.terms.license_id for state in states} - known.keys())


def _with_at_least(enclave: EnclaveUsage, granted: int) -> EnclaveUsage:
    """An enclave that ran on after a restore has leases on both sides, which the log adds up."""
    return enclave.merged(enclave.model_copy(update={"granted": granted, "returned": None}))


def _logged_tokens(books: Books) -> _Logged:
    grants = schema.grants.c
    owner = (grants.license_id, grants.enclave)
    sums = books.database.execute(sql.select(*owner, sql.func.sum(grants.tokens)).group_by(*owner))
    return Counter({(license_id, enclave): int(tokens) for license_id, enclave, tokens in sums})
