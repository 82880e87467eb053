"""The lock: the hash of every package in an image, and what else decided the image's bytes."""

from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from semiopen.formats.documents import Document, Label, Sha256
from semiopen.formats.files import read_given
from semiopen.vendor_sdk.image.recipe import Engine

INPUTS_FOLDER = "inputs"
LOCK_FILE = "lock.json"
ROOT_KEY_FILE = "root.pem"

_MAX_LOCK_BYTES = 1 << 20

_FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.+~!-]*\.(deb|whl)$", max_length=255)]


class Lock(Document):
    FORMAT = "semiopen.image-lock"

    semiopen_version: Label
    engine: Engine
    signer: Label
    code_sha256: Sha256  # Of semiopen's own files in the image.
    packages: dict[_FileName, Sha256]


def read_lock(folder: Path) -> Lock | None:
    path = folder / LOCK_FILE
    if not path.exists():
        return None
    return Lock.parse(read_given(path, _MAX_LOCK_BYTES, "The lock"), str(path), is_carried=True)
