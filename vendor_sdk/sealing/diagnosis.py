"""Finding the true reason for which a model does not split, once the proof has failed."""

from collections.abc import Callable
from typing import Any

import torch

from semiopen.runtime.architecture.kept_state import tensors_in
from semiopen.runtime.architecture.spans import intercepting
from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.compat.transformers import is_stock_cache
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel


def refuse_if_more_crosses(model: StreamedModel, depth: int) -> None:
    """Watch a pass of the whole model for state that no proxy can stand in for."""
    model_type = model.checkpoint.config.model_type
    made_below: list[torch.Tensor] = []

    def watch(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = list(tensors_in((args, kwargs)))
        if index >= depth and any(one is other for one in given for other in made_below):
            reason = f"layer {index} takes more than the hidden states from the layers below it"
            raise unsupported(model_type, f"{reason}, and only those may leave the enclave")
        output = forward(*args, **kwargs)
        if index < depth and isinstance(output, tuple | list):
            made_below.extend(t for t in tensors_in(output[1:]) if all(t is not g for g in given))
        return output

    ids = torch.ones(1, 4, dtype=torch.long)
    layers = range(min(depth + 1, len(model.layers)))
    with (
        model.loaded(None),
        model.layers_on_demand(),
        intercepting(model.skeleton.stack, layers, watch),
    ):
        output = model.skeleton.model(input_ids=ids, use_cache=True)
    if not is_stock_cache(output.get("cache")):
        raise unsupported(model_type, "it keeps its state in a way of its own, in no stock cache")
