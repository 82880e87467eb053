"""The tensors of one safetensors or torch file, read in place."""

import functools
import os
import pickle  # noqa: TID251  For its exception alone.
import struct
import threading
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch

from semiopen.formats.errors import SourceError
from semiopen.formats.files import open_regular, read_at
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec, tensors_in
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES, view_as_tensor
from semiopen.runtime.compat.torch import offset_in_checkpoint

_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def read_tensor(tensor: TensorSource) -> torch.Tensor:
    """A private copy. Mapping the file would leave every page that was read resident."""
    data = torch.empty(tensor.spec.nbytes, dtype=torch.uint8).numpy().data
    tensor.read(data, 0)
    return view_as_tensor(tensor.spec, data)


def same_bytes(one: TensorSource, other: TensorSource) -> bool:
    return (one.spec.dtype, one.spec.shape) == (other.spec.dtype, other.spec.shape) and all(
        bytes(ours) == bytes(theirs)
        for ours, theirs in zip(one.pieces(), other.pieces(), strict=True)
    )


class Computed:
    """Serves the bytes of tensors that must be put together first, a few of them at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Two, as the sealing threads overlap where one tensor ends and the next begins.
        self._bytes_of = functools.lru_cache(maxsize=2)(_bytes_of)

    def source(self, spec: TensorSpec, compute: Callable[[], torch.Tensor]) -> TensorSource:
        def read(into: memoryview, offset: int) -> None:
            if len(into) == spec.nbytes:
                into[:] = _bytes_of(compute)
                return
            with self._lock:
                data = self._bytes_of(compute)
            into[:] = data[offset : offset + len(into)]

        return TensorSource(spec, read)


def _bytes_of(compute: Callable[[], torch.Tensor]) -> memoryview:
    tensor = compute().contiguous()
    return tensor.flatten().view(torch.uint8).numpy().data


def open_weights(path: Path, files: ExitStack, computed: Computed) -> list[TensorSource]:
    file = files.enter_context(open_regular(path))
    if path.suffix == ".safetensors":
        return list(tensors_in(file.fileno(), str(path)).values())

    def read(start: int, into: memoryview, offset: int) -> None:
        read_at(file.fileno(), into, start + offset, str(path))

    records = _plain_records(file)
    tensors = _unpickle(path, file, "meta") if records else {}
    if not (records and all(_start_of(t) in records for t in tensors.values() if t.numel())):
        # From before torch 1.6, or zipped again since: such a file can only be read whole.
        tensors, records = _unpickle(path, file, "cpu"), set()
    sources = []
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
            raise SourceError(f"Tensor {name} of {path} is quantised, sparse or complex.")
        fields = {"name": name, "dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
        spec = TensorSpec.from_fields(fields, f"A tensor of {path}")
        if not tensor.numel():
            sources.append(TensorSource.from_bytes(spec, b""))
        elif not records:
            sources.append(computed.source(spec, tensor.detach))
        else:
            start = _start_of(tensor)[0] + int(tensor.storage_offset()) * tensor.element_size()
            reader = functools.partial(read, start)
            if tensor.is_contiguous():
                sources.append(TensorSource(spec, reader))
            else:
                sources.append(computed.source(spec, functools.partial(_gather, tensor, reader)))
    return sources


def _start_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where torch expects a meta tensor's storage in the file, and its size."""
    return offset_in_checkpoint(tensor) or -1, tensor.untyped_storage().nbytes()


def _gather(like: torch.Tensor, read: Callable[[memoryview, int], None]) -> torch.Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    flat = torch.empty(span, dtype=like.dtype)
    read(flat.view(torch.uint8).numpy().data, 0)
    return flat.as_strided(like.shape, like.stride())


def _plain_records(file: BinaryIO) -> set[tuple[int, int]]:
    """The offset and size of each uncompressed member of a little-endian torch archive."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(
                m.filename.endswith("/byteorder") and archive.read(m) != b"little" for m in members
            ):
                return set()
        records = set()
        for member in members:
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = struct.unpack(
                    "<HH", os.pread(file.fileno(), 4, member.header_offset + 26)
                )
                records.add((member.header_offset + 30 + sum(lengths), member.file_size))
    except Exception:  # Damage can raise anything, and torch will report it.
        return set()
    return records


def _unpickle(path: Path, file: BinaryIO, device: str) -> dict[str, torch.Tensor]:
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded: Any = torch.load(file, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise SourceError(
            f"{path} is damaged, or holds more than tensors, so loading it could run its code.",
            "If you trust it, load it yourself and save it as safetensors.",
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise SourceError(f"{path} is cut short or damaged.", "Fetch it again.") from error
    # A module's get_extra_state may have left other values, which no stock layer reads.
    entries = loaded.items() if isinstance(loaded, dict) else ()
    tensors = {name: value for name, value in entries if isinstance(value, torch.Tensor)}
    if not tensors or not all(isinstance(name, str) for name in tensors):
        raise SourceError(
            f"{path} is not a plain map of names to tensors.",
            "If it is a trainer's checkpoint, save the state dict within it on its own.",
        )
    return tensors
