"""Giving jobs their turns on the engine, and computing those that wait together."""

import threading

from semiopen.formats.errors import EnclaveError
from semiopen.runtime.enclave.engines.interface import Call, Engine
from semiopen.runtime.enclave.serving.grouping import Job, grouped


class Scheduler:
    """One computation at a time: that bounds memory, and each uses every core anyway.

    No job waits for company. Those that arrive while the engine is busy go together next.
    """

    def __init__(self, engine: Engine, max_bytes: int) -> None:
        self._engine, self._max_bytes = engine, max_bytes
        self._changed = threading.Condition()
        self._queue: list[list[Job]] = []
        self._is_busy = self._is_closed = False

    def run(self, mine: list[Job]) -> None:
        """Give an outcome to each job of a group that `grouped` made."""
        with self._changed:
            self._queue.append(mine)
        if not (waiting := self._await_turn(mine)):
            return
        sharing = [mine]
        try:
            if len(waiting) > 1:
                sharing = self._sharing_with_the_first(waiting)
            self._compute([job for group in sharing for job in group])
        finally:
            with self._changed:
                self._queue = [group for group in self._queue if group not in sharing]
                self._is_busy = False
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._is_busy)
            self._engine.close()

    def _await_turn(self, mine: list[Job]) -> list[list[Job]]:
        """All that wait, or none once `mine` is done. The oldest group's thread computes next."""
        with self._changed:
            while mine in self._queue:
                if not self._is_busy and self._queue[0] is mine:
                    self._is_busy = True
                    return list(self._queue)
                self._changed.wait()
            return []

    def _sharing_with_the_first(self, waiting: list[list[Job]]) -> list[list[Job]]:
        """Only whole groups, since no limit counts a group's states until all of it is done."""
        try:
            passes = grouped(
                [job for each in waiting for job in each], self._engine, self._max_bytes
            )
        except Exception:  # An engine may try its layers to size a group. Alone, it will say why.
            return waiting[:1]
        first = set(next(jobs for jobs in passes if waiting[0][0] in jobs))
        if not first.issuperset(waiting[0]):
            return waiting[:1]
        return [group for group in waiting if first.issuperset(group)]

    def _compute(self, group: list[Job]) -> None:
        ready, calls = [], []
        for job in group:
            try:
                if self._is_closed:
                    raise EnclaveError("The enclave is stopping.")
                calls.append(Call(job.tokens, job.dtype, job.past()))
                ready.append(job)
                job.has_run = True
            except Exception as error:
                job.outcome = _bare(error)
        if len(ready) > 1:
            try:
                for job, result in zip(ready, self._engine.run_together(calls), strict=True):
                    job.outcome = result
                return
            except Exception:  # noqa: S110  # One bad job must not fail the others.
                pass
        for job, call in zip(ready, calls, strict=True):
            try:
                job.outcome = self._engine.run(
                    job.tokens, job.dtype, call.past, job.keep, job.piece
                )
            except Exception as error:
                job.outcome = _bare(error)


def _bare(error: Exception) -> Exception:
    """Its traceback would refer back to the job, and hold the buffers of the whole pass."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
