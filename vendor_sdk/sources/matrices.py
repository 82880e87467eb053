"""The matrices in files of weights, dequantised, with no regard to the model that they make up."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from semiopen.formats.errors import SemiOpenError, SourceError
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import view_as_tensor
from semiopen.vendor_sdk.sources.weight_files import read_tensor

_PLAIN = ("BF16", "F16", "F32", "F64", "F8_E4M3", "F8_E5M2", "I8")
_FOUR_BIT_STATES = tuple(f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_LARGEST = 1e9  # So that sums of products stay finite.

Rows = Callable[[int, int], torch.Tensor]
"""From a first row and a count, those rows of a tensor whose leading axes are laid end to end."""


@dataclass(frozen=True, eq=False)
class Matrix:
    name: str
    index: int  # Among its tensor's matrices, of which a stack of experts has several.
    shape: tuple[int, int]
    rows: Rows = field(repr=False)

    def read(self, count: int | None = None) -> torch.Tensor:
        """In fp32, with zero for any value that is not finite."""
        with refusing(f"Tensor {self.name[:100]!r}"):
            values = self.rows(self.index * self.shape[0], count or self.shape[0])
            return values.float().nan_to_num(0, 0, 0).clamp_(-_LARGEST, _LARGEST)


def matrices_of(tensors: Mapping[str, TensorSource], min_side: int) -> Iterator[Matrix]:
    """A scale for a whole tensor or for each row is not applied, but one for each block is."""
    for name, tensor in tensors.items():
        shape = tensor.spec.shape
        rows: Rows = functools.partial(_plain_rows, tensor)
        if states := [name + end for end in _FOUR_BIT_STATES if name + end in tensors]:
            with refusing(f"Tensor {name[:100]!r}"):
                shape, rows = _four_bit(name, tensors, tensors[states[0]])
        elif tensor.spec.dtype not in _PLAIN:
            continue
        elif scales := tensors.get(f"{name}_scale_inv") or tensors.get(f"{name}_scale"):
            rows = functools.partial(_scaled_rows, tensor, scales)
        yield from _split(name, shape, rows, min_side)


def gguf_matrices(path: Path, min_side: int) -> Iterator[Matrix]:
    try:
        from gguf import dequantize

        from semiopen.vendor_sdk.compat.gguf import TensorReader
    except ModuleNotFoundError:
        hint = "Run `pip install 'semiopen[gguf]'`."
        raise SemiOpenError("Reading a GGUF file needs the gguf library.", hint) from None

    def rows(number: int, first: int, count: int) -> torch.Tensor:
        data, kind = tensors[number].data, tensors[number].tensor_type
        stored = np.array(data.reshape(-1, data.shape[-1])[first : first + count])
        with np.errstate(all="ignore"):
            return torch.from_numpy(dequantize(stored, kind))

    with refusing(str(path)), np.errstate(over="raise"):
        tensors = TensorReader(path).tensors
    for number, tensor in enumerate(tensors):
        shape = [int(side) for side in reversed(tensor.shape)]
        yield from _split(tensor.name, shape, functools.partial(rows, number), min_side)


def _split(name: str, shape: list[int], rows: Rows, min_side: int) -> Iterator[Matrix]:
    if len(shape) in (2, 3) and min(shape[-2:]) >= min_side:
        for index in range(math.prod(shape[:-2])):
            yield Matrix(name, index, (shape[-2], shape[-1]), rows)


def _plain_rows(tensor: TensorSource, first: int, count: int) -> torch.Tensor:
    spec = tensor.spec.model_copy(update={"shape": [count, tensor.spec.shape[-1]]})
    data = np.empty(spec.nbytes, np.uint8).data
    tensor.read(data, first * (spec.nbytes // count))
    return view_as_tensor(spec, data)


def _scaled_rows(
    tensor: TensorSource, scales: TensorSource, first: int, count: int
) -> torch.Tensor:
    values, (height, width) = _plain_rows(tensor, first, count).float(), tensor.spec.shape[-2:]
    if len(scales.spec.shape) != len(tensor.spec.shape):
        return values
    down, across = scales.spec.shape[-2:]
    blocks = _plain_rows(scales, first // height * down, down).float()
    rows, columns = _block_of_each(height, down)[:count], _block_of_each(width, across)
    return values * blocks[rows][:, columns]


def _block_of_each(length: int, blocks: int) -> torch.Tensor:
    """Blocks that do not fill the length evenly are a power of two long, but for the last."""
    size = 1 << (length // blocks).bit_length() if length % blocks else length // blocks
    return torch.arange(length) // size


def _four_bit(
    name: str, tensors: Mapping[str, TensorSource], state: TensorSource
) -> tuple[list[int], Rows]:
    """As bitsandbytes saves it: two codes in a byte, and a scale for each block of them."""
    settings = json.loads(bytes(state.whole()))
    shape = [int(side) for side in settings["shape"]]
    if -(-math.prod(shape) // 2) != tensors[name].spec.nbytes:
        raise ValueError("its shape does not fit its bytes")

    def part(suffix: str) -> torch.Tensor:
        return read_tensor(tensors[f"{name}.{suffix}"]).flatten()

    def decoded(codes: torch.Tensor, prefix: str, scales: torch.Tensor, at: int) -> torch.Tensor:
        blocks = torch.arange(at, at + len(codes)) // int(settings[f"{prefix}blocksize"])
        return part(f"{prefix}quant_map")[codes.int()] * scales[blocks]

    def rows(first: int, count: int) -> torch.Tensor:
        scales, start = part("absmax"), first * shape[-1]
        if "nested_offset" in settings:
            scales = decoded(scales, "nested_", part("nested_absmax"), 0)
            scales += settings["nested_offset"]
        packed = torch.frombuffer(tensors[name].whole(), dtype=torch.uint8)
        codes = torch.stack([packed >> 4, packed & 15], 1).flatten()
        return decoded(codes[start:][: count * shape[-1]], "", scales, start).view(count, -1)

    return shape, rows


@contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (SemiOpenError, OSError, MemoryError):
        raise
    except Exception as error:  # A stranger's numbers can raise anything.
        raise SourceError(
            f"{what} is cut short, damaged, or stored in a way that semiopen cannot read.",
            "Fetch it again, or save the model unquantised.",
        ) from error
