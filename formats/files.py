"""Bounded reads and durable writes."""

import hashlib
import io
import os
import stat
import tempfile
from pathlib import Path

from semiopen.formats.errors import FormatError, SemiOpenError, SourceError

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """With `~` expanded. Path.expanduser would raise for a name such as `~draft`."""
    return Path(os.path.expanduser(path))


def new_file(path: StrPath, error: type[SemiOpenError]) -> Path:
    """A name that is free, checked before work that could not be taken back."""
    chosen = user_path(path)
    if chosen.exists() or not chosen.parent.is_dir():
        raise error(f"{chosen} exists, or its folder does not.", "Choose a new file name.")
    return chosen


def open_regular(path: Path) -> io.BufferedReader:
    """Open for reading. A pipe or device in a file's place could block or never end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FormatError(f"{path} is not a regular file.")
    return os.fdopen(descriptor, "rb")


def read_capped(path: Path, max_bytes: int) -> bytes:
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes:
            raise FormatError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        return file.read(size)


def read_carried(path: StrPath, max_bytes: int, what: str) -> bytes:
    """A small text file as UTF-8, though mail or a Windows editor may have re-encoded it."""
    try:
        data = read_capped(user_path(path), max_bytes)
    except OSError as error:
        raise SourceError(f"{what} {path} cannot be read: {error.strerror}.") from None
    return as_utf8(data)


def as_utf8(data: bytes) -> bytes:
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(b"\xef\xbb\xbf")


def sha256_file(path: Path) -> str:
    with open_regular(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_at(descriptor: int, into: memoryview, offset: int, what: str) -> None:
    """Fill `into` from `offset`. Safe across threads; loops because one read stops at 2 GiB."""
    while len(into):
        count = os.preadv(descriptor, [into], offset)
        if count == 0:
            raise FormatError(f"{what} ended while it was being read.")
        into, offset = into[count:], offset + count


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rewrite(path: Path, data: bytes) -> None:
    """As `write_private`, but with the mode of the file that it replaces."""
    _write_whole(path, data, True, stat.S_IMODE(path.stat().st_mode))


def write_private(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write an owner-only file so that a crash leaves all of the old bytes or all of the new."""
    _write_whole(path, data, replace, 0o600)


def _write_whole(path: Path, data: bytes, replace: bool, mode: int) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            if mode != 0o600:
                os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if not replace:
            # Claims the name, or raises. A hard link would do, but backup media often have none.
            path.touch(0o600, exist_ok=False)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync(path.parent)
