"""The depths at which a model can be split, as far as its config alone shows."""

from transformers import PreTrainedConfig

from semiopen.runtime.architecture.layer_output import layer_input_shape
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.architecture.stack import unsupported
from semiopen.vendor_sdk.sources.failures import refusing_failures


def require_sealable(config: PreTrainedConfig, depth: int) -> None:
    bottom_slots(config, config.num_hidden_layers)
    with refusing_failures(config, "it does not run a layer at a time"):
        shape = layer_input_shape(config)
    if len(shape) != 3:
        raise unsupported(
            config.model_type,
            "its layers pass on several residual streams, and only one may leave the enclave",
        )
    if shape[-1] != config.hidden_size:
        raise unsupported(
            config.model_type,
            f"its layers pass on {shape[-1]} values for each token, and not its hidden size",
        )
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
