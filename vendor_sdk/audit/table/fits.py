"""Two fits that have a closed form. Each reads its examples a batch at a time."""

from collections.abc import Iterable

import torch
from torch.nn import functional

Examples = Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
"""Batches of inputs [count, ...], targets [count, width] and weights [count, 1]."""

_CONSTANT = 10.0  # The input that gives the bias. It is large, so that the penalty spares it.
_MEANS_BYTES = 256 << 20


class Linear:
    """Ridge regression, for inputs of about unit size. There must be an example."""

    def __init__(self, examples: Examples, penalty: float) -> None:
        """`penalty` is worth that many examples for each input."""
        gram = products = torch.empty(0)
        count, total = 0, 0.0
        for inputs, targets, weights in examples:
            inputs = functional.pad(inputs, (0, 1), value=_CONSTANT)
            if not count:
                gram = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
                products = inputs.new_zeros(inputs.shape[1], targets.shape[1])
            weighted = (inputs * weights).T
            gram.addmm_(weighted, inputs)
            products.addmm_(weighted, targets)
            count, total = count + len(inputs), total + float(weights.sum())
        gram.diagonal().add_(penalty * len(gram) * total / count)
        # The transpose is the same matrix in LAPACK's order, so it is factored where it lies.
        lower = torch.linalg.cholesky(gram.T, out=gram.T)
        halfway = torch.linalg.solve_triangular(lower, products, upper=False)
        self._matrix = torch.linalg.solve_triangular(lower.T, halfway, upper=True)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = inputs @ self._matrix[:-1] + _CONSTANT * self._matrix[-1]
        return output


class Means:
    """The mean target of each key, and zero for a key that was not seen."""

    def __init__(self, keys: torch.Tensor, examples: Examples, width: int, doubt: float) -> None:
        """`keys` has every example's. A mean is shrunk as if by `doubt` more examples of zero."""
        distinct, counts = keys.unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[: _MEANS_BYTES // (4 * width)]
        kept = commonest.sort().values
        self._keys = distinct[kept]
        self._means = torch.zeros(len(kept), width, device=keys.device)
        totals = torch.zeros(len(kept), 1, device=keys.device)
        for batch, targets, weights in examples:
            places, is_known = self._find(batch)
            self._means.index_add_(0, places, targets * weights * is_known)
            totals.index_add_(0, places, weights * is_known)
        self._means.div_(totals * (1 + doubt / counts[kept, None]))

    def __call__(self, keys: torch.Tensor) -> torch.Tensor:
        places, is_known = self._find(keys)
        return self._means[places] * is_known

    def _find(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.searchsorted(self._keys, keys.contiguous()).clamp_max(len(self._keys) - 1)
        return places, (self._keys[places] == keys)[..., None]
