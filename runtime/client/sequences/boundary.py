"""A stitched model's way to the enclave, on which a prefix is paid for only once."""

import os
import secrets
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.wire.frames import Dtype, Ints, Past, Tokens
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.sequences.routing import Sequences
from semiopen.runtime.client.sequences.spans import Span


class _Generation:
    """A sequence is live for as long as any of its handles is."""

    def __init__(self, ended: deque[object]) -> None:
        self.key = object()
        weakref.finalize(self, ended.append, self.key).atexit = False


@dataclass(frozen=True, repr=False)
class _Fed:
    generation: _Generation
    ids: Ints


class ReusingBoundary:
    """A single unpadded sequence goes through `Sequences`, and its handle names just its tokens.

    Any other call goes to the enclave as it is.
    """

    def __init__(self, client: EnclaveClient, width: int, can_crop: bool, max_length: int) -> None:
        """Up to `max_length` tokens, a token's output does not depend on how many follow it."""
        self.client = client
        self._width, self._can_crop, self._max_length = width, can_crop, max_length
        self._fed: dict[str, _Fed] = {}
        self._ended: deque[object] = deque()
        self._current: tuple[int, Dtype, Sequences] | None = None

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        if past is None:
            fed, before = None, np.empty(0, np.int32)
        elif (fed := self._fed.get(past.state)) is not None:
            before = fed.ids[: past.length]
        else:
            return self.client.step(tokens, dtype, width, past, keep)
        if not (keep and self._is_plain(tokens, len(before))):
            return self._step_directly(before, tokens, dtype, past, keep)
        generation = fed.generation if fed else _Generation(self._ended)
        ids = np.concatenate([before, tokens.ids[0]])
        sequences = self._sequences_in(dtype)
        sequences.finish(self._take_ended())
        (output,) = sequences.outputs([Span(generation.key, ids, len(before))])
        if isinstance(output, SemiOpenError):
            raise output
        handle = secrets.token_hex(16)
        self._fed[handle] = _Fed(generation, ids)
        return bytearray(output.data), handle

    def release(self, state: str) -> None:
        if self._fed.pop(state, None) is None:
            self.client.release(state)

    def trouble(self) -> SemiOpenError | None:
        return self._sequences_in(self._current[1] if self._current else "float32").trouble()

    def _is_plain(self, tokens: Tokens, start: int) -> bool:
        batch, length = tokens.ids.shape
        positions, attended = tokens.positions, tokens.attended
        return (
            batch == 1
            and start + length <= self._max_length
            and (attended is None or bool(attended.all()))
            and (positions is None or np.array_equal(positions[0], range(start, start + length)))
        )

    def _step_directly(
        self, before: Ints, tokens: Tokens, dtype: Dtype, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        """The states of `Sequences` belong to its connections, so `before` is sent again."""
        if past is None:
            return self.client.step(tokens, dtype, self._width, None, keep)
        _, state = self.client.step(
            Tokens(before[None], None, None), dtype, self._width, None, True
        )
        try:
            past = past.model_copy(update={"state": state})
            return self.client.step(tokens, dtype, self._width, past, keep)
        finally:
            self.client.release(str(state))

    def _sequences_in(self, dtype: Dtype) -> Sequences:
        """A fork starts afresh, and so does a model whose dtype has changed."""
        current, wanted = self._current, (os.getpid(), dtype)
        if current is None or current[:2] != wanted:
            made = Sequences(self.client, dtype, self._width, can_crop=self._can_crop)
            self._current = current = (*wanted, made)
        return current[2]

    def _take_ended(self) -> Iterator[object]:
        """Run within `finish`, whose lock keeps other threads from emptying the queue."""
        while self._ended:
            yield self._ended.popleft()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
