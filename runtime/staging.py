"""Making a package folder appear whole or not at all."""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from semiopen.formats.errors import IntegrityError, SemiOpenError
from semiopen.formats.files import open_regular, sync
from semiopen.formats.manifest import MANIFEST_FILE
from semiopen.formats.oms import SIGNATURE_FILE
from semiopen.formats.package import SignedPackage, open_package

_PIECE_BYTES = 4 << 20


def check_output(output: Path, overwrite: bool, must_survive: Sequence[Path]) -> None:
    for path in must_survive:
        if path.resolve().is_relative_to(output):
            raise SemiOpenError(f"The output {output} would hold {path}.", "Choose another folder.")
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / MANIFEST_FILE).is_file():
        raise SemiOpenError(
            f"{output} exists and is not a package, so it is never replaced.",
            "Choose another folder.",
        )
    if not overwrite:
        raise SemiOpenError(
            f"{output} holds a package already.", "Choose another folder, or pass --overwrite."
        )
    ours = {SIGNATURE_FILE, *open_package(output).digests}
    for path in output.rglob("*"):
        if not path.is_dir() and (name := path.relative_to(output).as_posix()) not in ours:
            raise SemiOpenError(
                f"{output} also holds {name!r}, which is no part of the package and would be lost.",
                "Move it away, or choose another folder.",
            )


def check_new_output(output: Path, source: Path, copied: Sequence[Path]) -> None:
    """For a copy of these files of `source`, which never replaces anything."""
    if output.is_relative_to(source):
        raise SemiOpenError(
            f"The output {output} is, or lies in, {source}.", "Choose a new folder."
        )
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise SemiOpenError(f"{output} exists, and is never replaced.", "Choose a new folder.")
    needed = sum(path.stat().st_size for path in copied if path.is_file())
    free = shutil.disk_usage(next(path for path in output.parents if path.exists())).free
    if needed > free:
        raise SemiOpenError(
            f"The disk of {output} has {free / 1e9:.2f} GB free, "
            f"and {needed / 1e9:.2f} GB are needed."
        )


def copy_signed(package: SignedPackage, name: str, folder: Path, hint: str) -> None:
    """Checks the very bytes that it copies."""
    if not (package.folder / name).is_file():
        raise IntegrityError(f"In {package.folder}: {name} is missing.", hint)
    (folder / name).parent.mkdir(exist_ok=True)
    digest = hashlib.sha256()
    with open_regular(package.folder / name) as file, (folder / name).open("xb") as copy:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
            copy.write(piece)
    if digest.hexdigest() != package.digests.get(name):
        raise IntegrityError(f"In {package.folder}: {name} was changed after it was signed.", hint)


@contextmanager
def staged(output: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `output` that takes its name if the block succeeds."""
    output.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(output)
    folder = output.with_name(f".{output.name}.partial-{secrets.token_hex(8)}")
    folder.mkdir()
    try:
        with claimed(folder):
            yield folder
            for path in (*folder.rglob("*"), folder):
                sync(path)
            _publish(folder, output, overwrite)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(folder: Path, output: Path, overwrite: bool) -> None:
    check_output(output, overwrite, [])  # Again: packing takes long enough for it to change.
    # Not named "partial", so that a kill between the two renames leaves it to be found.
    replaced = output.with_name(f"{output.name}.replaced-{secrets.token_hex(4)}")
    if overwrite and output.exists():
        output.rename(replaced)
    try:
        folder.rename(output)
    except OSError:
        if replaced.exists():
            replaced.rename(output)
        raise
    sync(output.parent)
    shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when its holder dies, which marks the folder as abandoned."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(output: Path) -> None:
    ours = re.compile(rf"\.{re.escape(output.name)}\.partial-[0-9a-f]{{16}}")
    for path in output.parent.iterdir():
        if ours.fullmatch(path.name):
            with suppress(OSError), claimed(path):
                shutil.rmtree(path)
