"""Reducing a caller's attention mask to the one bit per token that may cross into the seal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from semiopen.formats.errors import SealedError
from semiopen.formats.wire.frames import Bits
from semiopen.runtime.architecture.slots import Slot

_USE_2D = "Pass a 2-D attention_mask with 1 for tokens and 0 for padding."


def padding_bits(
    mask: Any, cache: Any, slots: Sequence[Slot], past_bits: Bits, length: int
) -> Bits | None:
    """[batch, past + length], or None for no mask. The cache was filled with `past_bits`."""
    if mask is None:
        return None
    # Each kind of layer reads a mask in its own way, and a static cache comes with one for each.
    by_keys, by_recurrence = [], []
    for index, slot in _first_of_each_kind(slots):
        if slot.mask:
            own = _mask_for(mask, slot.mask, slot)
            by_keys.append(_attention_bits(own, cache, index, slot, past_bits, length))
        if slot.is_recurrent:
            own = _mask_for(mask, "linear_attention" if slot.has_keys else slot.kind, slot)
            by_recurrence.append(_recurrent_bits(own, past_bits, length))
    bits = (by_keys or by_recurrence)[0]
    # A recurrence is given only the new tokens' bits, and none for a single token.
    is_seen_otherwise = length > 1 and any(
        not np.array_equal(other[:, -length:], bits[:, -length:]) for other in by_recurrence
    )
    if is_seen_otherwise or not all(np.array_equal(other, bits) for other in by_keys[1:]):
        raise SealedError("The masks for each kind of layer disagree on padding.", _USE_2D)
    return bits


def _first_of_each_kind(slots: Sequence[Slot]) -> list[tuple[int, Slot]]:
    return [(index, slot) for index, slot in enumerate(slots) if slot not in slots[:index]]


def _mask_for(mask: Any, kind: str, slot: Slot) -> Any:
    if not isinstance(mask, Mapping):
        return mask
    if kind not in mask or not slot.is_ordinary:
        raise SealedError(
            f"A ready-made mask cannot cross into the seal for layers of kind {slot.kind}.",
            _USE_2D + " Use a dynamic cache.",
        )
    return mask[kind]


def _is_2d(mask: Any, batch: int) -> bool:
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
        return False
    if mask.shape[0] not in (1, batch):
        raise SealedError(f"attention_mask has {mask.shape[0]} rows for {batch} of tokens.")
    return True


def _recurrent_bits(mask: Any, past_bits: Bits, length: int) -> Bits:
    """As in the stock model, the end of a 2-D mask counts, and no other mask does."""
    new = np.ones((len(past_bits), length), np.bool_)
    if _is_2d(mask, len(past_bits)):
        if mask.shape[1] < length:
            raise SealedError(f"attention_mask covers {mask.shape[1]} of {length} tokens.")
        new[:] = (mask[:, -length:] != 0).cpu().numpy()
    return np.hstack([past_bits, new])


def _attention_bits(
    mask: Any, cache: Any, index: int, slot: Slot, past_bits: Bits, length: int
) -> Bits:
    batch, past_length = past_bits.shape
    total = past_length + length
    if mask is None:
        return np.ones((batch, total), np.bool_)
    if _is_2d(mask, batch):
        # As in the stock model, tokens beyond the end of a short mask count as padding.
        bits = np.zeros((batch, total), np.bool_)
        bits[:, : mask.shape[1]] = (mask[:, :total] != 0).cpu().numpy()
        return bits
    offset = 0 if cache is None else int(cache.get_mask_sizes(length, index)[1])
    return _reduce(_visible(mask, batch, length), offset, slot, past_bits)


def _visible(mask: Any, batch: int, length: int) -> Bits:
    """[batch, queries, keys] from a boolean or additive mask."""
    if not (
        isinstance(mask, torch.Tensor)
        and mask.ndim == 4
        and mask.shape[0] in (1, batch)
        and mask.shape[1:3] == (1, length)
    ):
        raise SealedError("This kind of attention mask cannot cross into the seal.", _USE_2D)
    if mask.dtype != torch.bool:
        if not mask.is_floating_point() or ((mask != 0) & (mask > -1e4)).any():
            raise SealedError("A mask that weights attention cannot cross into the seal.", _USE_2D)
        mask = mask == 0
    visible: Bits = mask[:, 0].expand(batch, -1, -1).cpu().numpy()
    return visible


def _reduce(visible: Bits, offset: int, slot: Slot, past_bits: Bits) -> Bits:
    """The bits from which the stock model would build `visible`. Key 0 is token `offset`."""
    batch, length, key_count = visible.shape
    past_length = past_bits.shape[1]
    total = past_length + length
    if offset + key_count >= total:
        queries = np.arange(past_length, total)[:, None]
        keys = np.arange(offset, offset + key_count)[None, :]
        seen = np.zeros((batch, offset + key_count), np.bool_)
        seen[:, offset:] = visible.any(axis=1)
        window = slot.window or total
        if slot.is_chunked:
            seen[:, :past_length] = past_bits
            start = (seen.cumsum(axis=1) == 0).sum(axis=1)[:, None, None]  # Of each row's chunks.
            is_near = (keys - start) // window == (queries - start) // window
        else:
            # The mask says nothing of tokens that have left the window, so those keep their bits.
            hidden = max(offset, past_length - window + 1)
            seen[:, :hidden] = past_bits[:, :hidden]
            is_near = keys > queries - window
        if np.array_equal(visible, (keys <= queries) & is_near & seen[:, None, offset:]):
            return seen[:, :total]
    raise SealedError(
        "The sealed layers take only causal attention with padding, and this mask is neither.",
        _USE_2D + " For packed sequences pass position_ids and no mask.",
    )
