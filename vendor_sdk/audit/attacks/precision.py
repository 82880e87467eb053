"""A thief queries and trains in bf16 where that is quicker. Scoring is always in fp32."""

import torch

from semiopen.vendor_sdk.audit.attacks.models import Network

_LEAST_WIDTH = 256  # Narrower matrices gain nothing.


def uses_bf16(network: Network) -> bool:
    if network.width < _LEAST_WIDTH:
        return False
    if network.model.device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return network.model.device.type == "cpu" and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def thiefs_precision(network: Network) -> torch.autocast:
    return torch.autocast(network.model.device.type, torch.bfloat16, enabled=uses_bf16(network))
