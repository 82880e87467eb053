"""Making an export and its move of licences one step, though one is a file and one is not.

The export is written under a hidden name, the licences move, and only then does the file get its
name. So while the hidden file exists, no other ledger can have them, and the move can be undone.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from semiopen.formats.documents import Count, Document, RandomId
from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import new_file, read_capped, sync, write_private
from semiopen.vendor_sdk.home.home import Home

_MAX_BYTES = 64 << 20


class _Unfinished(Document):
    FORMAT = "semiopen.unfinished-export"

    draft: str  # The hex of its path, which need not be UTF-8.
    ledger: RandomId
    license_ids: list[RandomId]
    moved_at: Count


class Journal:
    def __init__(self, home: Home) -> None:
        self._home, self._path = home, home.folder / "unfinished-export.json"
        self._draft: Path | None = None

    def write_draft(self, path: Path, data: bytes, license_ids: list[str], moved_at: int) -> None:
        """Call this in the transaction that moves these licences."""
        self._draft = draft = path.absolute().with_name(f".export-{secrets.token_hex(8)}")
        entry = _Unfinished(
            draft=bytes(draft).hex(),
            ledger=self._home.ledger.id,
            license_ids=license_ids,
            moved_at=moved_at,
        )
        write_private(self._path, entry.to_bytes(indent=1))
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(data)
        sync(draft)
        sync(draft.parent)

    def publish(self, path: Path) -> None:
        if self._draft is None:
            raise RuntimeError("there is no draft")
        self._draft.rename(new_file(path, KeyStoreError))
        sync(path.parent)

    def close(self) -> None:
        """Undo an export whose file never got its name. Safe to repeat after any crash."""
        if not self._path.exists():
            return
        entry = _Unfinished.parse(read_capped(self._path, _MAX_BYTES), str(self._path))
        draft = Path(os.fsdecode(bytes.fromhex(entry.draft)))
        if os.path.lexists(draft) and entry.ledger == self._home.ledger.id:
            with self._home.ledger.transaction() as books:
                for account in map(books.account, entry.license_ids):
                    state = account.find_state()
                    if state and (state.moved_at, state.moved_to) == (entry.moved_at, None):
                        account.take_back()
        if os.path.lexists(draft):
            draft.unlink()
        self._path.unlink()
        sync(self._path.parent)


@contextlib.contextmanager
def moving_licenses(home: Home) -> Iterator[Journal]:
    """Only one export or sync runs in a home at a time, and none finds another half done."""
    journal = Journal(home)
    with FileLock(home.folder / "moving.lock", mode=0o600):
        journal.close()
        try:
            yield journal
        finally:
            journal.close()
