"""Reducing a caller's attention mask to the one bit per token that may cross into the seal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from semiopen.formats.errors import SealedError
from semiopen.formats.wire.frames import Bits

_USE_2D = "Pass a 2-D attention_mask with 1 for tokens and 0 for padding."


def padding_bits(
    mask: Any, cache: Any, windows: list[int | None], past_bits: Bits, length: int
) -> Bits | None:
    """[batch, past + length], or None for no mask. The cache was filled with `past_bits`."""
    if mask is None:
        return None
    batch, past_length = past_bits.shape
    total = past_length + length
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        if mask.shape[0] not in (1, batch):
            raise SealedError(f"attention_mask has {mask.shape[0]} rows for {batch} of tokens.")
        # As in the stock model, tokens beyond the end of a short mask count as padding.
        bits = np.zeros((batch, total), np.bool_)
        bits[:, : mask.shape[1]] = (mask[:, :total] != 0).cpu().numpy()
        return bits

    # A static cache comes with ready-made 4-D masks, one for each kind of layer.
    found: Bits | None = None
    for window in dict.fromkeys(windows):
        kind = "full_attention" if window is None else "sliding_attention"
        layer_mask = mask[kind] if isinstance(mask, Mapping) else mask
        if layer_mask is None:
            bits = np.ones((batch, total), np.bool_)
        else:
            offset = 0 if cache is None else cache.get_mask_sizes(length, windows.index(window))[1]
            bits = _reduce(_visible(layer_mask, batch, length), int(offset), window, past_bits)
        if found is not None and not np.array_equal(found, bits):
            raise SealedError("The masks for each kind of layer disagree on padding.", _USE_2D)
        found = bits
    return found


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


def _reduce(visible: Bits, offset: int, window: int | None, past_bits: Bits) -> Bits:
    """The bits from which the stock model would build `visible`. Key 0 is token `offset`."""
    batch, length, key_count = visible.shape
    past_length = past_bits.shape[1]
    total = past_length + length
    if offset + key_count >= total:
        queries = np.arange(past_length, total)[:, None]
        keys = np.arange(offset, offset + key_count)[None, :]
        allowed = (keys <= queries) & (keys > queries - (window or total))
        seen = np.zeros((batch, offset + key_count), np.bool_)
        seen[:, offset:] = visible.any(axis=1)
        # The mask says nothing of tokens that have left the window, so those keep their bits.
        hidden = max(offset, past_length - (window or total) + 1)
        seen[:, :hidden] = past_bits[:, :hidden]
        if np.array_equal(visible, allowed & seen[:, None, offset:]):
            return seen[:, :total]
    raise SealedError(
        "The sealed layers take only causal attention with padding, and this mask is neither.",
        _USE_2D + " For packed sequences pass position_ids and no mask.",
    )
