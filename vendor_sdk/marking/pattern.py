"""Which weights carry a mark, and which way each moves for a customer.

Old marks must be traceable for ever, so a change to what is drawn here needs a new `SCHEME`.
"""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import MissingKeyError, NewerFormatError
from semiopen.formats.files import read_capped
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import INDEX_FILE, MAX_METADATA_BYTES, SignedPackage
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.vendor_sdk.keys.mark_records import MarkRecord

SCHEME = 1
FLOATS = ("BF16", "F16", "F32")
MIN_SIDE = 16

# A few weights move far, since a smaller step for all would round away in bf16, but for the small
# weights, which pruning removes.
_STEP = 1 / 128  # Of a matrix's mean magnitude.
_LAYER = re.compile(r"((?:[^.]+\.)*?)(\d+)\.")

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Pattern:
    """All customers of one model have the same carriers, and each has signs of their own."""

    carrier_key: bytes = field(repr=False)
    sign_key: bytes = field(repr=False)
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
        model = f"semiopen mark {SCHEME}\n{record.source_sha256}\n"
        carrier_key, sign_key = (
            hmac.digest(secret, (model + use).encode(), "sha256")
            for use in ("carriers", f"signs\n{record.customer}")
        )
        return cls(carrier_key, sign_key, record.spacing)

    def carriers(self, name: str, index: int, size: int) -> NDArray[np.int64]:
        """One place in each run of `spacing` weights, of matrix `index` of a tensor."""
        offsets = _stream(self.carrier_key, name, index, size // self.spacing) % self.spacing
        return np.arange(len(offsets), dtype=np.int64) * self.spacing + offsets

    def rises(self, name: str, index: int, count: int) -> NDArray[np.uint8]:
        """For each carrier, 1 if it moves up and 0 if it moves down."""
        return np.unpackbits(_stream(self.sign_key, name, index, -(-count // 8)), count=count)


def _stream(key: bytes, name: str, index: int, length: int) -> NDArray[np.uint8]:
    message = key + index.to_bytes(4, "big") + name.encode()
    return np.frombuffer(hashlib.shake_256(message).digest(length), np.uint8)


def moved(values: Floats, dtype: str) -> tuple[Floats, Floats]:
    """Each carrier of a matrix as it is when it moves down, and when it moves up.

    They stay on the coarsest grid that they were on, or their last bits would show the pattern.
    Zeros stay, so that a sparse matrix is as sparse as it was.
    """
    movable = np.isfinite(values) & (values != 0)
    step = np.float32(_STEP * np.abs(values[movable]).sum(dtype=np.float64) / max(1, movable.sum()))
    with np.errstate(over="ignore", invalid="ignore"):
        grids = FLOATS if dtype == "F32" else (dtype,)
        grid = next(g for g in grids if np.array_equal(_rounded(values, g), values, equal_nan=True))
        down, up = (_rounded(values + change, grid) for change in (-step, step))
    movable &= np.isfinite(down) & np.isfinite(up)
    return np.where(movable, down, values), np.where(movable, up, values)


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
