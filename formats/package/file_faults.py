"""Why a file is not as it was hashed, and what would mend that."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import IntegrityError
from semiopen.formats.files import (
    LFS_POINTER,
    PULL_FROM_LFS,
    is_lfs_pointer,
    open_regular,
    sha256_file,
)

FETCH_AGAIN = "Fetch the package again from the vendor."
SIGN_AGAIN = "After an edit, run `semiopen sign`. Otherwise restore the file."

_MOVE_AWAY = "Move that file out of the folder."
_KEEP_LINE_ENDS = (
    "Git does this on checkout. Clone again with `git -c core.autocrlf=false clone`, "
    "or fetch the package with `hf download`."
)
_COPY_THROUGH_LINKS = (
    "The hub's cache is made of links. Copy from it with `cp -rL`, "
    "or fetch the package with `hf download --local-dir`."
)
_MAX_TEXT_BYTES = 64 << 20


@dataclass(frozen=True)
class Fault:
    sentence: str
    remedy: str


def unlisted_file(name: str, state: str) -> Fault:
    return Fault(f"{name!r} {state}, and a loader would read it.", _MOVE_AWAY)


def changed_files(folder: Path, digests: Mapping[str, str], after: str, remedy: str) -> list[Fault]:
    """`remedy` is for a change whose cause cannot be told."""

    def fault(name: str) -> Fault | None:
        path = folder / name
        if path.is_file() and sha256_file(path) == digests[name]:
            return None
        changed = f"was changed after it was {after}" if path.is_file() else "is missing"
        return known_cause(folder, name, digests[name]) or Fault(f"{name} {changed}.", remedy)

    with ThreadPoolExecutor(4) as pool:
        return list(filter(None, pool.map(fault, digests)))


def known_cause(folder: Path, name: str, sha256: str | None = None) -> Fault | None:
    """A fault of the way the file was fetched, which fetching it that way again would repeat."""
    path = folder / name
    if path.is_symlink() and not path.exists():
        return Fault(f"{name} is a link to a file that is missing.", _COPY_THROUGH_LINKS)
    if not path.is_file():
        return None
    with open_regular(path) as file:
        if is_lfs_pointer(file.fileno()):
            return Fault(f"{name} {LFS_POINTER}.", PULL_FROM_LFS)
        data = file.read(_MAX_TEXT_BYTES) if sha256 and path.suffix != ".safetensors" else b""
    unix = data.replace(b"\r\n", b"\n")
    for original, ends in ((unix, "CRLF"), (unix.replace(b"\n", b"\r\n"), "LF")):
        if original != data and hashlib.sha256(original).hexdigest() == sha256:
            return Fault(f"{name} has had its line endings changed to {ends}.", _KEEP_LINE_ENDS)
    return None


def remedies(faults: Iterable[Fault]) -> str:
    return " ".join(dict.fromkeys(fault.remedy for fault in faults))


def refuse_faults(folder: Path, faults: Sequence[Fault]) -> None:
    if faults:
        sentences = " ".join(fault.sentence for fault in faults)
        raise IntegrityError(f"In {folder}: {sentences}", remedies(faults))
