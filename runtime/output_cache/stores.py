"""Where cached outputs are kept.

A full store keeps what this run has used and turns new entries away. Epochs go round all the data,
so evicting the least recently used would drop each entry just before its turn.
"""

import contextlib
import os
import sqlite3
import stat
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from semiopen.formats.errors import FormatError, NewerFormatError, SemiOpenError, SemiOpenWarning

_FILE = "outputs.sqlite3"
_FORMAT_VERSION = 1
_PAGE_BYTES = 4096
_MIN_PAGES = 16
_EVICTED_AT_ONCE = 32


def _warn_that_full(max_bytes: int) -> None:
    warnings.warn(
        f"The output cache is full at {max_bytes:,} bytes, so other sequences will reach the "
        "enclave in every epoch.",
        SemiOpenWarning,
        stacklevel=1,
    )


class MemoryStore:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._room = max_bytes
        self._entries: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return {key: self._entries[key] for key in keys if key in self._entries}

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        with self._lock:
            for key in entries.keys() - self._entries.keys():
                size = len(key) + len(entries[key])
                if size > self._room:
                    _warn_that_full(self._max_bytes)
                else:
                    self._entries[key] = entries[key]
                    self._room -= size


class FolderStore:
    """One SQLite file, which several processes may share. It outlives the run."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._path, self._max_bytes, self._opened = folder / _FILE, max_bytes, time.time()
        self._max_pages = max_bytes // _PAGE_BYTES
        if self._max_pages < _MIN_PAGES:
            raise SemiOpenError(f"A cache in a folder needs {_MIN_PAGES * _PAGE_BYTES:,} bytes.")
        _prepare_private(self._path)
        try:
            self._create()
        except sqlite3.Error as error:
            raise FormatError(
                f"{self._path} cannot be used as an output cache: {error}.", "Delete it."
            ) from error

    def _create(self) -> None:
        with self._connection() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
                raise NewerFormatError(f"{self._path} is from a later semiopen.", "Delete it.")
            database.executescript(
                f"""PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE;
                CREATE TABLE IF NOT EXISTS outputs (key BLOB PRIMARY KEY, states BLOB NOT NULL);
                CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL NOT NULL);
                PRAGMA user_version = {_FORMAT_VERSION}; COMMIT;"""
            )
            while database.execute("PRAGMA page_count").fetchone()[0] > self._max_pages:
                if not self._evict(database):
                    break

    def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        with self._tolerating_failure(), self._connection() as database, database:
            for key in keys:
                found.update(database.execute("SELECT * FROM outputs WHERE key = ?", (key,)))
            # In a table of their own, since changing a row would rewrite its states too.
            database.executemany(
                "UPDATE uses SET time = ? WHERE key = ? AND time < ?",
                [(time.time(), key, self._opened) for key in found],
            )
        return found

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        with self._tolerating_failure(), self._connection() as database:
            database.execute(f"PRAGMA max_page_count = {self._max_pages}")
            while not self._insert(database, entries):
                if not self._evict(database):
                    _warn_that_full(self._max_bytes)
                    return

    def _insert(self, database: sqlite3.Connection, entries: Mapping[bytes, bytes]) -> bool:
        try:
            with database:
                database.executemany("REPLACE INTO outputs VALUES (?, ?)", entries.items())
                uses = [(key, time.time()) for key in entries]
                database.executemany("REPLACE INTO uses VALUES (?, ?)", uses)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            return False
        return True

    def _evict(self, database: sqlite3.Connection) -> bool:
        """Drop a few entries that only earlier runs have used. False if there are none."""
        with database:
            keys = database.execute(
                "SELECT key FROM uses WHERE time < ? ORDER BY time LIMIT ?",
                (self._opened, _EVICTED_AT_ONCE),
            ).fetchall()
            database.executemany("DELETE FROM outputs WHERE key = ?", keys)
            database.executemany("DELETE FROM uses WHERE key = ?", keys)
        return bool(keys)

    def _connection(self) -> contextlib.closing[sqlite3.Connection]:
        """One for each use, so that threads and forks share none. It never creates the file."""
        return contextlib.closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", 60, uri=True))

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """The enclave can always answer instead, so a broken cache must not end a long run."""
        try:
            yield
        except sqlite3.Error as error:
            message = f"The output cache {self._path} is being passed over: {error}."
            warnings.warn(message, SemiOpenWarning, stacklevel=1)


def _prepare_private(path: Path) -> None:
    folder = path.parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise SemiOpenError(
                f"Others can open {folder}, and cached outputs are as sensitive as the text.",
                "Run chmod 700 on it, or give a new folder.",
            )
        os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
    except OSError as error:
        raise SemiOpenError(f"{folder} cannot hold an output cache: {error.strerror}.") from error
