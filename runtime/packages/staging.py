"""Making a package folder appear whole or not at all."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import copy_hashing, open_regular, require_room, sync, sync_tree
from semiopen.formats.package.file_faults import Fault, changed_files, refuse_faults
from semiopen.formats.package.file_kinds import is_disposable
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import SignedPackage, open_package


def check_output(output: Path, overwrite: bool, must_survive: Sequence[Path]) -> None:
    for path in must_survive:
        if path.resolve().is_relative_to(output):
            raise SemiOpenError(f"The output {output} would hold {path}.", "Choose another folder.")
    if is_vacant(output):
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
    refuse_strays(output, {SIGNATURE_FILE, *open_package(output).digests}, "package")


def refuse_strays(output: Path, ours: Collection[str], kind: str) -> None:
    """Raise if replacing `output`, which holds a `kind`, would lose a file that is not `ours`."""
    for path in output.rglob("*"):
        name = path.relative_to(output).as_posix()
        if not (path.is_dir() or name in ours or is_disposable(name)):
            raise SemiOpenError(
                f"{output} also holds {name!r}, which is no part of the {kind} and would be lost.",
                "Move it away, or choose another folder.",
            )


def check_new_output(output: Path, source: Path, copied: Sequence[Path]) -> None:
    """For a copy of these files of `source`, which never replaces anything."""
    if output.is_relative_to(source):
        raise SemiOpenError(
            f"The output {output} is, or lies in, {source}.", "Choose a new folder."
        )
    if not is_vacant(output):
        raise SemiOpenError(f"{output} exists, and is never replaced.", "Choose a new folder.")
    needed = sum(path.stat().st_size for path in copied if path.is_file())
    require_room(output, needed, "Free some, or move the output (-o) to another disk.")


def is_vacant(output: Path) -> bool:
    return not output.exists() or (
        output.is_dir() and all(is_disposable(path.name) for path in output.iterdir())
    )


def copy_signed(package: SignedPackage, name: str, folder: Path, hint: str) -> None:
    """Checks the very bytes that it copies."""
    if (package.folder / name).is_file():
        with open_regular(package.folder / name) as file:
            if copy_hashing(file.fileno(), folder / name) == package.digests.get(name):
                return
    faults = changed_files(package.folder, {name: package.digests.get(name, "")}, "signed", hint)
    refuse_faults(package.folder, faults or [Fault(f"{name} changed as it was read.", hint)])


def staged(output: Path, overwrite: bool) -> AbstractContextManager[Path]:
    return staged_while(output, lambda: check_output(output, overwrite, []))


@contextmanager
def staged_while(output: Path, check: Callable[[], None]) -> Iterator[Path]:
    """A hidden folder beside `output` that takes its name if the block and `check` succeed."""
    with scratch_folder(output.parent, f".{output.name}.partial-") as folder:
        yield folder
        sync_tree(folder)
        _publish(folder, output, check)


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that is gone after the block. Any that a killed process left goes first."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in parent.iterdir():
        if re.fullmatch(rf"{re.escape(prefix)}\w{{8,16}}", path.name):
            with suppress(OSError), claimed(path):
                shutil.rmtree(path)
    folder = parent / f"{prefix}{secrets.token_hex(8)}"
    folder.mkdir()
    try:
        with claimed(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(folder: Path, output: Path, check: Callable[[], None]) -> None:
    check()  # Again: the work takes long enough for `output` to change.
    # Not named "partial", so that a kill between the two renames leaves it to be found.
    replaced = output.with_name(f"{output.name}.replaced-{secrets.token_hex(4)}")
    try:
        if output.exists() and any(output.iterdir()):
            output.rename(replaced)
        folder.rename(output)
    except BaseException:
        if replaced.exists() and not output.exists():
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
