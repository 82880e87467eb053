"""Making an export and its move of licences one step, though one is a file and one is not.

The export is written under a hidden name, the licences move, and only then does the file get its
name. So while the hidden file exists, no other ledger can have them, and the move can be undone.
"""

import contextlib
import os
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from semiopen.formats.documents import Count, Document, RandomId
from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.files import new_file, read_capped, sync, write_private
from semiopen.vendor_sdk.home.home import Home

_MAX_BYTES = 64 << 20
_ENTRY_NAME = "unfinished-export-{}.json"
_QUIET_SECONDS = 1.0


class _Unfinished(Document):
    FORMAT = "semiopen.unfinished-export"

    draft: str  # The hex of its path, which need not be UTF-8.
    ledger: RandomId
    where: str | None = None  # That ledger's database, since a restored copy has the same id.
    license_ids: list[RandomId]
    moved_at: Count


class Journal:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._draft: Path | None = None

    def write_draft(self, path: Path, data: bytes, license_ids: list[str], moved_at: int) -> None:
        """Call this in the transaction that moves these licences."""
        name = secrets.token_hex(8)
        self._draft = draft = path.absolute().with_name(f".export-{name}")
        entry = _Unfinished(
            draft=bytes(draft).hex(),
            ledger=self._home.ledger.id,
            where=self._where(),
            license_ids=license_ids,
            moved_at=moved_at,
        )
        write_private(self._home.folder / _ENTRY_NAME.format(name), entry.to_bytes(indent=1))
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(data)
        sync(draft)
        sync(draft.parent)

    def publish(self, path: Path) -> None:
        if self._draft is None:
            raise RuntimeError("there is no draft")
        self._draft.rename(new_file(path, KeyStoreError))
        sync(path.parent)

    def close(self) -> list[Path]:
        """Undo each export whose file never got its name. Safe to repeat after any crash.

        Returns the entries of those that only another ledger can undo.
        """
        kept = []
        for path in sorted(self._home.folder.glob(_ENTRY_NAME.format("*"))):
            entry = _Unfinished.parse(read_capped(path, _MAX_BYTES), str(path))
            if os.path.lexists(draft := Path(os.fsdecode(bytes.fromhex(entry.draft)))):
                if entry.license_ids and not self._undo(entry):
                    kept.append(path)
                    continue
                draft.unlink()
            path.unlink()
            sync(path.parent)
        return kept

    def _undo(self, entry: _Unfinished) -> bool:
        if entry.ledger != self._home.ledger.id:
            return False
        is_its_ledger = entry.where == self._where()
        with self._home.ledger.transaction() as books:
            for account in map(books.account, entry.license_ids):
                state = account.find_state()
                if state and (state.moved_at, state.moved_to) == (entry.moved_at, None):
                    account.take_back()
                    is_its_ledger = True  # Wherever it has been moved since.
        return is_its_ledger

    def _where(self) -> str | None:
        """None for the home's own file, which stays so if the home is moved."""
        return self._home.ledger.where if self._home.ledger_url else None


@contextlib.contextmanager
def moving_licenses(home: Home) -> Iterator[Journal]:
    """Only one export or sync runs in a home at a time, and none finds another half done."""
    journal, lock = Journal(home), FileLock(home.folder / "moving.lock", mode=0o600)
    try:
        held = lock.acquire(timeout=_QUIET_SECONDS)
    except Timeout:
        _warn(f"Waiting for another sync or export in {home.folder} to end.")
        held = lock.acquire()
    with held:
        for path in journal.close():
            _warn(
                "An export from another ledger was cut short, and its licences may be closed "
                "there. A sync or an export with that ledger undoes it. If that ledger is lost, "
                f"delete {path}, and the hidden .export-* file beside the export's place."
            )
        try:
            yield journal
        finally:
            journal.close()


def _warn(message: str) -> None:
    warnings.warn(message, SemiOpenWarning, stacklevel=5)
