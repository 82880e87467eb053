"""Calls to an enclave from any thread or fork, across lost connections."""

import os
import threading
import time
import weakref
from collections import deque
from typing import Any, Protocol, Self

from semiopen.formats.errors import EnclaveError
from semiopen.formats.frames import DTYPE_BYTES, MAX_RELEASES, Dtype, Past, Step, encode_tokens
from semiopen.runtime.connection import Connection, Endpoint, Expectation
from semiopen.runtime.enclave.engine import Tokens

_RETRY_PAUSES = (0.0, 0.2, 1.0)


class Boundary(Protocol):
    """The sealed layers, as the stitched model sees them."""

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        """The output [batch, length, width] and, if `keep`, a handle to the new state."""

    def release(self, state: str) -> None:
        """Let a state go. Called from finalizers, so it must never block."""


class Locator(Protocol):
    def endpoints(self) -> list[Endpoint]: ...


def make_step(
    tokens: Tokens, dtype: Dtype, past: Past | None, keep: bool, release: list[str]
) -> tuple[Step, bytes]:
    fields = {
        "dtype": dtype,
        "batch": tokens.ids.shape[0],
        "length": tokens.ids.shape[1],
        "has_positions": tokens.positions is not None,
        "has_padding": tokens.attended is not None,
        "past": past,
        "keep": keep,
        "release": release,
    }
    step = Step.from_fields(fields, "This call to the enclave")
    return step, encode_tokens(tokens.ids, tokens.positions, tokens.attended)


class EnclaveClient:
    def __init__(self, locator: Locator, expected: Expectation) -> None:
        self.locator = locator
        self._expected = expected
        self._reset()
        _clients.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._released: deque[str] = deque()

    def connect(self) -> None:
        with self._lock:
            try:
                self._connected()
            except OSError as error:
                raise _unreachable(error) from error

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        output_bytes = tokens.ids.size * width * DTYPE_BYTES[dtype]
        with self._lock:
            count = min(len(self._released), MAX_RELEASES)
            release = [self._released.popleft() for _ in range(count)]
            step, body = make_step(tokens, dtype, past, keep, release)
            for pause in (*_RETRY_PAUSES, None):
                try:
                    reply, output = self._connected().step(step, body, output_bytes)
                    break
                except BaseException as error:
                    # After Ctrl-C too: the unread reply would be taken for the next one's.
                    self._disconnect()
                    if not isinstance(error, OSError):
                        raise
                    if pause is None:
                        raise _unreachable(error) from error
                    time.sleep(pause)
        if reply.problem:
            raise reply.problem.to_error()
        if len(output) != output_bytes or keep != (reply.state is not None):
            raise EnclaveError("The enclave's reply does not fit the call.")
        return output, reply.state

    def release(self, state: str) -> None:
        self._released.append(state)

    def _connected(self) -> Connection:
        if self._connection is None:
            (endpoint,) = self.locator.endpoints()
            self._connection = Connection(endpoint, self._expected)
            self._close = weakref.finalize(self, self._connection.close)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._close()
            self._connection = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _unreachable(error: OSError) -> EnclaveError:
    return EnclaveError(f"The enclave cannot be reached: {error.strerror or error}.")


_clients: "weakref.WeakSet[EnclaveClient]" = weakref.WeakSet()


def _forget_connections() -> None:
    """Two processes cannot share a TLS stream, and a lock may have been held at the fork."""
    for client in _clients:
        client._disconnect()
        client._reset()


os.register_at_fork(after_in_child=_forget_connections)
