"""Making sure, before a save replaces anything, that what it wrote would load again."""

import re
import warnings
from typing import Any

from semiopen.formats.errors import SealedError, SemiOpenWarning
from semiopen.formats.package.shard import RESERVED_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.stack import find_stack

_WRAPPED = re.compile(r"\.(base_layer|original_module)\.")


def require_loadable(
    stock: Any, depth: int, saved: dict[str, TensorSpec], left_out: set[str]
) -> None:
    """`stock` is the weightless model that loading will build, and then fill from `saved`."""
    if any(map(_WRAPPED.search, saved)):
        raise SealedError(
            "The model still holds PEFT's layers, so it cannot be saved as a package.",
            "Save the PeftModel for its adapter, or call merge_and_unload first.",
        )
    stack, slots = find_stack(stock), stock.state_dict()
    tied = stock.all_tied_weights_keys
    packed = {name.partition(".quant_state.")[0] for name in saved if ".quant_state." in name}
    hint = "A fine-tune keeps the vendor's layers, names and shapes. Nothing was saved."
    for name, slot in sorted(slots.items()):
        spec = saved.get(name)
        if stack.layer_of(name) in range(depth):
            if spec is not None:
                raise SealedError(f"{name} would take the place of a sealed tensor.", hint)
        elif spec is None:
            if name not in left_out and tied.get(name) not in saved:
                raise SealedError(f"The state_dict lacks {name}.", hint)
        elif spec.shape != list(slot.shape) and name not in packed:
            raise SealedError(f"{name} has shape {spec.shape}, not {list(slot.shape)}.", hint)
    layers = len(stack.layers)
    if added := [name for name in sorted(saved) if (stack.layer_of(name) or 0) >= layers]:
        raise SealedError(f"{added[0]} is in a layer that the vendor's model lacks.", hint)
    modules = {name.rpartition(".")[0] for name in slots}
    for name in sorted(saved):
        is_part_of_a_weight = name.partition(".weight.")[0] in modules
        if not (
            name.rpartition(".")[0] in modules or is_part_of_a_weight or RESERVED_PREFIX in name
        ):
            message = (
                f"{name} is saved, but the vendor's model has no such part, so it will not load."
            )
            warnings.warn(message, SemiOpenWarning, stacklevel=4)
            break
