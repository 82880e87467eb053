"""Giving calls their turns on the engine, and computing those that wait together."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from semiopen.formats.errors import EnclaveError
from semiopen.formats.wire.frames import Step, Tokens
from semiopen.runtime.enclave.engines.interface import Call, Engine, Result, State

_MAX_MERGED_ROWS = 64
_SHORT_PAST = 256


@dataclass(eq=False, repr=False)
class _Waiting:
    step: Step
    tokens: Tokens
    # Called only in its turn, so that a waiting call neither copies a state nor keeps one alive.
    past: Callable[[], State | None]
    piece: int
    result: Result | None = None
    error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def kind(self) -> int | None:
        """Decoding steps merge if their pasts are within a factor of two, which bounds padding."""
        step = self.step
        if step.past and step.keep and step.length == 1:
            return max(_SHORT_PAST - 1, step.past.length).bit_length()
        return None

    def call(self) -> Call:
        return Call(self.tokens, self.step.dtype, self.past())


class Scheduler:
    """One computation at a time: that bounds memory, and each uses every core anyway.

    No call waits for company. Those that arrive while the engine is busy go together next.
    """

    def __init__(self, engine: Engine, max_bytes: int) -> None:
        self._engine, self._max_bytes = engine, max_bytes
        self._changed = threading.Condition()
        self._queue: list[_Waiting] = []
        self._is_busy = self._is_closed = False

    def run(
        self, step: Step, tokens: Tokens, past: Callable[[], State | None], piece: int
    ) -> Result:
        mine = _Waiting(step, tokens, past, piece)
        with self._changed:
            self._queue.append(mine)
        while group := self._next_group(mine):
            try:
                self._compute(group)
            finally:
                with self._changed:
                    self._is_busy = False
                    self._changed.notify_all()
        if mine.result is None:
            try:
                raise mine.error or RuntimeError()
            finally:
                mine.error = None  # Its traceback refers back here, and holds the call's buffers.
        return mine.result

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._is_busy)
            self._engine.close()

    def _next_group(self, mine: _Waiting) -> list[_Waiting]:
        """Empty once `mine` is done. The thread of the oldest call computes for its group."""
        with self._changed:
            self._changed.wait_for(
                lambda: mine.is_done or (not self._is_busy and self._queue[:1] == [mine])
            )
            if mine.is_done:
                return []
            group = [mine]
            if self._engine.merges_calls and mine.kind is not None:
                group = self._fitting([each for each in self._queue if each.kind == mine.kind])
            self._queue = [each for each in self._queue if each not in group]
            self._is_busy = True
            return group

    def _fitting(self, alike: list[_Waiting]) -> list[_Waiting]:
        longest = max((each.step for each in alike), key=lambda step: step.total_length)
        # Twice, since the rows are copied into the batch and out again.
        row_bytes = 2 * self._engine.memory_needed(longest, 1) // longest.batch
        room = min(_MAX_MERGED_ROWS, self._max_bytes // max(1, row_bytes)) - alike[0].step.batch
        group = alike[:1]
        for each in alike[1:]:
            if each.step.batch <= room:
                group.append(each)
                room -= each.step.batch
        return group

    def _compute(self, group: list[_Waiting]) -> None:
        try:
            if self._is_closed:
                raise EnclaveError("The enclave is stopping.")
            if len(group) > 1:
                results = self._engine.run_together([each.call() for each in group])
            else:
                call, keep, piece = group[0].call(), group[0].step.keep, group[0].piece
                results = [self._engine.run(call.tokens, call.dtype, call.past, keep, piece)]
        except Exception as error:
            if len(group) == 1:
                group[0].error = error
                return
            for each in group:  # One client's bad call must not fail the others'.
                self._compute([each])
            return
        for each, result in zip(group, results, strict=True):
            each.result = result
