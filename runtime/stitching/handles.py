"""Handles, which stand in for the sealed layers' state in their slots of a stock cache.

The stock cache reorders, crops and copies them like any other entry, so the newest handle in each
row tells which history that row continues.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from semiopen.runtime.compat.transformers import is_recurrent_slot, is_unused_slot

Handles = npt.NDArray[np.int64]

# Base-256 digits, since those are exact in bf16 and fp16, and a static cache holds only floats.
_DIGITS = 6
_SHIFTS = 8 * np.arange(_DIGITS, dtype=np.int64)


def new_handles(batch: int, length: int) -> Handles:
    """[batch, length]. Drawn apart from torch's and numpy's seeds, so sampling is unchanged."""
    return np.random.default_rng().integers(1, 256**_DIGITS, (batch, length))


def as_digits(handles: Handles) -> torch.Tensor:
    return torch.from_numpy((handles[..., None] >> _SHIFTS) & 255)


def write_handles(cache: Any, index: int, digits: torch.Tensor) -> None:
    """`digits` are [batch, length, digits], in the cache's dtype. torch.compile traces this."""
    slot = cache.layers[index] if index < len(cache.layers) else None
    if is_recurrent_slot(type(slot)):
        # As a convolution over one token, which keeps the newest, and more while it is recording.
        for state in range(cache.layers[index].number_of_states):
            cache.update_conv_state(digits.transpose(1, 2), index, state, conv_kernel_size=1)
    if slot is None or (hasattr(slot, "keys") and not is_unused_slot(type(slot))):
        _write_as_keys(cache, index, slot, digits)


def _write_as_keys(cache: Any, index: int, slot: Any, digits: torch.Tensor) -> None:
    batch, length, _ = digits.shape
    key_shape, value_shape = (1, _DIGITS), (1, 1)  # Heads, and the width of each.
    if slot is not None and slot.is_initialized and slot.keys.ndim == 4:
        # A static cache may have been allocated for real keys and values.
        key_shape, value_shape = slot.keys.shape[1::2], slot.values.shape[1::2]
    keys = torch.nn.functional.pad(digits, (0, key_shape[0] * key_shape[1] - _DIGITS))
    cache.update(
        keys.view(batch, length, *key_shape).transpose(1, 2),
        digits.new_zeros(batch, value_shape[0], length, value_shape[1]),
        index,
    )


def newest_handles(slot: Any, length: int) -> Handles | None:
    """The handle of token `length - 1` in each row, or None if the slot holds something else."""
    if is_recurrent_slot(type(slot)):
        if (recent := slot.conv_states[0]) is None or not recent.shape[-1]:
            return None
        digits = recent[:, :_DIGITS, -1]  # `recent` is [batch, digits, tokens].
    elif slot.keys is None or slot.keys.ndim != 4:
        return None
    else:
        # A sliding slot keeps only its last tokens; a static one has room beyond them.
        digits = slot.keys[:, :, min(length, slot.keys.shape[2]) - 1].flatten(1)[:, :_DIGITS]
    if digits.shape[1] != _DIGITS:
        return None
    handles: Handles = (digits.detach().to("cpu", torch.int64).numpy() << _SHIFTS).sum(axis=1)
    return handles
