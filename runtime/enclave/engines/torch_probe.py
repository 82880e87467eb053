"""Finding out, from a few short passes, which calls the stock code can compute together."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from semiopen.formats.wire.frames import Dtype, Tokens
from semiopen.runtime.architecture.kept_state import KeptState, tensors_in
from semiopen.runtime.enclave.engines.interface import Batching, Call, Engine, Result, State

# Of a tensor's norm. A wrong position or mask changes the keys or the output by far more.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_SHORT, _LONG = 3, 26


def probe_batching(engine: Engine, dtype: Dtype, is_croppable: bool) -> Batching | None:
    """Rounding may fail a probe, by tipping a tie between experts. That costs only speed."""
    generator = np.random.default_rng(0)

    def tokens(length: int) -> Tokens:
        return Tokens(
            generator.integers(engine.vocabulary, size=(1, length), dtype="i4"), None, None
        )

    @functools.cache
    def past(length: int) -> State | None:
        return engine.run(tokens(length), dtype, None, True)[1] if length else None

    def agree(*sizes: tuple[int, int]) -> bool:
        try:
            calls = [Call(tokens(length), dtype, past(before)) for before, length in sizes]
            apart = [engine.run(call.tokens, dtype, call.past, True) for call in calls]
            return _are_close(engine.run_together(calls), apart, dtype)
        except Exception:  # Each family fails in its own way.
            return False

    if is_croppable and agree((_SHORT, 1), (_LONG, 1)) and agree((0, 4), (_SHORT, 1), (_LONG, 2)):
        return Batching(pads_pasts=True, pads_tokens=True)
    if not agree((0, _SHORT), (0, _SHORT)):
        return None
    for other in (_LONG, _SHORT):
        if all(agree((_SHORT, length), (other, length)) for length in (1, 2)):
            return Batching(pads_pasts=other != _SHORT, pads_tokens=False)
    return None


def _are_close(together: Sequence[Result], apart: Sequence[Result], dtype: Dtype) -> bool:
    tolerance = _TOLERANCE if dtype == "float32" else _HALF_TOLERANCE
    held = getattr(torch, dtype.partition("/")[0])

    def tensors(result: Result) -> list[torch.Tensor]:
        layers: list[Any] = cast(KeptState, result[1]).layers
        kept = tensors_in([dict(sorted(vars(layer).items())) for layer in layers])
        return [each.float() for each in (torch.frombuffer(result[0], dtype=held), *kept)]

    for ours, theirs in zip(together, apart, strict=True):
        for one, other in zip(tensors(ours), tensors(theirs), strict=True):
            if one.ndim == other.ndim == 4 and one.shape[2] > other.shape[2]:
                one = one[:, :, -other.shape[2] :]  # Alone, it kept only a window.
            if one.shape != other.shape or not (one - other).norm() <= tolerance * other.norm():
                return False
    return True
