"""Which keys each token sees, by the rules of transformers' own masks."""

import numpy as np

from semiopen.formats.wire.frames import Bits, Ints


def sequence_numbers(positions: Ints) -> Ints:
    """[batch, length]. A packed sequence begins wherever the positions fail to go up by one."""
    restarts = np.diff(positions, prepend=positions[:, :1] - 1) != 1
    numbers: Ints = restarts.cumsum(axis=1, dtype=np.int32)
    return numbers


def chunk_numbers(attended: Bits, positions: Ints, sequences: Ints | None, size: int) -> Ints:
    """[batch, past + length]. Tokens see each other only where these are equal.

    Chunks are counted from the end of the leading padding, or by position in a packed call.
    """
    if sequences is not None and sequences.any():
        starts = np.diff(positions // size, prepend=0) != 0
        packed: Ints = starts.cumsum(axis=1, dtype=np.int32) + sequences
        return packed
    leading = (attended.cumsum(axis=1) == 0).sum(axis=1, keepdims=True)
    numbers: Ints = (np.arange(attended.shape[1]) - leading) // size
    return numbers


def visible(attended: Bits, groups: Ints | None, start: int, end: int, window: int | None) -> Bits:
    """[batch, 1, end - start, end], for the tokens from `start` to `end`, each within its group."""
    queries, keys = np.arange(start, end)[:, None], np.arange(end)
    seen = (keys <= queries) & (keys > queries - (window or end)) & attended[:, None, :end]
    if groups is not None:
        seen &= groups[:, start:end, None] == groups[:, None, :end]
    # Padding that saw nothing would average over every slot, and so show a merged step's length.
    seen |= (keys == queries) & ~seen.any(axis=-1, keepdims=True)
    mask: Bits = seen[:, None]
    return mask
