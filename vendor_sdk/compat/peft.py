"""How peft saves a LoRA adapter, which it does not specify. Reading one needs no peft."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SETTINGS_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # In order of preference.

# These bear only on training, or on what the saved tensors show anyway.
PASSIVE_SETTINGS = frozenset(
    {
        *("auto_mapping", "inference_mode", "peft_version", "runtime_config"),
        *("bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"),
        *(
            "layers_pattern",
            "lora_dropout",
            "megatron_config",
            "megatron_core",
            "qalora_group_size",
        ),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        "merge_weights",  # Only in the earliest releases.
    }
)
# The others, such as PiSSA and LoftQ, also change the base, and do not save that change.
STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")

Role = Literal["down", "up", "up_bias", "magnitude", "rows", "copy", "beneath", "plain"]

_SUFFIXES: dict[str, Role] = {
    r"lora_(?:embedding_)?A(?:\.weight)?": "down",
    r"lora_(?:embedding_)?B(?:\.weight)?": "up",
    r"lora_B\.bias": "up_bias",
    r"lora_magnitude_vector(?:\.weight)?": "magnitude",
    r"token_adapter\.trainable_tokens_delta": "rows",
}
_WRAPPED = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")
_COPIED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass(frozen=True)
class SavedName:
    """`name` is a module's if the role is LoRA's or "rows", and otherwise a tensor's.

    A "copy" replaces a tensor for its own module only. One "beneath" a wrapper replaces the base's,
    for any module tied to it too. A "plain" one is a copy if `modules_to_save` says so.
    """

    name: str
    role: Role
    nesting: int = 0  # Each adapted parameter of a module wraps the one before it.


def read_name(key: str) -> SavedName:
    key = key.removeprefix("base_model.model.")
    for suffix, role in _SUFFIXES.items():
        if found := re.fullmatch(rf"(.+?)((?:\.base_layer)*)\.{suffix}", key):
            return SavedName(found[1], role, found[2].count("."))
    if _COPIED.search(key):
        return SavedName(_COPIED.sub("", key), "copy")
    return SavedName(_WRAPPED.sub("", key), "beneath" if _WRAPPED.search(key) else "plain")


def by_pattern(patterns: Mapping[str, float], name: str, otherwise: float) -> float:
    """A module's entry in `rank_pattern` or `alpha_pattern`."""
    matches = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", name))
    return next(matches, otherwise)
