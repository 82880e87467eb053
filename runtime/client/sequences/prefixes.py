"""The sequences that one enclave has computed, with their outputs and its states after them."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import attrgetter

import numpy as np

from semiopen.runtime.client.sequences.spans import TOKEN_BYTES, Rows, Want, common_length

_MAX_FINISHED = 4096  # Each pins a state in the enclave, however short it is.
_LAST_OUTPUTS = 256  # More than the block that a server's own prefix cache asks for again.
# Of the states that cannot be cropped, a sequence keeps these, and the newest.
_RECENT_STATES, _FIRST_LANDMARKS, _LAST_LANDMARKS = 2, 2, 4

_NOBODY = object()
_tokens_of = attrgetter("tokens")


class State:
    """The enclave's state after `length` tokens, which it holds for as long as this object lives.

    A landmark is where other sequences are likely to branch off, such as the end of a prompt.
    """

    __slots__ = ("_release", "handle", "is_gone", "is_landmark", "length")

    def __init__(self, handle: str, length: int, release: Callable[[str], None]) -> None:
        self.handle, self.length, self._release = handle, length, release
        self.is_gone = self.is_landmark = False

    def __del__(self) -> None:
        self._release(self.handle)


class Held:
    """One sequence. It has the outputs of its tokens from `outputs_from` to the end."""

    __slots__ = ("keys", "outputs", "outputs_from", "scope", "shared", "states", "tokens", "writer")

    def __init__(self, scope: Hashable) -> None:
        self.scope = scope
        self.tokens = b""
        self.outputs: list[bytes] = []  # One for each token, which its branches share.
        self.outputs_from = 0
        self.states: list[State] = []  # Shortest first.
        self.keys: set[Hashable] = set()  # Those that last used it. With none, it is finished.
        # The key that last lengthened it may take back the tokens beyond those that others used.
        self.writer: Hashable = _NOBODY
        self.shared = 0

    def outputs_between(self, start: int, end: int) -> list[bytes]:
        return self.outputs[start - self.outputs_from : max(0, end - self.outputs_from)]

    def read(self, start: int, end: int) -> Rows:
        joined = bytearray().join(self.outputs_between(start, end))
        return np.frombuffer(joined, np.uint8).reshape(end - start, -1)


class Prefixes:
    """Within a scope, no sequence is a prefix of another. So one that grows keeps its place in
    their sorted order, and the longest match of any tokens is next to where those would stand.
    """

    def __init__(self, row_bytes: int, can_crop: bool, max_bytes: int) -> None:
        self._row_bytes, self._can_crop, self._max_bytes = row_bytes, can_crop, max_bytes
        self._sorted: dict[Hashable, list[Held]] = {}
        self._finished: OrderedDict[Held, None] = OrderedDict()
        self.live: dict[Hashable, Held] = {}
        self.nbytes = 0

    def longest(self, want: Want) -> tuple[Held | None, int]:
        """The sequence with the most tokens in common, and how many."""
        best, common = self.live.get(want.key), 0
        if best is not None and best.scope == want.scope:
            if want.tokens.startswith(best.tokens):
                return best, len(best.tokens) // TOKEN_BYTES
            common = common_length(best.tokens, want.tokens)
        ordered = self._sorted.get(want.scope, [])
        place = bisect.bisect(ordered, want.tokens, key=_tokens_of)
        for held in ordered[max(0, place - 1) : place + 1]:
            if held is not best and (length := common_length(held.tokens, want.tokens)) > common:
                best, common = held, length
        return (best, common) if common else (None, 0)

    def use(self, key: Hashable, held: Held, common: int) -> None:
        if held.writer != key and common > held.shared:
            held.shared = common
        if self.live.get(key) is not held:
            self.finish(key)
            self.live[key] = held
            held.keys.add(key)
            self._finished.pop(held, None)

    def finish(self, key: Hashable) -> None:
        if (held := self.live.pop(key, None)) is not None:
            held.keys.remove(key)
            if held.writer == key:
                held.writer = _NOBODY
            if not held.keys:
                self._finished[held] = None

    def branch(self, want: Want, parent: Held | None, common: int, may_cut: bool) -> Held:
        """A sequence that ends after `common` tokens. `lengthen` must follow at once."""
        if parent is not None and parent.states:
            if len(parent.tokens) == common * TOKEN_BYTES:
                return parent
            if may_cut and parent.writer == want.key and parent.shared <= common:
                self._cut(parent, common)
                return parent
        held = Held(want.scope)
        held.outputs_from = common
        if parent is not None and parent.states:
            held.outputs_from = min(parent.outputs_from, common)
            held.outputs = parent.outputs_between(parent.outputs_from, common)
            held.states = [each for each in parent.states if each.length <= common]
            if held.states and held.states[-1].length == common:
                held.states[-1].is_landmark = True
        self.nbytes += self._size(held)
        return held

    def lengthen(
        self, held: Held, key: Hashable, tokens: bytes, outputs: memoryview, state: State
    ) -> None:
        is_listed = bool(held.tokens)
        self.nbytes += len(tokens) - len(held.tokens) + len(outputs)
        held.tokens, held.writer = tokens, key
        if (size := self._row_bytes) == len(outputs):
            held.outputs.append(outputs.tobytes())
        else:
            held.outputs += [bytes(outputs[at : at + size]) for at in range(0, len(outputs), size)]
        if self._can_crop:
            held.states = [state]
        else:
            self.add_state(held, state)
        if not is_listed:
            bisect.insort(self._sorted.setdefault(held.scope, []), held, key=_tokens_of)
        if key not in held.keys:
            self.use(key, held, 0)

    def add_state(self, held: Held, state: State) -> None:
        """Only for states that cannot be cropped, each of which has memory of its own."""
        bisect.insort(held.states, state, key=attrgetter("length"))
        earlier = held.states[: -1 - _RECENT_STATES]
        landmarks = [each for each in earlier if each.is_landmark]
        del landmarks[_FIRST_LANDMARKS:-_LAST_LANDMARKS]
        held.states[: len(earlier)] = landmarks

    def drop_gone_states(self, held: Held) -> None:
        """With no state left, all its tokens must be sent again, which also gives their outputs."""
        if kept := [each for each in held.states if not each.is_gone]:
            held.states = kept
        elif held.states:
            self._forget(held)

    def clear(self) -> None:
        """It relies on no invariant, so it also mends a change that was left half made."""
        listed = [held for ordered in self._sorted.values() for held in ordered]
        self._sorted, self._finished, self.live, self.nbytes = {}, OrderedDict(), {}, 0
        for held in listed:
            held.tokens, held.keys, held.states, held.outputs = b"", set(), [], []

    def fit(self) -> None:
        """A live sequence gives up only its outputs, without which it still continues."""
        finished = self._finished
        while finished and (self.nbytes > self._max_bytes or len(finished) > _MAX_FINISHED):
            self._forget(next(iter(finished)))
        for kept in (_LAST_OUTPUTS, 0):
            for held in self.live.values():
                if self.nbytes <= self._max_bytes:
                    return
                if (count := len(held.outputs) - kept) > 0:
                    del held.outputs[:count]
                    held.outputs_from += count
                    self.nbytes -= count * self._row_bytes

    def _size(self, held: Held) -> int:
        """Outputs that branches share count once for each of them."""
        return len(held.tokens) + len(held.outputs) * self._row_bytes

    def _cut(self, held: Held, length: int) -> None:
        self._unlist(held)
        held.outputs_from = min(held.outputs_from, length)
        del held.outputs[length - held.outputs_from :]
        held.states = [each for each in held.states if each.length <= length]
        self.nbytes += self._size(held)

    def _forget(self, held: Held) -> None:
        self._unlist(held)
        for key in held.keys:
            del self.live[key]
        self._finished.pop(held, None)
        held.keys, held.states, held.outputs = set(), [], []

    def _unlist(self, held: Held) -> None:
        ordered = self._sorted[held.scope]
        del ordered[bisect.bisect_left(ordered, held.tokens, key=_tokens_of)]
        if not ordered:
            del self._sorted[held.scope]
        self.nbytes -= self._size(held)
        held.tokens = b""
