"""Which weights carry a mark, and how far each moves for a customer.

Old marks must be traceable for ever, so a change to what is drawn here needs a new `SCHEME`.
"""

import hashlib
import hmac
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import MissingKeyError, NewerFormatError
from semiopen.formats.files import read_capped
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import INDEX_FILE, MAX_METADATA_BYTES, SignedPackage
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec
from semiopen.vendor_sdk.keys.mark_records import MarkRecord

SCHEME = 1
FLOATS = ("BF16", "F16", "F32")
MIN_SIDE = 16
STEPS_DEVIATION = math.sqrt(2)  # Of a carrier's number of steps.

_LAYER = re.compile(r"((?:[^.]+\.)*?)(\d+)\.")

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Pattern:
    """All customers have the same carriers in a matrix, and each has steps of their own."""

    carrier_key: bytes = field(repr=False)
    step_key: bytes = field(repr=False)
    spacing: int

    @classmethod
    def of(cls, record: MarkRecord, secrets: Mapping[str, bytes]) -> "Pattern":
        if record.scheme != SCHEME:
            raise NewerFormatError(
                f"{record.customer}'s mark was made by a later release.", "Upgrade semiopen."
            )
        if (secret := secrets.get(record.secret)) is None:
            raise MissingKeyError(
                f"The key store lacks the secret of {record.customer}'s mark.",
                "Run `semiopen keys restore` on a later backup.",
            )
        carrier_key, step_key = (
            hmac.digest(secret, f"semiopen mark {SCHEME}\n{use}".encode(), "sha256")
            for use in ("carriers", f"steps\n{record.customer}")
        )
        return cls(carrier_key, step_key, record.spacing)

    def carriers(self, label: bytes, size: int) -> NDArray[np.int64]:
        """One place in each run of `spacing` weights of a matrix."""
        draws = _stream(self.carrier_key, label, size // self.spacing).astype(np.int64)
        return np.arange(len(draws)) * self.spacing + draws % self.spacing

    def steps(self, label: bytes, count: int) -> NDArray[np.int8]:
        """How far each carrier moves, from -4 to 4: half the sum of eight fair signs.

        With only two values, three copies would show the original, and a vote for the minority
        would cancel all three marks. With a bell curve, no copy shows where its middle is.
        """
        return np.bitwise_count(_stream(self.step_key, label, count)).view(np.int8) - 4


def label_of(tensor: TensorSource, index: int) -> bytes:
    """What sets the draws for one of a tensor's matrices apart: its place and its first row.

    A matrix that two versions share keeps its mark, or the median of three would have none. One
    that changed gets another, so that an old version's pattern gives no later one away.
    """
    spec = tensor.spec
    row = bytearray(spec.nbytes // math.prod(spec.shape[:-1]))
    tensor.read(memoryview(row), index * spec.shape[-2] * len(row))
    return index.to_bytes(4, "big") + hashlib.sha256(row).digest() + spec.name.encode()


def _stream(key: bytes, label: bytes, length: int) -> NDArray[np.uint8]:
    own = hmac.digest(key, label, "sha256")
    cipher = Cipher(algorithms.AES(own), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(cipher.update(bytes(length)), np.uint8)


def step_sizes(values: Floats) -> Floats:
    """One step of each of a matrix's carriers: bf16's own, or more for a small weight.

    So a few weights move far. A smaller move of them all would round away, but in the small ones,
    which pruning removes. Zeros stay, so that a sparse matrix is as sparse as it was.
    """
    movable = (values != 0) & (np.abs(values) < 2**15)  # Nor can any overflow in fp16.
    mean = np.abs(values[movable]).sum(dtype=np.float64) / max(1, movable.sum())
    sizes = np.maximum(np.ldexp(np.float32(1), np.frexp(values)[1] - 8), np.float32(mean / 256))
    return np.where(movable, sizes, np.float32(0))


def moved(values: Floats, steps: NDArray[np.int8], dtype: str) -> Floats:
    """They stay on the coarsest grid that they were on, or their last bits would show the mark."""
    changes = step_sizes(values) * steps
    with np.errstate(over="ignore", invalid="ignore"):
        grids = FLOATS if dtype == "F32" else (dtype,)
        grid = next(g for g in grids if np.array_equal(_rounded(values, g), values, equal_nan=True))
        return np.where(changes != 0, _rounded(values + changes, grid), values)


def _rounded(values: Floats, dtype: str) -> Floats:
    if dtype == "BF16":  # To the nearest, and a tie to the even one.
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if dtype == "F16" else values


class OpenLayers:
    """The files of a package's open weights, and which of their tensors can carry a mark."""

    def __init__(self, package: SignedPackage) -> None:
        data = read_capped(package.folder / INDEX_FILE, MAX_METADATA_BYTES)
        places: dict[str, str] = parse_json_object(data, INDEX_FILE)["weight_map"]
        self.files = sorted(set(places.values()) - {SHARD_FILE})
        sealed = (_LAYER.match(name) for name, file in places.items() if file == SHARD_FILE)
        self._stacks = {found[1] for found in sealed if found}

    def layer_of(self, spec: TensorSpec) -> int | None:
        """None unless the tensor is a layer's matrix, or a stack of its experts' matrices."""
        found = _LAYER.match(spec.name)
        is_matrix = len(spec.shape) == 3 or (len(spec.shape) == 2 and spec.name.endswith("weight"))
        if found and found[1] in self._stacks and is_matrix and min(spec.shape[-2:]) >= MIN_SIDE:
            return None if "scale" in spec.name.rpartition(".")[2] else int(found[2])
        return None
