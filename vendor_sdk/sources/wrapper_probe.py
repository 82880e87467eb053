"""Whether a multimodal wrapper does anything to text that its language model alone does not.

The two share their layers, so they agree if they give those the same arguments and make the same
logits of what comes back. That needs no weights: the layers are passed over, and the rest are
stand-ins that take almost no memory, whatever the model's size.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.spans import as_output, intercepting
from semiopen.runtime.architecture.stack import build_config, layer_input

_LENGTH = 8
_SPANS = ("sliding_window", "attention_chunk_size")  # Made short enough to show in a mask.
_LOGIT_SCALE = 50  # At which any capping shows.


def difference_on_text(
    wrapper: Any, text_fields: dict[str, Any], paths: Mapping[str, str]
) -> str | None:
    """In words, if there is one. `paths` pairs the two models' parts. This spoils `wrapper`."""
    text = Skeleton(build_config(text_fields), torch.float32, attn_implementation="eager")
    for config in (text.model.config, wrapper.config.get_text_config(decoder=True)):
        for name in _SPANS:
            if getattr(config, name, None):
                setattr(config, name, _LENGTH // 2)
    _fill_ends(text)
    _fill_with_nan(wrapper)
    for outer, inner in paths.items():
        wrapper.set_submodule(outer, text.model.get_submodule(inner))

    # The ids that stand for an image or a sound are not text.
    special = [value for name, value in wrapper.config.to_dict().items() if "token" in name]
    plain = [n for n in range(3, 3 + _LENGTH + len(special)) if n not in special][:_LENGTH]
    ids = torch.tensor([plain, plain[::-1]])
    padded = torch.ones_like(ids)
    padded[0, :3] = 0
    positions = (padded.cumsum(-1) - 1).clamp(min=0)
    for inputs in (
        {},
        {"attention_mask": padded},
        {"attention_mask": padded, "position_ids": positions},
    ):
        (calls, logits), (own_calls, own_logits) = (
            _run(model, text, input_ids=ids, **inputs) for model in (wrapper, text.model)
        )
        if len(calls) != len(own_calls):
            return "runs other layers"
        for call, own in zip(calls, own_calls, strict=True):
            # Positions that are left out are implied, and show in the rotations or the states.
            for name in sorted((call.keys() | own.keys()) - {"position_ids"} | call.keys() & own):
                if not _same(call.get(name), own.get(name)):
                    return f"gives its layers other {name.partition('/')[0]}"
        if not _same(logits, own_logits):
            return "makes other logits of the last layer's output"
    return None


def _fill_with_nan(wrapper: nn.Module) -> None:
    """Any use of a tower then shows. A model also takes its device from its first weight."""
    for module in wrapper.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            values = torch.tensor(torch.nan).expand(weight.shape)
            setattr(module, name, nn.Parameter(values, requires_grad=False))


def _fill_ends(text: Skeleton) -> None:
    generator = torch.Generator().manual_seed(0)
    for name, slot in text.slots.items():
        if text.stack.layer_of(name) is None:
            # Rows overlap, each one step further along the same few values.
            values = torch.randn(sum(slot.shape) + 1, generator=generator).to(slot.dtype)
            text.put({name: values.as_strided(slot.shape, [1] * slot.dim())})
    for path, module in text.model.named_modules():
        if isinstance(module, nn.Linear) and text.stack.layer_of(f"{path}.") is None:
            # A product would first copy the matrix out in full.
            module.forward = functools.partial(_spread, module.out_features)  # type: ignore[method-assign]


def _spread(width: int, states: torch.Tensor) -> torch.Tensor:
    return states[..., torch.arange(width) % states.shape[-1]] * _LOGIT_SCALE


def _run(
    model: Any, text: Skeleton, **inputs: Any
) -> tuple[list[dict[str, torch.Tensor]], torch.Tensor]:
    """The tensors that each layer is given, and the logits."""
    calls = []

    def record(index: int, _: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = layer_input(args, kwargs)
        given = {**kwargs, "hidden_states": hidden, "arguments": args[1:]}
        calls.append({k: v for name, each in given.items() for k, v in _tensors(name, each)})
        return as_output(text.stack, hidden.roll(1, -1))

    with intercepting(text.stack, range(len(text.stack.layers)), record), torch.no_grad():
        return calls, model(**inputs, use_cache=False).logits


def _tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple | list | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{name}/{key}", each)


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return False
    try:
        one, other = torch.broadcast_tensors(one, other)
    except RuntimeError:
        return False
    return torch.allclose(one, other.to(one), rtol=1e-5, atol=1e-6)
