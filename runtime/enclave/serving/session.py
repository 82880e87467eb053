"""One client's steps: checking them, counting their tokens and having them computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from semiopen.formats.errors import EnclaveError, StateGoneError
from semiopen.formats.wire.frames import (
    DTYPE_BYTES,
    MAX_CALL_TOKENS,
    MAX_LENGTH,
    Dtype,
    Past,
    Step,
    Tokens,
    decode_tokens,
)
from semiopen.runtime.enclave.engines.interface import Engine, State
from semiopen.runtime.enclave.lease.meter import Meter
from semiopen.runtime.enclave.serving.limits import ByteBudget, Limits
from semiopen.runtime.enclave.serving.scheduler import Scheduler
from semiopen.runtime.enclave.serving.states import StateStore
from semiopen.runtime.process.rate_limit import RateLimit

_LEAST_PIECE = 16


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
        step = Step(
            dtype=dtype,
            batch=1,
            length=length,
            has_positions=False,
            has_padding=False,
            past=None,
            keep=True,
            release=[],
        )
        tokens = Tokens(np.zeros((1, length), np.int32), None, None)
        _, state = self.scheduler.run(step, tokens, lambda: None, length)
        return state.nbytes if state else 0


@contextmanager
def _keeping_engine_errors_inside() -> Iterator[None]:
    """The engine's own words could quote tokens or weights, so only the type leaves."""
    try:
        yield
    except (IndexError, RuntimeError, ValueError, MemoryError) as error:
        raise EnclaveError(
            f"The sealed layers failed on this input ({type(error).__name__}).",
            "Check that the text fits the model's context and the batch fits in memory.",
        ) from None


class Session:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._engine = resources.engine
        self._states = resources.states
        self._rate = RateLimit(resources.limits.steps_per_second)

    @contextmanager
    def step(self, step: Step, body: bytearray) -> Iterator[tuple[memoryview, str | None]]:
        """The sealed layers' output, and a handle to the new state if the step asks to keep it.

        The output counts against the enclave's memory until the block ends.
        """
        self._states.release(self, step.release)
        self._check_limits(step)
        tokens = self._checked_tokens(step, body)
        with _keeping_engine_errors_inside():  # An engine may try its layers to size a call.
            piece = self._largest_piece(step, tokens)
        row_bytes = step.length * self._engine.width * DTYPE_BYTES[step.dtype] + step.total_length
        with self._resources.in_hand.holding(step.batch * row_bytes):
            yield self._compute(step, tokens, piece)

    def _compute(self, step: Step, tokens: Tokens, piece: int) -> tuple[memoryview, str | None]:
        past, meter = step.past, self._resources.meter

        def selected() -> State | None:
            return self._checked_past(step, past).select(past.rows, past.length) if past else None

        with _keeping_engine_errors_inside():
            # Every refusal comes before any token is spent.
            if past:
                self._checked_past(step, past)
            if step.keep:
                self._check_room_for_state(step, piece)
            meter.spend(step.batch * step.length)
            try:
                output, state = self._resources.scheduler.run(step, tokens, selected, piece)
            except StateGoneError:  # Evicted as the call waited, so nothing was computed.
                meter.refund(step.batch * step.length)
                raise
        return output, self._states.add(self, state, step.dtype, past) if state else None

    def close(self) -> None:
        self._states.release_all(self)

    def _check_limits(self, step: Step) -> None:
        limits = self._resources.limits
        if not self._rate.admits():
            raise EnclaveError(f"A client may send {limits.steps_per_second:,} steps a second.")
        if step.batch * step.length > MAX_CALL_TOKENS or step.total_length > MAX_LENGTH:
            raise EnclaveError(
                f"A call may hold {MAX_CALL_TOKENS:,} tokens, and a sequence {MAX_LENGTH:,}."
            )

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
        if ids.min() < 0 or ids.max() >= self._engine.vocabulary:
            raise EnclaveError(
                f"A token id is outside the vocabulary of {self._engine.vocabulary:,}.",
                "Use the package's own tokenizer.",
            )
        # OPT gives padding the position -1.
        if positions is not None and (positions.min() < -1 or positions.max() >= MAX_LENGTH):
            raise EnclaveError(f"A position is outside the range -1 to {MAX_LENGTH - 1:,}.")
        return Tokens(ids, positions, attended)

    def _checked_past(self, step: Step, past: Past) -> State:
        state, length, dtype = self._states.get(self, past.state)
        rows = state.shape[0]
        if len(past.rows) != step.batch or max(past.rows) >= rows or past.length > length:
            raise EnclaveError("The step continues rows or tokens that its cache does not have.")
        if past.length < length and not state.is_croppable:
            raise EnclaveError(
                "The sealed layers' state cannot be cut back.", "Send the earlier tokens again."
            )
        if dtype != step.dtype:
            raise EnclaveError(
                f"The cache was filled in {dtype} and cannot continue in {step.dtype}.",
                "Start a new cache.",
            )
        return state
