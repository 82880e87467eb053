"""Laying calls side by side in one batch, and giving each its own cache back, for either engine.

Pasts are padded on the left and masked. New tokens are padded on the right, where no real token
looks. Each row keeps the positions that it would have alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.enclave.engines.interface import Call

SPARE_TOKENS = 32


class Place(NamedTuple):
    """Where one call lies in a batch."""

    rows: slice
    past: int  # Its own tokens, here and below.
    length: int

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.past + self.length


@dataclass(frozen=True, repr=False)
class Joined:
    tokens: Tokens
    past: int  # The longest.
    places: list[Place]

    def outputs(self, values: npt.NDArray[Any]) -> list[memoryview]:
        """Each call's bytes of [batch, length, width]. Copies, so that none pins the batch."""
        return [
            memoryview(bytearray(values[rows, :length].data)) for rows, _, length in self.places
        ]


def join(calls: Sequence[Call]) -> Joined:
    places, row = [], 0
    for call in calls:
        rows, length = call.tokens.ids.shape
        places.append(Place(slice(row, row + rows), call.past.shape[1] if call.past else 0, length))
        row += rows
    counts = [len(call.tokens.ids) for call in calls]
    pasts, lengths = np.repeat([place[1:] for place in places], counts, axis=0).T[:, :, None]
    past, length = int(pasts.max()), int(lengths.max())
    ids = np.empty((row, length), np.int32)
    # Padding repeats the last position, since the next may be past the model's context.
    positions = (pasts + np.minimum(np.arange(length), lengths - 1)).astype(np.int32)
    attended = np.arange(past + length) >= past - pasts
    for call, (rows, own_past, own_length) in zip(calls, places, strict=True):
        # It repeats the last token too. Another might overflow, and no mask hides a NaN.
        ids[rows, :own_length], ids[rows, own_length:] = call.tokens.ids, call.tokens.ids[:, -1:]
        if call.tokens.positions is not None:
            positions[rows, :own_length] = call.tokens.positions
        if call.tokens.attended is not None:
            attended[rows, past - own_past : past + own_length] = call.tokens.attended
    return Joined(Tokens(ids, positions, attended), past, places)


def appended(
    own: Any, new: Any, room: Any | None, empty: Callable[[tuple[int, ...]], Any]
) -> tuple[Any, Any]:
    """Keys or values [rows, heads, tokens, width] with `new` after `own`, and their room.

    A room is an array that begins with `own` and has tokens to spare, so that most steps copy no
    past. Only one continuation may write there, so the caller takes `room` away from its state.
    """
    rows, heads, length, width = new.shape
    start = 0 if own is None else own.shape[2]
    end = start + length
    if room is None or room.shape[2] < end:
        room = empty((rows, heads, end + SPARE_TOKENS, width))
        if start:
            room[:, :, :start] = own
    room[:, :, start:end] = new
    return room[:, :, :end], room
