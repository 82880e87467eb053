"""One client's steps: checking them, and keeping its cached states within a shared budget."""

import secrets
import threading
from collections import OrderedDict

from semiopen.formats.errors import EnclaveError, StateGoneError
from semiopen.formats.frames import MAX_CALL_TOKENS, MAX_LENGTH, Dtype, Past, Step, decode_tokens
from semiopen.runtime.enclave.engine import Engine, State, Tokens

DEFAULT_CACHE_BYTES = 4 << 30


class StateStore:
    """Every client's states, evicted least recently used first."""

    def __init__(self, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._states: OrderedDict[tuple[object, str], tuple[State, Dtype]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, owner: object, handle: str) -> tuple[State, Dtype]:
        with self._lock:
            if (owner, handle) not in self._states:
                raise StateGoneError("The enclave no longer holds this cache.")
            self._states.move_to_end((owner, handle))
            return self._states[owner, handle]

    def add(self, owner: object, state: State, dtype: Dtype) -> str:
        if state.nbytes > self._max_bytes:
            raise EnclaveError(
                f"This batch's cache is past the enclave's limit of {self._max_bytes:,} bytes.",
                "Use fewer or shorter sequences.",
            )
        handle = secrets.token_hex(16)
        with self._lock:
            self._states[owner, handle] = state, dtype
            self._bytes += state.nbytes
            while self._bytes > self._max_bytes:
                self._drop(next(iter(self._states)))
        return handle

    def release(self, owner: object, handles: list[str]) -> None:
        with self._lock:
            for handle in handles:
                self._drop((owner, handle))

    def release_all(self, owner: object) -> None:
        with self._lock:
            for key in [key for key in self._states if key[0] is owner]:
                self._drop(key)

    def _drop(self, key: tuple[object, str]) -> None:
        if entry := self._states.pop(key, None):
            self._bytes -= entry[0].nbytes


class Session:
    def __init__(self, engine: Engine, states: StateStore) -> None:
        self._engine = engine
        self._states = states

    def step(self, step: Step, body: bytearray) -> tuple[memoryview, str | None]:
        """The sealed layers' output, and a handle to the new state if the step asks to keep it."""
        self._states.release(self, step.release)
        tokens = self._checked_tokens(step, body)
        past = self._checked_past(step, step.past) if step.past else None
        try:
            output, state = self._engine.run(tokens, step.dtype, past, step.keep)
        except (IndexError, RuntimeError, ValueError, MemoryError) as error:
            # The engine's own words could quote tokens or weights, so only the type leaves.
            raise EnclaveError(
                f"The sealed layers failed on this input ({type(error).__name__}).",
                "Check that the text fits the model's context and the batch fits in memory.",
            ) from None
        return output, self._states.add(self, state, step.dtype) if state else None

    def close(self) -> None:
        self._states.release_all(self)

    def _checked_tokens(self, step: Step, body: bytearray) -> Tokens:
        if step.batch * step.length > MAX_CALL_TOKENS or step.total_length > MAX_LENGTH:
            raise EnclaveError(
                f"A call may hold {MAX_CALL_TOKENS:,} tokens, and a sequence {MAX_LENGTH:,}."
            )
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
        state, dtype = self._states.get(self, past.state)
        rows, length = state.shape
        if len(past.rows) != step.batch or max(past.rows) >= rows or past.length > length:
            raise EnclaveError("The step continues rows or tokens that its cache does not have.")
        if dtype != step.dtype:
            raise EnclaveError(
                f"The cache was filled in {dtype} and cannot continue in {step.dtype}.",
                "Start a new cache.",
            )
        return state.select(past.rows, past.length)
