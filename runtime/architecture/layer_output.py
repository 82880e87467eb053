"""Finding out, with no weights, what a model gives each of its layers and expects back."""

from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig

from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.stack import (
    BoundaryReached,
    Stack,
    layer_input,
    stop_at_boundary,
    unsupported,
)

_PROBE_SHAPE = (1, 2)
_shapes: dict[str, tuple[int, ...]] = {}
_answers: dict[type, bool] = {}


class _Unpacked(Exception):
    pass


class _WatchedOutput(torch.Tensor):
    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, int):
            raise _Unpacked
        return super().__getitem__(index)

    def __iter__(self) -> NoReturn:
        raise _Unpacked


def expects_tuple(config: PreTrainedConfig) -> bool:
    """Older layers return their attention maps beside the states, and their model unpacks that.

    Annotations cannot be trusted to say so. A model with no weights is run as far as its second
    layer, to see what it does with the output of the first.
    """
    if type(config) not in _answers:
        _answers[type(config)] = _unpacks_first_output(_weightless(config))
    return _answers[type(config)]


def token_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    """That of one token's states between layers: (width,), or (streams, width) in a few families.

    Some lay their streams end to end, so even a width need not be the config's hidden size.
    """
    if (key := config.to_json_string(use_diff=False)) not in _shapes:
        _shapes[key] = _first_input_shape(config)
    return _shapes[key]


def _first_input_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    stack = _weightless(config)
    stack.layers[0].register_forward_pre_hook(stop_at_boundary, with_kwargs=True)
    try:
        _run_probe(stack)
    except BoundaryReached as reached:
        if reached.hidden.shape[:2] != _PROBE_SHAPE:
            reason = "its layers pass on several residual streams, each as a batch of its own"
            raise unsupported(config.model_type, reason) from None
        return tuple(reached.hidden.shape[2:])
    raise RuntimeError("its layers are not run in turn")


def _unpacks_first_output(stack: Stack) -> bool:
    first, second = stack.layers[:2]
    first.forward = lambda *args, **kwargs: layer_input(args, kwargs).as_subclass(_WatchedOutput)
    second.register_forward_pre_hook(stop_at_boundary, with_kwargs=True)
    try:
        _run_probe(stack)
    except _Unpacked:
        return True
    except BoundaryReached:
        return False
    raise RuntimeError("its layers are not run in turn")


def _weightless(config: PreTrainedConfig) -> Stack:
    # Any other attention might fetch a kernel, or compile its mask.
    skeleton = Skeleton(config, torch.float32, attn_implementation="eager")
    skeleton.put(
        {
            name: torch.zeros((), dtype=slot.dtype, device="cpu").expand(slot.shape)  # No memory.
            for name, slot in skeleton.slots.items()
            if skeleton.stack.layer_of(name) is None
        }
    )
    return skeleton.stack


@torch.no_grad()
def _run_probe(stack: Stack) -> None:
    stack.owner(input_ids=torch.ones(_PROBE_SHAPE, dtype=torch.long, device="cpu"), use_cache=False)
