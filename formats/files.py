"""Bounded reads and durable writes."""

import errno
import hashlib
import io
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

from semiopen.formats.errors import FormatError, SemiOpenError, SourceError

StrPath = str | os.PathLike[str]

LFS_POINTER = "is a Git LFS pointer, not the file"
PULL_FROM_LFS = "Install Git LFS, and run `git lfs pull` in the clone."


def user_path(path: StrPath) -> Path:
    """With `~` expanded. Path.expanduser would raise for a name such as `~draft`."""
    return Path(os.path.expanduser(path))


def new_file(path: StrPath, error: type[SemiOpenError]) -> Path:
    """A name that is free, checked before work that could not be taken back."""
    chosen = user_path(path)
    if chosen.exists() or not chosen.parent.is_dir():
        raise error(f"{chosen} exists, or its folder does not.", "Choose a new file name.")
    return chosen


def open_regular(path: Path, *, follow_links: bool = True) -> io.BufferedReader:
    """Open for reading. A pipe or device in a file's place could block or never end."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW * (not follow_links))
    except OSError as error:
        if follow_links or error.errno != errno.ELOOP:
            raise
        raise FormatError(f"{path} is a link.", "Replace it with a file, or remove it.") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FormatError(f"{path} is not a regular file.")
    return os.fdopen(descriptor, "rb")


def is_lfs_pointer(descriptor: int) -> bool:
    opening = b"version https://git-lfs"
    return os.pread(descriptor, len(opening), 0) == opening


def stays_inside(folder: Path, name: str) -> bool:
    """False for a link that leads out of `folder`, and so perhaps to any file of this user's."""
    real = folder.resolve()
    places = [real]
    for parent in real.parents:
        if parent.name == "snapshots":  # The hub's cache has blobs for each repo, and shared ones.
            places += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return any(map(Path(os.path.realpath(real / name)).is_relative_to, places))


def size_in_words(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"


def require_room(folder: Path, needed: int, hint: str) -> int:
    """Raise unless the disk on which `folder` is, or would be, has room. Returns what is free."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    if needed > free:
        raise SemiOpenError(
            f"The disk of {folder} has {size_in_words(free)} free, "
            f"which is {size_in_words(needed - free)} less than is needed.",
            hint,
        )
    return free


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def read_capped(path: Path, max_bytes: int, *, follow_links: bool = True) -> bytes:
    with open_regular(path, follow_links=follow_links) as file:
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes:
            raise FormatError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        return file.read(size)


def read_given(path: StrPath, max_bytes: int, what: str) -> bytes:
    """Read a small file that the user has named."""
    try:
        return read_capped(user_path(path), max_bytes)
    except OSError as error:
        raise SourceError(f"{what} {path} cannot be read: {error.strerror}.") from None


def sha256_file(path: Path) -> str:
    with open_regular(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_hashing(descriptor: int, copy: Path) -> str:
    """Copy an open file to a new one, and return the SHA-256 of the very bytes that were copied."""
    digest, offset = hashlib.sha256(), 0
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("xb") as file:
        while piece := os.pread(descriptor, 4 << 20, offset):
            digest.update(piece)
            offset += file.write(piece)
    return digest.hexdigest()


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


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def write_json(path: Path, fields: object, *, sort_keys: bool = False) -> None:
    """In the form in which transformers writes a model's JSON files."""
    path.write_text(json.dumps(fields, indent=2, sort_keys=sort_keys) + "\n", "utf-8")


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
