"""The arithmetic of a merge: each change that an adapter makes to one tensor, in place."""

from dataclasses import dataclass

import torch

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.vendor_sdk.sources.weight_files import read_tensor

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class LowRank:
    """For a matrix [out, in], or for a stack of experts' matrices."""

    down: TensorSource  # [experts * rank, in]
    up: TensorSource  # [out, rank * experts]
    scale: float
    is_transposed: bool  # The matrix is stored as [in, out].
    magnitude: TensorSource | None  # [out]. DoRA gives each row this length.

    def fits(self, shape: list[int], rank: int) -> bool:
        if len(shape) not in (2, 3):
            return False
        outputs, inputs = reversed(shape[-2:]) if self.is_transposed else shape[-2:]
        width = rank * (shape[0] if len(shape) == 3 else 1)
        return (
            self.down.spec.shape == [width, inputs]
            and self.up.spec.shape == [outputs, width]
            and (self.magnitude is None or self.magnitude.spec.shape == [outputs])
        )

    def apply(self, weight: torch.Tensor) -> None:
        # A tensor is merged again for each read, and must come out the same to the bit. In
        # float64, the order in which a library happens to sum is lost in the one final rounding.
        matrices = weight if weight.dim() == 3 else weight[None]
        downs = read_tensor(self.down).double().unflatten(0, (len(matrices), -1))
        ups = read_tensor(self.up).double().unflatten(1, (-1, len(matrices))).permute(2, 0, 1)
        lengths = read_tensor(self.magnitude).double()[:, None] if self.magnitude else None
        for stored, down, up in zip(matrices, downs, ups, strict=True):
            matrix = stored.T if self.is_transposed else stored
            step = max(1, _VALUES_AT_ONCE // matrix.shape[1])
            for start in range(0, len(matrix), step):
                rows = slice(start, start + step)
                merged = matrix[rows].double().addmm_(up[rows], down, alpha=self.scale)
                if lengths is not None:
                    merged *= lengths[rows] / merged.norm(dim=1, keepdim=True)
                matrix[rows] = merged


@dataclass(frozen=True)
class AddedBias:
    values: TensorSource
    scale: float

    def apply(self, bias: torch.Tensor) -> None:
        bias.copy_(bias.double() + self.scale * read_tensor(self.values).double())


@dataclass(frozen=True)
class NewRows:
    indices: list[int]
    values: TensorSource  # [tokens, width]

    def fits(self, shape: list[int]) -> bool:
        is_within = all(0 <= index < shape[0] for index in self.indices)
        return is_within and self.values.spec.shape == [len(self.indices), *shape[1:]]

    def apply(self, weight: torch.Tensor) -> None:
        weight[self.indices] = read_tensor(self.values).to(weight.dtype)


Change = LowRank | AddedBias | NewRows
