"""What a cache has been fed, kept so that the enclave's copy is only ever an optimisation."""

import warnings
import weakref
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from semiopen.formats.errors import EnclaveError, SealedError, SemiOpenWarning, StateGoneError
from semiopen.formats.wire.frames import Bits, Dtype, Ints, Past, Tokens
from semiopen.runtime.client.calls import Boundary
from semiopen.runtime.stitching.handles import Handles, new_handles

MOST_GUESSES = 32  # The rest of a longer call is a prompt, which should not be paid for twice.
_MAX_REPLAYS = 3
_REPLAY_WARNING = (
    "The enclave had lost a cache, so its tokens are sent, and counted, again. "
    "`semiopen enclave status` shows how often. If it recurs, raise the enclave's --cache-mib."
)
_CUT_WARNING = (
    "The sealed layers' state cannot be cut back so far, so the cache's tokens are sent, and "
    "counted, again."
)


@dataclass(frozen=True, repr=False)
class _Call:
    rows: list[int]  # Of the call before.
    past_length: int
    dtype: Dtype
    # `attended` covers just the new tokens unless the caller changed the bits of earlier ones,
    # which keeps a long history linear in size.
    tokens: Tokens

    @property
    def end(self) -> int:
        return self.past_length + int(self.tokens.ids.shape[1])


class _RemoteState:
    def __init__(self, boundary: Boundary, handle: str) -> None:
        self.handle = handle
        self.boundary = weakref.ref(boundary)
        weakref.finalize(self, _release, self.boundary, handle).atexit = False


def _release(boundary: "weakref.ref[Boundary]", handle: str) -> None:
    if (alive := boundary()) is not None:
        alive.release(handle)


