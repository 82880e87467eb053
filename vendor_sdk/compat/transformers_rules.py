"""The rules by which transformers reads a checkpoint's names, which are not public."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings, dot_natural_key
from transformers.quantizers.quantizers_utils import should_convert_module


def renaming_of(model: Any) -> Callable[[str], str]:
    """The first step of loading, which changes a name but leaves split or fused tensors be."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    return lambda name: str(apply_renamings(name, rules))


def steps_of(converter: Any) -> list[tuple[type, dict[str, Any]]]:
    """Equal for two converters that do the same to their tensors."""
    return [(type(step), vars(step)) for step in converter.operations]


def converted(
    model: Any,
    converter: Any,
    target: str,
    parts: Mapping[str, tuple[str, Callable[[], torch.Tensor]]],
) -> dict[str, torch.Tensor]:
    """The model's tensors, from a checkpoint's, each with the pattern that matched its name."""
    for name in sorted(parts, key=dot_natural_key):
        converter.add_tensor(target, name, *parts[name])
    results = converter.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def names_module(pattern: str, module: str) -> bool:
    """As a quantiser reads an entry of `modules_to_not_convert`."""
    return not should_convert_module(module, [pattern])
