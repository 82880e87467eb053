"""Finding out, with no weights, what a model gives each of its layers and expects back."""

from dataclasses import dataclass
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


class _Unpacked(Exception):
    pass


class _WatchedOutput(torch.Tensor):
    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, int):
            raise _Unpacked
        return super().__getitem__(index)

    def __iter__(self) -> NoReturn:
        raise _Unpacked


@dataclass(frozen=True)
class _Handover:
    token_shape: tuple[int, ...]
    is_tuple: bool


_by_config: dict[str, _Handover] = {}
_tuples_by_family: dict[type, bool] = {}  # Asked of each layer, so spared a config's JSON.


def expects_tuple(config: PreTrainedConfig) -> bool:
    """Older layers return their attention maps beside the states, and their model unpacks that.

    Annotations cannot be trusted to say so.
    """
    if type(config) not in _tuples_by_family:
        _tuples_by_family[type(config)] = _handover(config).is_tuple
    return _tuples_by_family[type(config)]


def token_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    """That of one token's states between layers: (width,), or (streams, width) in a few families.

    Some lay their streams end to end, so even a width need not be the config's hidden size.
    """
    return _handover(config).token_shape


def _handover(config: PreTrainedConfig) -> _Handover:
    if (key := config.to_json_string(use_diff=False)) not in _by_config:
        _by_config[key] = _probe(config)
    return _by_config[key]


@torch.no_grad()
def _probe(config: PreTrainedConfig) -> _Handover:
    """See what the first layer is given, and what becomes of its output before the second."""
    stack, shapes, is_tuple = _weightless(config), [], False

    def first_layer(*args: Any, **kwargs: Any) -> torch.Tensor:
        hidden = layer_input(args, kwargs)
        if hidden.shape[:2] != _PROBE_SHAPE:
            reason = "its layers pass on several residual streams, each as a batch of its own"
            raise unsupported(config.model_type, reason)
        shapes.append(tuple(hidden.shape[2:]))
        return hidden.as_subclass(_WatchedOutput)

    stack.layers[0].forward = first_layer
    for second in stack.layers[1:2]:
        second.register_forward_pre_hook(stop_at_boundary, with_kwargs=True)
    ids = torch.ones(_PROBE_SHAPE, dtype=torch.long, device="cpu")
    try:
        stack.owner(input_ids=ids, use_cache=False)
    except _Unpacked:
        is_tuple = True
    except BoundaryReached:
        pass
    if not shapes:
        raise RuntimeError("its layers are not run in turn")
    return _Handover(shapes[0], is_tuple)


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
