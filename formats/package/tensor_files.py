"""The safetensors header, read and written directly so that tensors can be streamed as bytes."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, StringConstraints

from semiopen.formats.documents import Count, Record, parse_json_object
from semiopen.formats.errors import FormatError
from semiopen.formats.files import LFS_POINTER, PULL_FROM_LFS, is_lfs_pointer, read_at

MAX_HEADER_BYTES = 64 << 20
_PIECE_BYTES = 4 << 20

DTYPE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}

_Dtype = Annotated[str, StringConstraints(pattern=f"^({'|'.join(DTYPE_BYTES)})$")]
_Shape = Annotated[list[Count], Field(max_length=8)]


class TensorSpec(Record):
    name: Annotated[str, StringConstraints(min_length=1, max_length=512)]
    dtype: _Dtype
    shape: _Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class TensorSource:
    """A tensor that is read piece by piece. `read(into, offset)` must be safe across threads."""

    spec: TensorSpec
    read: Callable[[memoryview, int], None]

    @classmethod
    def from_bytes(cls, spec: TensorSpec, data: bytes) -> "TensorSource":
        def read(into: memoryview, offset: int) -> None:
            into[:] = memoryview(data)[offset : offset + len(into)]

        return cls(spec, read)

    def renamed(self, name: str) -> "TensorSource":
        return TensorSource(self.spec.model_copy(update={"name": name}), self.read)

    def whole(self) -> memoryview:
        data = np.empty(self.spec.nbytes, np.uint8).data
        self.read(data, 0)
        return data

    def pieces(self) -> Iterator[memoryview]:
        size = self.spec.nbytes
        for offset in range(0, size, _PIECE_BYTES):
            piece = np.empty(min(_PIECE_BYTES, size - offset), np.uint8).data
            self.read(piece, offset)
            yield piece


def tensor_sha256(tensor: TensorSource) -> str:
    digest = hashlib.sha256()
    for piece in tensor.pieces():
        digest.update(piece)
    return digest.hexdigest()


class _Entry(Record):
    dtype: _Dtype
    shape: _Shape
    data_offsets: Annotated[list[Count], Field(min_length=2, max_length=2)]


@dataclass(frozen=True)
class Header:
    metadata: dict[str, str]
    tensors: list[tuple[TensorSpec, int]]  # With each one's offset in the file, in file order.


def encode_header(specs: Iterable[TensorSpec], metadata: dict[str, str]) -> bytes:
    """The bytes that precede the data of `specs`, laid end to end in the order given."""
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for spec in specs:
        if spec.name in entries:
            raise FormatError(f"Two tensors are named {spec.name!r}.")
        end = offset + spec.nbytes
        entries[spec.name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise FormatError(f"The tensors need a header of more than {MAX_HEADER_BYTES:,} bytes.")
    return len(text).to_bytes(8, "little") + text


def read_header_bytes(descriptor: int, what: str) -> bytes:
    """The whole header, its length prefix included."""
    prefix = os.pread(descriptor, 8, 0)
    length = int.from_bytes(prefix, "little")
    if len(prefix) < 8 or length > min(MAX_HEADER_BYTES, os.fstat(descriptor).st_size - 8):
        if is_lfs_pointer(descriptor):
            raise FormatError(f"{what} {LFS_POINTER}.", PULL_FROM_LFS)
        raise FormatError(f"{what} is cut short or is not a safetensors file.")
    header = bytearray(prefix) + bytearray(length)
    read_at(descriptor, memoryview(header)[8:], 8, what)
    return bytes(header)


def parse_header(raw: bytes, file_size: int, what: str) -> Header:
    """Parse a header and account for every byte of the file: no gap, overlap or tail."""
    fields = parse_json_object(raw[8:], f"The header of {what}")
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"The metadata of {what} is not a map of strings.")
    entries = [
        (name, _Entry.from_fields(entry, f"Tensor {name[:100]!r} of {what}"))
        for name, entry in fields.items()
    ]
    tensors = []
    offset = 0
    for name, entry in sorted(entries, key=lambda item: item[1].data_offsets):
        spec = TensorSpec.from_fields(
            {"name": name, "dtype": entry.dtype, "shape": entry.shape}, f"A tensor of {what}"
        )
        if entry.data_offsets != [offset, offset + spec.nbytes]:
            raise FormatError(f"Tensor {name!r} of {what} has offsets that do not fit its shape.")
        tensors.append((spec, len(raw) + offset))
        offset += spec.nbytes
    if len(raw) + offset != file_size:
        raise FormatError(
            f"{what} has {file_size:,} bytes, but its header describes {len(raw) + offset:,}."
        )
    return Header(metadata, tensors)


def tensors_in(descriptor: int, what: str) -> dict[str, TensorSource]:
    """The tensors of a safetensors file, readable for as long as it stays open."""

    def read(start: int, into: memoryview, offset: int) -> None:
        read_at(descriptor, into, start + offset, what)

    header = parse_header(read_header_bytes(descriptor, what), os.fstat(descriptor).st_size, what)
    return {
        spec.name: TensorSource(spec, functools.partial(read, start))
        for spec, start in header.tensors
    }
