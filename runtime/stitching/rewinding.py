"""Following a cache that is cut back, as in assisted decoding, where the enclave's state cannot be.

The stock cache goes back by states that it recorded. The client goes back in the same way, to
states that it has not yet let the enclave drop.
"""

import itertools
from typing import Any

import numpy as np

from semiopen.formats.wire.frames import Dtype, Tokens
from semiopen.runtime.client.calls import Boundary
from semiopen.runtime.compat.transformers import is_recurrent_slot
from semiopen.runtime.stitching.handles import Handles
from semiopen.runtime.stitching.replay import MOST_GUESSES, History


def extend_uncroppable(
    history: History,
    boundary: Boundary,
    rows: list[int],
    past_length: int,
    tokens: Tokens,
    dtype: Dtype,
    width: int,
    *,
    cache: Any,
    index: int,
) -> tuple[bytearray, Handles, History]:
    """As `History.extend`, where the state of sealed layer `index` cannot be cropped."""
    if past_length:
        history, rows = history.cut_back(boundary, rows, past_length, width)
    if not cache.is_recording_past(index):
        return history.extend(boundary, rows, past_length, tokens, dtype, width)
    slot, keep_from = cache.layers[index], past_length
    if past_length and is_recurrent_slot(type(slot)):
        keep_from -= slot.conv_states[0].shape[-1] - 1  # It has a handle for each token recorded.
    batch, length = tokens.ids.shape
    outputs, handles = [], []
    for start, end in itertools.pairwise([0, *_cuts(tokens, cache, index), length]):
        part = tokens.between(start, end)
        output, new, history = history.extend(
            boundary, rows, past_length + start, part, dtype, width, keep_from
        )
        outputs.append(np.frombuffer(output, np.uint8).reshape(batch, -1))
        handles.append(new)
        rows = list(range(batch))
    return bytearray(np.hstack(outputs).tobytes()), np.hstack(handles), history


def _cuts(tokens: Tokens, cache: Any, index: int) -> range:
    """The columns that begin a call of their own, so that the state before each can be kept."""
    length, first = tokens.ids.shape[1], 1
    if tokens.attended is not None and not (bits := tokens.attended[:, -length:].all(0)).all():
        # A recurrence heeds no padding in a call of one token.
        first = max(2, int(np.flatnonzero(~bits)[-1]) + 1)
    if is_recurrent_slot(type(cache.layers[index])):
        # The stock layers take these last tokens one by one too.
        return range(max(first, length - cache.get_recurrent_states_to_keep(index)), length)
    return range(max(first, length - MOST_GUESSES), length - MOST_GUESSES + 1)
