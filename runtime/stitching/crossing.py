"""Which of a forward pass's inputs can cross into the seal, and in what form."""

from typing import Any

import numpy as np
import torch

from semiopen.formats.errors import SealedError
from semiopen.formats.wire.frames import DTYPE_BYTES, Dtype, Ints
from semiopen.runtime.compat.torch import is_being_traced
from semiopen.runtime.guards.media import refuse_media

_CROSSING = ("input_ids", "attention_mask", "position_ids")


def refuse_what_cannot_cross(config: Any, parameters: list[str], inputs: dict[str, Any]) -> None:
    refuse_media(inputs)
    if is_being_traced():
        raise SealedError(
            "This model cannot be traced or exported: the graph would lack its sealed layers.",
            "Use torch.compile, which leaves the call to the enclave outside the graph.",
        )
    for name in parameters:
        if name not in _CROSSING and isinstance(inputs.get(name), torch.Tensor):
            raise SealedError(
                f"{name} cannot be used: the sealed layers take only token ids.",
                "Pass input_ids, with attention_mask and position_ids if needed. "
                "In place of prompt tuning, use LoRA.",
            )
    wants_attentions = inputs.get("output_attentions")
    if config.output_attentions if wants_attentions is None else wants_attentions:
        raise SealedError(
            "output_attentions cannot be used: the sealed layers' attention maps stay inside.",
            "Read the open layers' maps with forward hooks.",
        )
    if inputs.get("is_causal") is False:
        raise SealedError("is_causal=False cannot be used: the sealed layers are causal.")


def wire_dtype(embedded: torch.Tensor) -> Dtype:
    name, device = str(embedded.dtype), embedded.device.type
    if embedded.dtype == torch.float32 and torch.is_autocast_enabled(device):
        name += f"/{torch.get_autocast_dtype(device)}"
    name = name.replace("torch.", "")
    if name not in DTYPE_BYTES:
        raise SealedError(
            f"The enclave does not compute in {name}.", "Use float32, bfloat16 or float16."
        )
    return name


def as_ints(tensor: torch.Tensor) -> Ints:
    if tensor.is_floating_point():
        raise SealedError("position_ids must be integers to cross into the seal.")
    # Clipped to values that the enclave refuses, so that none wraps around into a valid one.
    return tensor.cpu().numpy().clip(-2, 2**31 - 1).astype(np.int32)