class History:
    """The calls that filled a cache. Copies of the cache share it, and each step makes a new one.

    The enclave's state lives exactly as long as some cache refers to its history.
    """

    # The enclave's states after the calls before the last, newest last. They are held only for
    # sealed layers that cannot be cropped, and only while the cache can be cut back to them.
    _earlier: tuple["_RemoteState | None", ...] = ()

    def __init__(self, package_id: str) -> None:
        self.package_id = package_id
        self._calls: tuple[_Call, ...] = ()
        self._handles: Handles = np.empty((0, 0), np.int64)  # [batch, length]
        self._attended: Bits = np.empty((0, 0), np.bool_)  # [batch, length]
        self._state: _RemoteState | None = None

    def find_rows(self, newest: Handles, length: int) -> list[int] | None:
        """The rows whose token `length - 1` has these handles, or None if any is unknown."""
        if length > self._handles.shape[1]:
            return None
        column = self._handles[:, length - 1]
        if np.array_equal(column, newest):
            return list(range(len(column)))
        row_of = {handle: row for row, handle in enumerate(column.tolist())}
        rows = [row_of.get(handle, -1) for handle in newest.tolist()]
        return None if -1 in rows else rows

    def attended(self, rows: list[int], length: int) -> Bits:
        return self._attended[rows, :length]

    def unsent(self, tokens: Tokens, dtype: Dtype) -> tuple[Handles, "History"]:
        """A first call whose output is known. The enclave sees it only if it is continued."""
        return self._after(_Call([], 0, dtype, tokens), None)

    def extend(
        self,
        boundary: Boundary,
        rows: list[int],
        past_length: int,
        tokens: Tokens,
        dtype: Dtype,
        width: int,
        keep_from: int | None = None,
    ) -> tuple[bytearray, Handles, "History"]:
        """Run `tokens` after these rows. Returns the output, its handles and the new history.

        The enclave's earlier states are kept for a `cut_back` to `keep_from` tokens or more.
        """
        call = _Call(rows, past_length, dtype, tokens)
        for _ in range(_MAX_REPLAYS):
            try:
                if past_length and (self._state is None or self._state.boundary() is not boundary):
                    self._state = self._replay(boundary, width)
                output, state = _send(boundary, call, self._state, width)
                break
            except StateGoneError:
                self._state = None
                warnings.warn(_REPLAY_WARNING, SemiOpenWarning, stacklevel=1)
        else:
            raise EnclaveError(
                "The enclave keeps evicting this cache while it is being rebuilt.",
                "Run fewer or shorter sequences at once, or raise the enclave's --cache-mib.",
            )
        return output, *self._after(call, state, keep_from)

    def cut_back(
        self, boundary: Boundary, rows: list[int], length: int, width: int
    ) -> tuple["History", list[int]]:
        """A history that ends after `length` tokens, and where these rows are in it.

        For sealed layers whose state cannot be cropped. It starts from the last call that ended
        by then, and the part of the next call that is still wanted is sent again.
        """
        calls, states = list(self._calls), [*self._earlier, self._state]
        if length == calls[-1].end:
            return self, rows
        handles = self._handles[rows, :length]
        while calls and calls[-1].end > length:
            undone, wanted = calls.pop(), rows
            rows = [undone.rows[row] for row in rows] if calls else []
            states = states[:-1]
        base = History(self.package_id)
        base._calls, base._earlier = tuple(calls), tuple(states[:-1])
        base._state = states[-1] if states else None
        if base._state is None and length > (0 if calls else MOST_GUESSES):
            warnings.warn(_CUT_WARNING, SemiOpenWarning, stacklevel=1)
        for call in calls:
            base._attended = _all_bits(call, base._attended)
        base._handles = np.zeros(base._attended.shape, np.int64)  # Other rows are not continued.
        if undone.past_length == length:
            base._handles[rows] = handles
            return base, rows
        whole = undone.tokens
        if whole.attended is not None:
            whole = replace(whole, attended=_all_bits(undone, base._attended))
        part = _in_rows(whole.between(0, length - undone.past_length), wanted)
        if part.ids.shape[1] == 1 and part.attended is not None and not part.attended[:, -1].all():
            raise SealedError("This cache cannot be cut back to end at a token of padding.")
        *_, cut = base.extend(boundary, rows, undone.past_length, part, undone.dtype, width)
        cut._handles = handles  # noqa: SLF001
        return cut, list(range(len(wanted)))

    def _after(
        self, call: _Call, state: _RemoteState | None, keep_from: int | None = None
    ) -> tuple[Handles, "History"]:
        rows, past_length, tokens = call.rows, call.past_length, call.tokens
        handles = new_handles(*tokens.ids.shape)
        extended = History(self.package_id)
        extended._state = state
        if past_length and keep_from is not None:
            count = 1 + sum(earlier.end > keep_from for earlier in self._calls)
            extended._earlier = (*self._earlier, self._state)[-count:]
        extended._attended = _all_bits(call, self._attended)
        extended._handles = handles
        if past_length:
            extended._handles = np.hstack([self._handles[rows, :past_length], handles])
            if tokens.attended is not None and np.array_equal(
                tokens.attended[:, :past_length], self.attended(rows, past_length)
            ):
                new_bits = tokens.attended[:, past_length:].copy()
                call = replace(call, tokens=replace(tokens, attended=new_bits))
        extended._calls = (*self._calls, call)
        return handles, extended

    def _replay(self, boundary: Boundary, width: int) -> _RemoteState | None:
        # Call by call rather than in one pass: in bf16, and with rotary scaling that depends on
        # the length, only the same calls give the same keys and values.
        state, attended = None, self._attended
        for call in self._calls:
            attended = _all_bits(call, attended)
            if call.tokens.attended is not None:
                call = replace(call, tokens=replace(call.tokens, attended=attended))
            _, state = _send(boundary, call, state, width)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_earlier"}
        return kept | {"_state": None}


# torch.save writes these paths and the attributes' names into a saved cache, so they are a format.
History.__module__ = _Call.__module__ = "semiopen.runtime.history"
Tokens.__module__ = "semiopen.runtime.enclave.engine"


def _in_rows(tokens: Tokens, rows: list[int]) -> Tokens:
    positions, attended = (
        None if each is None else each[rows] for each in (tokens.positions, tokens.attended)
    )
    return Tokens(tokens.ids[rows], cast(Ints | None, positions), cast(Bits | None, attended))


def _all_bits(call: _Call, before: Bits) -> Bits:
    """[batch, past + length] for a call, given the bits as they stood after the one before it."""
    batch, length = call.tokens.ids.shape
    given = call.tokens.attended
    if given is None:
        return np.ones((batch, call.past_length + length), np.bool_)
    if given.shape[1] == call.past_length + length:
        return given
    return np.hstack([before[call.rows, : call.past_length], given])


def _send(
    boundary: Boundary, call: _Call, state: _RemoteState | None, width: int
) -> tuple[bytearray, _RemoteState]:
    past = None
    if call.past_length:
        if state is None:
            raise StateGoneError("Another thread found this cache evicted.")
        past = Past(state=state.handle, rows=call.rows, length=call.past_length)
    output, handle = boundary.step(call.tokens, call.dtype, width, past, keep=True)
    return output, _RemoteState(boundary, str(handle))
