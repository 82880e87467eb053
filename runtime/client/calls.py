"""Calls to an enclave from any thread or fork, across lost connections."""

import contextlib
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol, Self

from semiopen.formats.errors import (
    EnclaveError,
    LicenseError,
    SemiOpenError,
    SemiOpenWarning,
)
from semiopen.formats.wire.frames import (
    DTYPE_BYTES,
    MAX_CALL_TOKENS,
    MAX_RELEASES,
    Dtype,
    Past,
    RaggedStep,
    Reply,
    Status,
    Step,
    Tokens,
)
from semiopen.runtime.client.connection import (
    Connection,
    Locator,
    UnreachableError,
    connect_to_first,
)
from semiopen.runtime.client.steps import (
    Continuation,
    Continued,
    make_ragged_step,
    make_step,
    read_continued,
    within_limits,
)

_RETRY_SECONDS = 0.25
_MAX_DROPS = 3


class Boundary(Protocol):
    """The sealed layers, as the stitched model sees them."""

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        """The output [batch, length, width] and, if `keep`, a handle to the new state."""

    def release(self, state: str) -> None:
        """Let a state go. Called from finalizers, so it must never block."""


class EnclaveClient:
    def __init__(self, locator: Locator, *, waits: bool = True) -> None:
        """If it `waits`, a call outlasts a restart of the enclave."""
        self.locator = locator
        self.connection_count = 0
        self.protocol = 0  # That of the newest connection.
        self._waits = waits
        self._notices: dict[str, str] = {}
        self._reset()
        _clients.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._released: deque[str] = deque()

    def connect(self) -> None:
        with self._lock:
            self._connected()

    def close(self) -> None:
        """Hand back what the enclave holds. A later call connects again."""
        with self._lock:
            self._disconnect()
            self.locator.stop()

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        output_bytes = tokens.ids.size * width * DTYPE_BYTES[dtype]
        with self._lock:
            release = self._take_releases()
            reply, output = self._send(*make_step(tokens, dtype, past, keep, release), output_bytes)
            self._warn_of(reply.notices)
        if reply.problem:
            raise reply.problem.to_error()
        if len(output) != output_bytes or keep != (reply.state is not None):
            raise EnclaveError("The enclave's reply does not fit the call.")
        return output, reply.state

    def continue_each(
        self, sequences: Sequence[Continuation], dtype: Dtype, width: int
    ) -> list[Continued | SemiOpenError]:
        """A refusal of one sequence is returned in its place, and does not hold up the others.

        One by the licence stands for all that follow too, which are not sent. It raises if the
        enclave cannot be reached, and then keeps no state.
        """
        results: list[Continued | SemiOpenError] = []
        try:
            for part in within_limits(sequences):
                with self._lock:
                    self._continue_part(part, dtype, width, results)
                if isinstance(last := results[-1], LicenseError):
                    return results + [last] * (len(sequences) - len(results))
        except BaseException:
            self._released.extend(each.state for each in results if isinstance(each, Continued))
            raise
        return results

    def _continue_part(
        self,
        part: list[Continuation],
        dtype: Dtype,
        width: int,
        results: list[Continued | SemiOpenError],
    ) -> None:
        token_bytes = width * DTYPE_BYTES[dtype]

        def call(step: Step | RaggedStep, body: bytes, sent: list[Continuation]) -> bool:
            sizes = [len(each.ids) * token_bytes for each in sent]
            reply, output = self._send(step, body, sum(sizes))
            if isinstance(step, RaggedStep) and not self._connected().takes_ragged_steps:
                return False  # It has just connected, so the releases were of states that are gone.
            results.extend(read_continued(reply, output, sizes))
            self._warn_of(reply.notices)
            return True

        if not 0 < len(part[0].ids) <= MAX_CALL_TOKENS:
            results.append(EnclaveError(f"A sequence must add 1 to {MAX_CALL_TOKENS:,} tokens."))
            return
        is_older = self._connection is not None and not self._connection.takes_ragged_steps
        if is_older or not call(*make_ragged_step(part, dtype, self._take_releases()), part):
            for each in part:
                tokens = Tokens(each.ids[None], None, None)
                call(*make_step(tokens, dtype, each.past, True, self._take_releases()), [each])
                if isinstance(results[-1], LicenseError):
                    return

    def _take_releases(self) -> list[str]:
        return [self._released.popleft() for _ in range(min(len(self._released), MAX_RELEASES))]

    def release(self, state: str) -> None:
        self._released.append(state)

    def status(self) -> Status:
        """Asked on another connection, so that it waits for no step."""
        endpoints = self.locator.endpoints(is_check=True)
        try:
            with contextlib.closing(connect_to_first(endpoints)) as connection:
                status = connection.welcome.status
        except UnreachableError as error:
            self._blame_any_lease(error)
            raise
        if status is None:
            raise EnclaveError("The enclave sent no status.")
        self._warn_of(status.notices)
        return status

    def check_on_connection(self) -> None:
        """From another thread. Raises if the enclave that has the step in hand is silent."""
        if (connection := self._connection) is not None:
            try:
                connect_to_first([connection.endpoint]).close()
            except SemiOpenError as error:  # A refusal is a sign of life.
                if isinstance(error, UnreachableError):
                    raise

    def interrupt(self, reason: SemiOpenError) -> None:
        """From another thread. The step that is waiting for its reply raises `reason`."""
        if (connection := self._connection) is not None:
            connection.interrupt(reason)

    def _send(
        self, step: Step | RaggedStep, body: bytes, output_bytes: int
    ) -> tuple[Reply, bytearray]:
        give_up, drops = math.inf, 0
        while True:
            try:
                return self._connected().step(step, body, output_bytes)
            except BaseException as error:
                broken_for = self._connection.broken_for if self._connection else None
                # After Ctrl-C too: the unread reply would be taken for the next one's.
                self._disconnect()
                if not isinstance(error, OSError | UnreachableError):
                    raise
                if broken_for is not None:
                    raise broken_for from None
                drops += isinstance(error, OSError)
                if drops > _MAX_DROPS:  # Each try may be counted against the licence.
                    raise EnclaveError("The enclave keeps dropping this call.") from error
                give_up = min(give_up, time.monotonic() + self.locator.reconnect_seconds)
                if isinstance(error, UnreachableError):
                    self._blame_any_lease(error)
                    if not self._waits or time.monotonic() > give_up:
                        raise
                    time.sleep(_RETRY_SECONDS)

    def _blame_any_lease(self, error: UnreachableError) -> None:
        if said := self._notices.get("lease_time"):
            raise LicenseError(
                "The enclave has gone, after warning that its lease was ending.", f"It said: {said}"
            ) from error

    def _warn_of(self, notices: dict[str, str]) -> None:
        """Once for each kind, and again only if it has cleared in between."""
        before, self._notices = self._notices, notices
        for kind in notices.keys() - before.keys():
            warnings.warn(notices[kind], SemiOpenWarning, stacklevel=1)

    def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = connect_to_first(self.locator.endpoints())
            self.connection_count += 1
            self.protocol = self._connection.protocol
            self._close = weakref.finalize(self, self._connection.close)
            self._warn_of(self._connection.welcome.notices)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._close()
            self._connection = None

    def start_afresh(self) -> None:
        """In a forked process: it cannot share a TLS stream, and a lock may have been held."""
        self._disconnect()
        self._reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


_clients: "weakref.WeakSet[EnclaveClient]" = weakref.WeakSet()


def _forget_connections() -> None:
    for client in _clients:
        client.start_afresh()


os.register_at_fork(after_in_child=_forget_connections)
