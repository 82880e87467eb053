"""Bounded reads and durable writes."""

import errno
import fcntl
import hashlib
import io
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from semiopen.formats.errors import FormatError, SemiOpenError, SourceError

StrPath = str | os.PathLike[str]
Content = bytes | Callable[[IO[bytes]], None]  # One that writes it may be called twice.

LFS_POINTER = "is a Git LFS pointer, not the file"
PULL_FROM_LFS = "Install Git LFS, and run `git lfs pull` in the clone."
_PARTIAL = ".semiopen-partial"
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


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


def write_private(path: Path, data: Content, *, replace: bool = True) -> None:
    """Write an owner-only file so that a crash leaves all of the old bytes or all of the new."""
    _write_whole(path, data, replace, 0o600)


def write_public(path: Path, data: bytes) -> None:
    """As `write_private`, but a new file that anyone may read."""
    _write_whole(path, data, False, 0o644)


def _write_whole(path: Path, data: Content, replace: bool, mode: int) -> None:
    """A kill leaves no part of a file under its name, and seldom a hidden copy.

    Such a copy goes with the next write to its folder.
    """
    _remove_abandoned(path.parent)
    hidden = path.parent / f".{path.name[:50]}.{secrets.token_hex(8)}{_PARTIAL}"
    try:
        with ExitStack() as stack:  # Holds the hidden file's lock until that has its name.
            if not _link_nameless(stack, hidden if replace else path, data, mode):
                _fill(stack, os.open(hidden, _CREATE, 0o600), data, mode)
                if not replace:
                    _rename_unless_taken(hidden, path)
            if replace:
                os.replace(hidden, path)
    finally:
        hidden.unlink(missing_ok=True)
    sync(path.parent)


def _link_nameless(stack: ExitStack, path: Path, data: Content, mode: int) -> bool:
    """Write a file that has no name until it is whole. False if the system cannot."""
    try:
        descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        stack.callback(os.close, descriptors)
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except (AttributeError, OSError):
        return False
    _fill(stack, descriptor, data, mode)
    return _link(str(descriptor), path, descriptors)


def _fill(stack: ExitStack, descriptor: int, data: Content, mode: int) -> None:
    stack.callback(os.close, descriptor)
    with suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    if mode != 0o600:
        with suppress(PermissionError):  # FAT has no modes.
            os.fchmod(descriptor, mode)
    if callable(data):
        with open(descriptor, "wb", closefd=False) as file:
            data(file)
    else:
        write_at(descriptor, memoryview(data), 0)
    os.fsync(descriptor)


def _link(source: StrPath, path: Path, source_folder: int | None = None) -> bool:
    """Raises if the name is taken. False if there are no hard links, as on much backup media."""
    try:
        os.link(source, path, src_dir_fd=source_folder)
    except FileExistsError:
        raise _taken(path) from None
    except OSError:
        return False
    return True


def _rename_unless_taken(hidden: Path, path: Path) -> None:
    if not _link(hidden, path):
        if os.path.lexists(path):  # Claiming the name first would let a kill leave it empty.
            raise _taken(path)
        os.rename(hidden, path)


def _taken(path: Path) -> OSError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


def _remove_abandoned(folder: Path) -> None:
    """The kernel drops a writer's lock when it dies. An empty file may be about to be locked."""
    for path in folder.glob(f".*{_PARTIAL}"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                facts = os.fstat(descriptor)
                if facts.st_size or time.time() - facts.st_mtime > 60:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            finally:
                os.close(descriptor)
