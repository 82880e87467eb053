"""Finding out, from a few short passes, which calls the stock code can compute together."""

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


class Probe:
    """Rounding may fail a probe, by tipping a tie between experts. That costs only speed."""

    def __init__(self, engine: Engine, dtype: Dtype) -> None:
        self._engine, self._dtype = engine, dtype
        self._generator = np.random.default_rng(0)
        self._pasts: dict[int, State | None] = {0: None}

    def batching(self, is_croppable: bool) -> Batching | None:
        pads_pasts = self.decodes_together() and self._agree((_SHORT, 2), (_LONG, 2))
        other = _LONG if pads_pasts else _SHORT
        if not pads_pasts and not all(self._agree((_SHORT, n), (_SHORT, n)) for n in (1, 2)):
            return None
        # A call that has no past joins others if tokens can be padded, and only its like if not.
        uneven = [(0, 3), (0, 1)], [(_SHORT * (not pads_pasts), 4), (_SHORT, 1), (other, 2)]
        if is_croppable and all(self._agree(*sizes) for sizes in uneven):
            return Batching(pads_pasts, pads_tokens=True)
        return Batching(pads_pasts, pads_tokens=False) if self._agree((0, 3), (0, 3)) else None

    def decodes_together(self) -> bool:
        return self._agree((_SHORT, 1), (_LONG, 1))

    def _agree(self, *sizes: tuple[int, int]) -> bool:
        """Whether calls with these pasts and lengths give together what they give apart."""
        engine, dtype = self._engine, self._dtype
        try:
            calls = [Call(self._tokens(new), dtype, self._past(past)) for past, new in sizes]
            apart = [engine.run(call.tokens, dtype, call.past, True) for call in calls]
            return _are_close(engine.run_together(calls), apart, dtype)
        except Exception:  # Each family fails in its own way.
            return False

    def _past(self, length: int) -> State | None:
        if length not in self._pasts:
            self._pasts[length] = self._engine.run(self._tokens(length), self._dtype, None, True)[1]
        return self._pasts[length]

    def _tokens(self, length: int) -> Tokens:
        ids = self._generator.integers(self._engine.vocabulary, size=(1, length), dtype=np.int32)
        return Tokens(ids, None, None)


def _are_close(together: Sequence[Result], apart: Sequence[Result], dtype: Dtype) -> bool:
    tolerance = _TOLERANCE if dtype == "float32" else _HALF_TOLERANCE
    held = getattr(torch, dtype.partition("/")[0])

    def tensors(result: Result) -> list[torch.Tensor]:
        layers: list[Any] = cast(KeptState, result[1]).layers
        kept = tensors_in([dict(sorted(vars(layer).items())) for layer in layers])
        return [each.float() for each in (torch.frombuffer(result[0], dtype=held), *kept)]

    for ours, theirs in zip(together, apart, strict=True):
        for one, other in zip(tensors(ours), tensors(theirs), strict=True):
            if one.shape != other.shape or not (one - other).norm() <= tolerance * other.norm():
                return False
    return True
