"""What the ONNX export needs of transformers beyond its documented API."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from transformers import cache_utils
from transformers.core_model_loading import Concatenate, MergeModulelist

StateKey = tuple[str, int]
"""Whether a state is "conv" or "recurrent", and which of its layer's it is."""

_FORCE_GQA = "TRANSFORMERS_SDPA_FORCE_GQA"


@contextmanager
def unrepeated_heads() -> Iterator[None]:
    """Within this, even masked attention is given each head of keys once, and not for each query's.

    Another thread that sees the switch meanwhile still computes the same.
    """
    before = os.environ.get(_FORCE_GQA)
    os.environ[_FORCE_GQA] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_FORCE_GQA, None)
        else:
            os.environ[_FORCE_GQA] = before


def run_experts_by(model: Any, method: Literal["eager", "grouped_mm"]) -> None:
    """Have any experts that can do so run in turn, or as one grouped product with their stack."""
    if model._can_set_experts_implementation():
        model.set_experts_implementation(method)


def is_grouped_product(function: Any) -> bool:
    """These take rows that are sorted by expert, a stack, and `offs`, where each one's rows end."""
    name = getattr(function, "__name__", "")
    return name in ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def stacked_patterns(converter: Any) -> list[str]:
    """The patterns of an expert's parts, in order, if a converter only stacks and joins them."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stacks = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
    return list(converter.source_patterns) if stacks else []


def unwindowed_cache_layer(attends: bool, states: int) -> Any:
    if not states:
        return cache_utils.DynamicLayer() if attends else cache_utils.DummyLayer()
    if attends:
        return cache_utils.LinearAttentionAndFullAttentionLayer(number_of_states=states)
    return cache_utils.LinearAttentionLayer(number_of_states=states)


def recurrent_states(layer: Any) -> dict[StateKey, torch.Tensor]:
    """What a cache's layer holds besides keys and values. Each has a row for each sequence."""
    return {
        (part, index): state
        for part in ("conv", "recurrent")
        for index, state in getattr(layer, f"{part}_states").items()
        if state is not None
    }


def set_recurrent_states(layer: Any, states: Mapping[StateKey, torch.Tensor]) -> None:
    """The layer gets copies, since the stock code changes its states in place."""
    for (part, index), state in states.items():
        getattr(layer, f"{part}_states")[index] = state.clone()
        getattr(layer, f"is_{part}_states_initialized")[index] = True
        layer.has_previous_state[index] = True
        if part == "conv":
            layer.conv_kernel_size[index] = state.shape[-1]
