"""Checkpoints whose weights are stored in fewer bits, which are widened again as they load."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AutoHfQuantizer

# transformers can dequantise these by itself. Any other needs a library or a kernel from a hub.
READABLE_METHODS = ("fp8", "mxfp4")


def quantisation_method(config: PreTrainedConfig) -> str | None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    return str(settings.get("quant_method")) if isinstance(settings, dict) else "unknown"


def dequantiser(config: PreTrainedConfig) -> Any:
    """transformers' quantiser for the checkpoint, set as it is on a machine with no GPU."""
    if quantisation_method(config) not in READABLE_METHODS:
        return None
    settings = {**config.quantization_config, "dequantize": True}
    return AutoHfQuantizer.from_config(settings, pre_quantized=True)
