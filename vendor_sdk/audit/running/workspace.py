"""An audit's folder: the report, and what a killed run needs in order to go on."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from semiopen.formats.documents import Record
from semiopen.formats.errors import FormatError, RecoveryError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import sync, write_private
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.vendor_sdk.jobs.ranks import Ranks

_R = TypeVar("_R", bound=Record)
_FOLDER = "work-v1"


def key_of(*parts: object) -> str:
    """A name for a result, from all that it depends on. No result is reused for other settings."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.numpy().tobytes() if isinstance(part, torch.Tensor) else ascii(part).encode()
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:32]


class Workspace:
    """Every rank reads it, and the main one writes. Each file appears whole or not at all."""

    def __init__(self, output: Path, ranks: Ranks) -> None:
        self.output, self.folder, self._ranks = output, output / _FOLDER, ranks

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        if any((folder / MANIFEST_FILE).exists() for folder in (self.output, *self.output.parents)):
            raise SemiOpenError(
                f"{self.output} is in a package, and an audit's files hold near copies of the "
                "sealed layers.",
                "Choose another folder.",
            )
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if self._ranks.is_main:
                try:
                    stack.enter_context(FileLock(self.folder / "lock", timeout=0, mode=0o600))
                except Timeout:
                    raise SemiOpenError(
                        f"Another audit is running in {self.output}.", "Choose another folder."
                    ) from None
                # Left by a kill during a write. safetensors gives its own temporary file a dot.
                for path in (*self.folder.glob(".tmp*"), *self.folder.glob("*.partial.*")):
                    path.unlink()
            try:
                yield
            except RecoveryError:  # An answer, so there is nothing to resume.
                self.discard("*")
                raise
            self._ranks.wait()
            self.discard("*")

    def read(self, name: str, kind: type[_R]) -> _R | None:
        path, record = self.folder / f"{name}.json", None
        with self._redone_if_damaged(path):
            record = kind.parse(path.read_bytes(), path.name)
        self._ranks.wait()  # Or the main rank could write it before a slow one had looked.
        return record

    def write(self, name: str, record: Record) -> None:
        if self._ranks.is_main:
            write_private(self.folder / f"{name}.json", record.to_bytes())
        self._ranks.wait()

    def read_tensors(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, str]] | None:
        path, found = self.folder / f"{name}.safetensors", None
        with self._redone_if_damaged(path), safe_open(path, "pt") as file:
            found = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
        self._ranks.wait()
        return found

    def write_tensors(self, name: str, tensors: Mapping[str, torch.Tensor], **notes: str) -> None:
        if self._ranks.is_main:
            partial = self.folder / f"{name}.partial.safetensors"
            try:
                save_file(dict(tensors), partial, {"format": "pt", **notes})
            except SafetensorError as error:
                raise SemiOpenError(f"{partial} cannot be written: {error}.") from error
            sync(partial)
            os.replace(partial, self.folder / f"{name}.safetensors")
        self._ranks.wait()

    def discard(self, pattern: str) -> None:
        """Remove tensors, which are large and near copies of the model. Results stay."""
        if self._ranks.is_main:
            for path in self.folder.glob(f"{pattern}.safetensors"):
                path.unlink()

    @contextlib.contextmanager
    def _redone_if_damaged(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except (FormatError, SafetensorError):
            warnings.warn(f"{path} is damaged, so its work is redone.", SemiOpenWarning, 1)
