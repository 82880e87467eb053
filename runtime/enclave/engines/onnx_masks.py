"""Which keys each token sees, by the rules of transformers' own masks."""

import numpy as np

from semiopen.formats.wire.frames import Bits, Ints


def sequence_numbers(positions: Ints) -> Ints:
    """[batch, length]. A packed sequence begins wherever the positions fail to go up by one."""
    restarts = np.diff(positions, prepend=positions[:, :1] - 1) != 1
    numbers: Ints = restarts.cumsum(axis=1, dtype=np.int32)
    return numbers


def visible(
    attended: Bits, sequences: Ints | None, start: int, end: int, window: int | None
) -> Bits:
    """[batch, 1, end - start, end], for the tokens from `start` to `end`."""
    queries, keys = np.arange(start, end)[:, None], np.arange(end)
    seen = (keys <= queries) & (keys > queries - (window or end)) & attended[:, None, :end]
    if sequences is not None:
        seen &= sequences[:, start:end, None] == sequences[:, None, :end]
    # Padding that saw nothing would average over every slot, and so show a merged step's length.
    seen |= (keys == queries) & ~seen.any(axis=-1, keepdims=True)
    mask: Bits = seen[:, None]
    return mask
