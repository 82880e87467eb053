"""Where the sealed layers' output enters vLLM's model: as the input of the first open layer.

It goes through one buffer, filled before each pass, so a compiled or captured graph reads it too.
"""

from typing import Any

import torch
from torch import nn
from vllm.forward_context import set_forward_context

from semiopen.formats.errors import UnsupportedModelError

_FEW_TOKENS = 3


def cannot_serve(model: nn.Module, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"vLLM's {type(model).__name__} cannot serve this package: {reason}.",
        "Try both --model-impl transformers and --model-impl vllm, or use "
        "`python -m semiopen.serve`.",
    )


class Inlet:
    def __init__(self, model: nn.Module, layer: nn.Module, vllm_config: Any) -> None:
        rows = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        for count in (_FEW_TOKENS, rows):  # Some models share out only a long step among workers.
            entering = _probe(model, layer, vllm_config, count).squeeze(0)  # [tokens, ...]
            if len(entering) != count:
                raise UnsupportedModelError(
                    f"vLLM's {type(model).__name__} cannot serve this package as it is set up: "
                    "its first open layer does not get all of a step's tokens.",
                    "Turn sequence parallelism off, as with VLLM_RESIDUAL_SP_MIN_TOKENS=0, or "
                    "serve it without tensor parallelism.",
                )
        dtype = vllm_config.model_config.dtype
        # [tokens of a step, width]
        self.buffer = torch.zeros(rows, entering[0].numel(), dtype=dtype, device=entering.device)
        layer.register_buffer("sealed_output", self.buffer, persistent=False)
        layer.register_forward_pre_hook(_take_sealed_output, with_kwargs=True)


def is_state(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _take_sealed_output(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Families put the hidden states in different places, but before any other such tensor."""

    def in_place_of(old: torch.Tensor) -> Any:
        rows = layer.sealed_output[: old.numel() // layer.sealed_output.shape[1]]
        return rows.to(old.dtype, copy=True).view(old.shape)  # A fused norm writes in place.

    for index, value in enumerate(args):
        if is_state(value):
            return (*args[:index], in_place_of(value), *args[index + 1 :]), kwargs
    name = next(name for name, value in kwargs.items() if is_state(value))
    return args, {**kwargs, name: in_place_of(kwargs[name])}


class _Reached(Exception):
    pass


@torch.no_grad()
def _probe(model: nn.Module, layer: nn.Module, vllm_config: Any, count: int) -> torch.Tensor:
    """What reaches the layer. Any second state, such as a residual, would go around the seal."""
    states: list[torch.Tensor] = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states.extend(filter(is_state, (*args, *kwargs.values())))
        raise _Reached

    ids = torch.zeros(count, dtype=torch.long, device=vllm_config.device_config.device)
    positions = ids.expand(3, -1) if vllm_config.model_config.uses_mrope else ids
    with (
        layer.register_forward_pre_hook(stop, with_kwargs=True),
        set_forward_context(None, vllm_config, skip_compiled=True),
    ):
        try:
            model(input_ids=ids, positions=positions, intermediate_tensors=None, inputs_embeds=None)
        except _Reached:
            if states and not any(each.shape == states[0].shape for each in states[1:]):
                return states[0]
    raise cannot_serve(model, "its first open layer does not take one tensor from the layer below")
