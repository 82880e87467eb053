"""Answering spans on one enclave, in as many round trips as it takes to send each token once."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from operator import attrgetter

import numpy as np

from semiopen.formats.errors import LicenseError, SemiOpenError, SemiOpenWarning, StateGoneError
from semiopen.formats.protocols import RAGGED_PROTOCOL
from semiopen.formats.wire.frames import DTYPE_BYTES, Dtype, Past
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.sequences.allowance import Allowance
from semiopen.runtime.client.sequences.prefixes import Held, Prefixes, State
from semiopen.runtime.client.sequences.spans import TOKEN_BYTES, Want, common_length
from semiopen.runtime.client.steps import Continuation, Continued

_MAX_LOSSES = 3  # After so many states have gone, a sequence is sent whole, which needs none.
# A prompt's last tokens are the likeliest to change: they are guesses, or a template's cue to
# answer. Where states cannot be cropped, one is kept from before them.
_UNSURE_TOKENS = 16
_LOSS_WARNING = (
    "The enclave had lost a sequence's state, so its tokens are sent, and counted, again. "
    "`semiopen enclave status` shows how often. If it recurs, raise the enclave's --cache-mib."
)


class _Job:
    """A want's next step: its tokens from `start` to `end`, after so many tokens of `past`.

    Its first `common` tokens are those of `parent`.
    """

    __slots__ = ("common", "end", "losses", "parent", "past", "reached", "refusal", "start", "want")
    parent: Held | None
    past: State | None
    common: int
    start: int
    end: int

    def __init__(self, want: Want) -> None:
        self.want = want
        self.reached: State | None = None  # Held here too, so that every round gets further.
        self.losses = 0
        self.refusal: LicenseError | None = None

    @property
    def is_whole(self) -> bool:
        return self.losses >= _MAX_LOSSES

    @property
    def tokens_to_finish(self) -> int:
        return self.end - self.start + self.want.length - max(self.end, self.common)

    def continuation(self) -> Continuation:
        start, past = self.start, self.past
        ids = np.frombuffer(self.want.tokens, np.int32, self.end - start, start * TOKEN_BYTES)
        if past is None:
            return Continuation(ids, None)
        return Continuation(ids, Past(state=past.handle, rows=[0], length=start))


class Rounds:
    def __init__(
        self, client: EnclaveClient, dtype: Dtype, width: int, can_crop: bool, max_bytes: int
    ) -> None:
        self._client, self._dtype, self._width, self._can_crop = client, dtype, width, can_crop
        self._row_bytes = width * DTYPE_BYTES[dtype]
        self._connection_count = client.connection_count
        self.prefixes = Prefixes(self._row_bytes, can_crop, max_bytes)
        self.sent_at: float | None = None  # When the step began that is not yet answered.

    def answer(self, wants: Sequence[Want]) -> None:
        """Raises if the enclave fails, or its licence does. Some wants are then still open."""
        jobs = left = [_Job(want) for want in wants]
        allowance: Allowance | None = None
        try:
            while chosen := self._next_round(left):
                if chosen := _within(allowance, chosen) if allowance else chosen:
                    allowance = self._run_and_count(chosen, allowance)
                left = [job for job in left if job.want.is_open and job.refusal is None]
        finally:
            self.prefixes.fit()
        for job in jobs:
            if job.refusal is not None:
                raise job.refusal

    def _run_and_count(self, jobs: list[_Job], allowance: Allowance | None) -> Allowance | None:
        """What is allowed afterwards. Each refusal makes the steps smaller, or is raised."""
        refusal, refused_tokens = None, 0
        for job, result in zip(jobs, self._run(jobs), strict=True):
            if isinstance(result, LicenseError):
                refusal, refused_tokens = result, refused_tokens + job.end - job.start
            elif allowance and isinstance(result, Continued):
                allowance.tokens -= job.end - job.start
        if refusal is None:
            return allowance
        with contextlib.suppress(SemiOpenError):
            if allowance := Allowance.after(refusal, refused_tokens, self._client.status()):
                return allowance
        raise refusal

    def _next_round(self, jobs: list[_Job]) -> list[_Job]:
        """Of those that would send the same token, one goes, and the others find it held later."""
        chosen: dict[Hashable, _Job] = {}
        for job in jobs:
            if (work := self._plan(job)) is None or (first := chosen.setdefault(work, job)) is job:
                continue
            if self._can_crop:
                chosen[work] = job if job.end > first.end else first
            else:
                first.end = min(first.end, common_length(first.want.tokens, job.want.tokens))
        if not self._can_crop and self._client.protocol < RAGGED_PROTOCOL:
            # There, some recurrences ignore their state when they are given several tokens.
            for job in chosen.values():
                job.end = job.start + 1 if job.past else job.end
        return list(chosen.values())

    def _plan(self, job: _Job) -> Hashable:
        """Take what is in memory, and name the work that comes next. None if there is none."""
        want, prefixes = job.want, self.prefixes
        job.parent, job.common = parent, common = prefixes.longest(want)
        if parent is not None:
            prefixes.use(want.key, parent, common)
            if parent.outputs_from <= want.done < common:
                want.take(parent.read(want.done, common))
                if not want.is_open:
                    return None
        job.past, job.start, job.end = None, 0, want.length
        if parent is not None and not job.is_whole:
            self._find_past(job, parent, want.done if want.done < common else common)
            if want.done < common:  # Their outputs did not fit in memory.
                job.end = min(common, parent.outputs_from)
                return job
            if job.start < common:  # Up to the branch first, so that there is a state at it.
                job.end = common
                return parent, job.start, common
        if not (self._can_crop or job.is_whole) and job.end - job.start >= 2 * _UNSURE_TOKENS:
            job.end -= _UNSURE_TOKENS
        # It is named by its first new token, so no two sequences come to hold the same one.
        known = common * TOKEN_BYTES
        if parent is not None and len(parent.tokens) == known:
            return parent, want.tokens[known : known + TOKEN_BYTES]
        return want.scope, want.tokens[: known + TOKEN_BYTES]

    def _find_past(self, job: _Job, parent: Held, most: int) -> None:
        """The state that covers the most tokens, up to `most`."""
        if self._can_crop:
            job.past, job.start = parent.states[-1] if most else None, most
            return
        for state in (*parent.states, job.reached):
            if state and job.start < state.length <= most and not state.is_gone:
                job.past, job.start = state, state.length

    def _run(self, jobs: list[_Job]) -> list[Continued | SemiOpenError]:
        continuations = [job.continuation() for job in jobs]
        self.sent_at = time.monotonic()
        try:
            results = self._client.continue_each(continuations, self._dtype, self._width)
        finally:
            self.sent_at = None
        if self._connection_count != self._client.connection_count:
            self._connection_count = self._client.connection_count
            self.prefixes.clear()  # States end with their connection.
        children = Counter([job.parent for job in jobs])
        for job, result in zip(jobs, results, strict=True):
            if not isinstance(result, SemiOpenError):
                self._keep(job, result, children[job.parent] == 1)
            elif isinstance(result, StateGoneError) and job.past and job.parent:
                self._note_loss(job, job.past, job.parent)
            elif not isinstance(result, LicenseError):
                job.want.error = result
        return results

    def _keep(self, job: _Job, result: Continued, is_only_child: bool) -> None:
        want, parent, start, end = job.want, job.parent, job.start, job.end
        size = self._row_bytes
        job.reached = state = State(result.state, end, self._client.release)
        state.is_landmark = end - start >= _UNSURE_TOKENS
        if want.done < end:
            shape, skipped = (end - want.done, size), (want.done - start) * size
            want.take(np.ndarray(shape, np.uint8, result.output, skipped))
        if end > job.common:
            held = self.prefixes.branch(want, parent, job.common, may_cut=is_only_child)
            new = result.output[(job.common - start) * size :]
            self.prefixes.lengthen(held, want.key, want.tokens[: end * TOKEN_BYTES], new, state)
        elif not self._can_crop and parent is not None and parent.states:
            self.prefixes.add_state(parent, state)

    def _note_loss(self, job: _Job, state: State, parent: Held) -> None:
        job.losses += 1
        state.is_gone = True
        self.prefixes.drop_gone_states(parent)
        warnings.warn(_LOSS_WARNING, SemiOpenWarning, stacklevel=1)


def _within(allowance: Allowance, jobs: list[_Job]) -> list[_Job]:
    """One step's worth, cheapest first. No tokens go to a job that could not be finished."""
    fitted: list[_Job] = []
    room, tokens = allowance.step_tokens, allowance.tokens
    for job in sorted(jobs, key=attrgetter("tokens_to_finish")):
        needed = job.tokens_to_finish
        if needed > tokens or (job.is_whole and needed > room):
            if not fitted:  # Otherwise those before it may yet send some of its tokens.
                job.refusal = allowance.refusal_of(needed)
        elif room:
            job.end = min(job.end, job.start + room)
            room, tokens = room - (job.end - job.start), tokens - needed
            fitted.append(job)
    return fitted
