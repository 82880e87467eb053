"""Choosing where torch computes."""

import torch

from semiopen.formats.errors import SemiOpenError


def pick_device(name: str | None) -> torch.device:
    """The named device, or a GPU when there is one and none is named."""
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise SemiOpenError(
            f"The device {name!r} is not available to torch here.",
            "Use cpu, or a GPU such as cuda:0.",
        ) from None
    return device
