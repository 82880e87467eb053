"""One client's steps: checking them, counting their tokens and having them computed."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.wire.frames import (
    DTYPE_BYTES,
    MAX_CALL_TOKENS,
    MAX_LENGTH,
    Dtype,
    Ints,
    Past,
    RaggedStep,
    Step,
    Tokens,
    decode_ragged_ids,
    decode_tokens,
)
from semiopen.runtime.enclave.engines.interface import Engine, State
from semiopen.runtime.enclave.lease.meter import Meter
from semiopen.runtime.enclave.serving.grouping import Job, grouped, step_of_size
from semiopen.runtime.enclave.serving.limits import ByteBudget, Limits
from semiopen.runtime.enclave.serving.scheduler import Scheduler
from semiopen.runtime.enclave.serving.states import StateStore
from semiopen.runtime.process.rate_limit import RateLimit

_LEAST_PIECE = 16

Answer = tuple[memoryview, str | None]
"""The sealed layers' output, and a handle to the new state if it is kept."""


@dataclass
class Resources:
    """What all sessions share."""

    engine: Engine
    limits: Limits = field(default_factory=Limits)
    meter: Meter = field(default_factory=lambda: Meter(can_wait=False))
    scheduler: Scheduler = field(init=False)
    states: StateStore = field(init=False)
    in_hand: ByteBudget = field(init=False)  # Calls waiting their turn, and outputs not yet sent.
    _first_sizes: dict[Dtype, tuple[int, int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.scheduler = Scheduler(self.engine, self.limits.step_bytes)
        self.states = StateStore(self.limits.cache_bytes)
        self.in_hand = ByteBudget(self.limits.step_bytes)

    def cache_bytes_per_row(self, dtype: Dtype, length: int) -> int:
        """Measured on one token and on two, since each family lays its state out in its own way."""
        if dtype not in self._first_sizes:
            self._first_sizes[dtype] = self._state_bytes(dtype, 1), self._state_bytes(dtype, 2)
        one, two = self._first_sizes[dtype]
        return one + (length - 1) * (two - one)

    def _state_bytes(self, dtype: Dtype, length: int) -> int:
        tokens = Tokens(np.zeros((1, length), np.int32), None, None)
        job = Job(tokens, dtype, 0, lambda: None, keep=True, piece=length, may_join=False)
        self.scheduler.run([job])
        if not isinstance(job.outcome, tuple):
            raise _told(job.outcome)
        return job.outcome[1].nbytes if job.outcome[1] else 0


def _told(error: Exception | None) -> SemiOpenError:
    """The engine's own words could quote tokens or weights, so only the type leaves."""
    if isinstance(error, SemiOpenError):
        return error
    return EnclaveError(
        f"The sealed layers failed on this input ({type(error).__name__}).",
        "Check that the text fits the model's context and the batch fits in memory.",
    )


@contextmanager
def _keeping_engine_errors_inside() -> Iterator[None]:
    """An engine may try its layers to size or to group a call."""
    try:
        yield
    except (IndexError, RuntimeError, ValueError, MemoryError) as error:
        raise _told(error) from None


def _check_length(total: int) -> None:
    if total > MAX_LENGTH:
        raise EnclaveError(f"A sequence may hold {MAX_LENGTH:,} tokens.")


class Session:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._engine = resources.engine
        self._states = resources.states
        self._rate = RateLimit(resources.limits.steps_per_second)

    @contextmanager
    def step(self, step: Step, body: bytearray) -> Iterator[Answer]:
        """The output counts against the enclave's memory until the block ends."""
        self._begin(step.release, step.batch * step.length)
        _check_length(step.total_length)
        tokens = self._checked_tokens(step, body)
        with _keeping_engine_errors_inside():
            piece = self._checked_piece(step, tokens)
        # Where there is padding, the default positions and a token that sees nothing are each
        # family's own affair, so only the stock code can be trusted with them.
        is_plain = tokens.attended is None or (
            tokens.positions is not None and bool(tokens.attended[:, -1].all())
        )
        is_decoding = step.past is not None and step.keep and step.length == 1
        job = self._job(tokens, step.dtype, step.past, step.keep, piece, is_decoding and is_plain)
        with self._answering({job: step.past}) as answers:
            if isinstance(answer := answers[job], SemiOpenError):
                raise answer
            yield answer

    @contextmanager
    def ragged_step(
        self, step: RaggedStep, body: bytearray
    ) -> Iterator[list[Answer | SemiOpenError]]:
        """As `step`, but a refusal of one sequence takes its place and holds up no other."""
        ids = decode_ragged_ids(step, body)[None]
        self._begin(step.release, ids.size)
        with _keeping_engine_errors_inside():
            checked = list(self._checked_sequences(step, ids))
        pasts = {
            job: each.past
            for job, each in zip(checked, step.sequences, strict=True)
            if isinstance(job, Job)
        }
        with self._answering(pasts) as answers:
            yield [answers.pop(job) if isinstance(job, Job) else job for job in checked]

    def close(self) -> None:
        self._states.release_all(self)

    def _begin(self, release: list[str], tokens: int) -> None:
        self._states.release(self, release)
        if not self._rate.admits():
            most = self._resources.limits.steps_per_second
            raise EnclaveError(f"A client may send {most:,} steps a second.")
        if tokens > MAX_CALL_TOKENS:
            raise EnclaveError(f"A call may hold {MAX_CALL_TOKENS:,} tokens.")

    def _checked_sequences(self, step: RaggedStep, ids: Ints) -> Iterator[Job | SemiOpenError]:
        """Checks that the step passes as a whole are not made again for each sequence."""
        limits, dtype, start = self._resources.limits, step.dtype, 0
        sizes = [(each.length, each.past.length if each.past else 0) for each in step.sequences]
        largest = step_of_size(dtype, 1, *map(max, zip(*sizes, strict=True)))
        needed = self._engine.memory_needed(largest, largest.length)
        all_fit = needed <= min(limits.step_bytes, limits.cache_bytes)
        all_known, forgets = self._are_known(ids), self._engine.forgets_past(dtype)
        for each, (length, past_length) in zip(step.sequences, sizes, strict=True):
            tokens, piece = Tokens(ids[:, start : start + length], None, None), length
            start += length
            try:
                _check_length(past_length + length)
                if not all_known:
                    self._check_ids(tokens.ids)
                if not all_fit:
                    piece = self._checked_piece(step_of_size(dtype, 1, length, past_length), tokens)
                if forgets and each.past:
                    piece = 1
                yield self._job(tokens, dtype, each.past, True, piece, may_join=piece == length)
            except SemiOpenError as error:
                yield error.with_traceback(None)

    def _job(
        self,
        tokens: Tokens,
        dtype: Dtype,
        past: Past | None,
        keep: bool,
        piece: int,
        may_join: bool,
    ) -> Job:
        if past is None:
            return Job(tokens, dtype, 0, lambda: None, keep, piece, may_join)
        held = functools.partial(self._checked_past, past, len(tokens.ids), dtype)
        held()

        def selected() -> State:
            return held().select(past.rows, past.length)

        return Job(tokens, dtype, past.length, selected, keep, piece, may_join)

    @contextmanager
    def _answering(
        self, pasts: dict[Job, Past | None]
    ) -> Iterator[dict[Job, Answer | SemiOpenError]]:
        """Charge for jobs that have passed every check, and compute them."""
        resources, held_bytes, tokens = self._resources, 0, 0
        copies = min(2, len(pasts))  # Several outputs are copied end to end before they are sent.
        for job in pasts:
            rows, length = job.tokens.ids.shape
            output_bytes = copies * length * self._engine.width * DTYPE_BYTES[job.dtype]
            held_bytes += rows * (output_bytes + job.past_length + length)
            tokens += rows * length
        with _keeping_engine_errors_inside():
            groups = grouped(list(pasts), self._engine, resources.limits.step_bytes)
        answers: dict[Job, Answer | SemiOpenError] = {}
        with resources.in_hand.holding(held_bytes):
            if tokens:
                resources.meter.spend(tokens)
            try:
                # A group at a time, so its states are within the cache's limit before the next.
                for group in groups:
                    resources.scheduler.run(group)
                    for job in group:
                        answers[job] = self._answer(job, pasts[job])
            finally:
                # One that failed is charged: a client can make a layer fail at its last token, and
                # the host can time the rest.
                unused = sum(job.tokens.ids.size for job in pasts if not job.has_run)
                resources.meter.settle(tokens, unused)
            yield answers

    def _answer(self, job: Job, past: Past | None) -> Answer | SemiOpenError:
        outcome, job.outcome = job.outcome, None
        if not isinstance(outcome, tuple):
            return _told(outcome)
        output, state = outcome
        return output, self._states.add(self, state, job.dtype, past) if state else None

    def _checked_piece(self, step: Step, tokens: Tokens) -> int:
        piece = self._largest_piece(step, tokens)
        if step.keep:
            self._check_room_for_state(step, piece)
        return piece

    def _largest_piece(self, step: Step, tokens: Tokens) -> int:
        """How many of each row's tokens to compute at a time: all of them, where they fit."""
        piece, allowed = step.length, self._resources.limits.step_bytes
        while (needed := self._engine.memory_needed(step, piece)) > allowed:
            if piece <= _LEAST_PIECE or not self._engine.can_split(step, tokens):
                raise EnclaveError(
                    f"This call would need about {needed >> 20:,} MiB, "
                    f"and the enclave allows {allowed >> 20:,}.",
                    "Use fewer or shorter sequences, or raise --step-mib of "
                    "`semiopen enclave serve`.",
                )
            piece = 1 << (piece - 1).bit_length() - 1  # The next power of two below it.
        return piece

    def _check_room_for_state(self, step: Step, piece: int) -> None:
        allowed = self._resources.limits.cache_bytes
        if self._engine.memory_needed(step, piece) <= allowed:  # That counts the state too.
            return
        size = step.batch * self._resources.cache_bytes_per_row(step.dtype, step.total_length)
        if size > allowed:
            raise EnclaveError(
                f"This batch's cache of {size:,} bytes is past the enclave's limit of {allowed:,}.",
                "Use fewer or shorter sequences, or raise --cache-mib of `semiopen enclave serve`.",
            )

    def _checked_tokens(self, step: Step, body: bytearray) -> Tokens:
        ids, positions, attended = decode_tokens(step, body)
        self._check_ids(ids)
        # OPT gives padding the position -1.
        if positions is not None and (positions.min() < -1 or positions.max() >= MAX_LENGTH):
            raise EnclaveError(f"A position is outside the range -1 to {MAX_LENGTH - 1:,}.")
        return Tokens(ids, positions, attended)

    def _are_known(self, ids: Ints) -> bool:
        return bool(ids.min() >= 0 and ids.max() < self._engine.vocabulary)

    def _check_ids(self, ids: Ints) -> None:
        if not self._are_known(ids):
            raise EnclaveError(
                f"A token id is outside the vocabulary of {self._engine.vocabulary:,}.",
                "Use the package's own tokenizer.",
            )

    def _checked_past(self, past: Past, batch: int, dtype: Dtype) -> State:
        state, length, filled_in = self._states.get(self, past.state)
        rows = state.shape[0]
        if len(past.rows) != batch or max(past.rows) >= rows or past.length > length:
            raise EnclaveError("The step continues rows or tokens that its cache does not have.")
        if past.length < length and not state.is_croppable:
            raise EnclaveError(
                "The sealed layers' state cannot be cut back.", "Send the earlier tokens again."
            )
        if filled_in != dtype:
            raise EnclaveError(
                f"The cache was filled in {filled_in} and cannot continue in {dtype}.",
                "Start a new cache.",
            )
        return state
