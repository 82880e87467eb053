"""Tensors by number, on disk."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from semiopen.formats.files import read_at, write_at


class Stored:
    """Tensors of one shape, in a file that has no name and so outlives no kill."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._shape = torch.Size()
        self.slots: dict[int, int] = {}

    def write(self, keys: Iterable[int], tensors: torch.Tensor) -> torch.Tensor:
        for key, values in zip(keys, tensors.float().cpu().contiguous(), strict=True):
            self._shape = values.shape
            slot = self.slots.setdefault(key, len(self.slots))
            write_at(self._file.fileno(), _bytes_of(values), slot * values.nbytes)
        return tensors

    def read(self, keys: list[int]) -> torch.Tensor:
        tensors = torch.empty(len(keys), *self._shape)
        for key, values in zip(keys, tensors, strict=True):
            offset = self.slots[key] * values.nbytes
            read_at(self._file.fileno(), _bytes_of(values), offset, "A cache")
        return tensors

    def close(self) -> None:
        self._file.close()


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.view(torch.uint8).flatten().numpy().data
