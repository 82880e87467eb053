"""Every client's cached states, within one budget."""

import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from semiopen.formats.errors import StateGoneError
from semiopen.formats.wire.frames import Dtype, Past
from semiopen.runtime.enclave.engines.interface import State

_MAX_HANDLES = 256  # To one state. They take no bytes of the budget, and a client may release none.


@dataclass(eq=False, repr=False)
class _Held:
    """One state, which also stands for each earlier one that it merely extends."""

    owner: object
    state: State
    dtype: Dtype
    lengths: dict[str, int] = field(default_factory=dict)  # The tokens that each handle covers.


class StateStore:
    """A client lets go of a state only in its next step, long after it has continued it. So a
    continued state must take no room from live ones: it shares the memory of its continuation,
    or where it cannot, it is the first to be evicted. Others go least recently used first.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._by_handle: dict[tuple[object, str], _Held] = {}
        self._in_order_of_eviction: OrderedDict[_Held, None] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._bytes

    def get(self, owner: object, handle: str) -> tuple[State, int, Dtype]:
        """The state, of which only so many tokens are the handle's, and its dtype."""
        with self._lock:
            if (held := self._by_handle.get((owner, handle))) is None:
                raise StateGoneError("The enclave no longer holds this cache.")
            self._in_order_of_eviction.move_to_end(held)
            return held.state, held.lengths[handle], held.dtype

    def add(self, owner: object, state: State, dtype: Dtype, continued: Past | None) -> str:
        new, handle = _Held(owner, state, dtype), secrets.token_hex(16)
        with self._lock:
            self._in_order_of_eviction[new] = None
            self._bytes += state.nbytes
            self._point(handle, new, state.shape[1])
            if continued and (parent := self._by_handle.get((owner, continued.state))):
                self._take_over(parent, continued, new)
            if self._bytes > self._max_bytes:
                self._trim()
            while self._bytes > self._max_bytes:
                self._drop(next(iter(self._in_order_of_eviction)))
        return handle

    def release(self, owner: object, handles: list[str]) -> None:
        with self._lock:
            for handle in handles:
                if (held := self._by_handle.pop((owner, handle), None)) is None:
                    continue
                del held.lengths[handle]
                if not held.lengths:
                    self._drop(held)

    def release_all(self, owner: object) -> None:
        with self._lock:
            for held in [held for held in self._in_order_of_eviction if held.owner is owner]:
                self._drop(held)

    def _take_over(self, parent: _Held, continued: Past, new: _Held) -> None:
        if new.state.is_croppable and continued.rows == list(range(parent.state.shape[0])):
            for handle, length in list(parent.lengths.items()):
                if length <= continued.length:
                    self._point(handle, new, parent.lengths.pop(handle))
        if not parent.lengths:
            self._drop(parent)
        elif (
            parent.lengths.get(continued.state) == max(parent.lengths.values())
            and 2 * continued.length >= parent.lengths[continued.state]
        ):  # It was reordered or cropped, or is recurrent. One that only lent a prefix is live.
            self._in_order_of_eviction.move_to_end(parent, last=False)

    def _trim(self) -> None:
        """A prefix that is still wanted would otherwise pin all that was once made from it."""
        for held in self._in_order_of_eviction:
            length = max(held.lengths.values())
            # A state is admitted by the size of its tokens, and may have come with spare room.
            is_too_roomy = held.state.nbytes > self._max_bytes
            if length < held.state.shape[1] or is_too_roomy:
                self._bytes -= held.state.nbytes
                held.state = held.state.shortened(length)
                self._bytes += held.state.nbytes

    def _point(self, handle: str, held: _Held, length: int) -> None:
        self._by_handle[held.owner, handle] = held
        held.lengths[handle] = length
        if len(held.lengths) > _MAX_HANDLES:
            shortest = min(held.lengths, key=held.lengths.__getitem__)
            del self._by_handle[held.owner, shortest], held.lengths[shortest]

    def _drop(self, held: _Held) -> None:
        del self._in_order_of_eviction[held]
        self._bytes -= held.state.nbytes
        for handle in held.lengths:
            del self._by_handle[held.owner, handle]
