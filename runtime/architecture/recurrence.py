"""What two short passes show of the sealed layers' convolutions and recurrences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from semiopen.runtime.architecture.kept_state import tensors_in
from semiopen.runtime.compat.transformers import is_recurrent_slot


@dataclass(frozen=True)
class Recurrence:
    """Sizes are for one row."""

    state_bytes: int = 0
    chunk_bytes: int = 0  # The largest tensor of a scan, which pads any prompt to a whole chunk.
    can_be_split: bool = True


def try_recurrence(run: Callable[[], torch.Tensor], cache: Any) -> Recurrence:
    """`run` adds a few tokens to `cache`, which is empty."""
    with _Largest() as largest:
        run()
    layers = [layer for layer in cache.layers if is_recurrent_slot(type(layer))]
    convolutions = list(tensors_in([layer.conv_states for layer in layers]))
    scans = list(tensors_in([layer.recurrent_states for layer in layers]))
    # Some families' scans ignore the state when they are given several tokens, as NaN there shows.
    with torch.inference_mode():
        for state in scans:
            state.fill_(torch.nan)
    return Recurrence(
        sum(state.nbytes for state in convolutions + scans),
        largest.nbytes,
        not scans or bool(run().isnan().any()),
    )


class _Largest(TorchFunctionMode):
    nbytes = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 4:  # No weight has so many axes.
            self.nbytes = max(self.nbytes, result.nbytes)
        return result
