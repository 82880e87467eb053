"""What a config alone shows of the depths at which a model splits, and of what that needs."""

import torch
from transformers import PreTrainedConfig

from semiopen.formats.package.manifest import Need
from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.runtime.architecture.quantisation import quantisation_method
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.architecture.stack import unsupported
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.streaming.streamed_model import build_skeleton

_LOOKS_AHEAD = "use_bidirectional_attention"


def require_sealable(config: PreTrainedConfig) -> Skeleton:
    """Refuse a model that splits at no depth. Returns the weightless one that showed it."""
    skeleton = build_skeleton(config, torch.float32, "cpu")
    if hasattr(type(config), _LOOKS_AHEAD) and getattr(config, _LOOKS_AHEAD) in (True, "all"):
        raise unsupported(config.model_type, "its attention is not causal")
    bottom_slots(config, config.num_hidden_layers)
    with refusing_failures(config, "it does not run a layer at a time"):
        token_shape(config)
    require_depth(config, 1)
    return skeleton


def require_depth(config: PreTrainedConfig, depth: int) -> None:
    if depth > (deepest := deepest_seal(config)):
        raise unsupported(
            config.model_type,
            f"higher layers reuse the keys and values of layer {deepest}, "
            "which may not leave the enclave",
            f"Seal at most {deepest} layers." if deepest else "No depth avoids that.",
        )


def deepest_seal(config: PreTrainedConfig) -> int:
    """The number of layers below the first whose keys and values another layer reuses."""
    modes = list(getattr(config, "kv_sharing_modes", None) or ())
    return modes.index("store") if {"store", "reuse"} <= set(modes) else config.num_hidden_layers


def needs_of(config: PreTrainedConfig, depth: int) -> list[Need]:
    """What this seal asks of a client and an enclave that the first release could not do."""
    kinds = {slot.kind for slot in bottom_slots(config, depth)}
    found: dict[Need, object] = {
        "other-state": kinds - {"full_attention", "sliding_attention"},
        "per-layer-settings": config.is_heterogeneous,
        "streams": token_shape(config) != (config.hidden_size,),
        "dequantising": quantisation_method(config),
    }
    return [need for need, is_found in found.items() if is_found]
