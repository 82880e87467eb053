"""The rules by which transformers reads a checkpoint's names, which are not public."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.quantizers.quantizers_utils import should_convert_module


def renaming_of(model: Any) -> Callable[[str], str]:
    """The first step of loading, which changes a name but leaves split or fused tensors be."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    return lambda name: str(apply_renamings(name, rules))


def steps_of(converter: Any) -> list[tuple[type, dict[str, Any]]]:
    """Equal for two converters that do the same to their tensors."""
    return [(type(step), vars(step)) for step in converter.operations]


def names_module(pattern: str, module: str) -> bool:
    """As a quantiser reads an entry of `modules_to_not_convert`."""
    return not should_convert_module(module, [pattern])
