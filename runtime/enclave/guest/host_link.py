"""The guest's end of the channel, through which the launcher carries its requests for the key."""

import contextlib
import io
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable

from semiopen.formats.errors import GrantError, SemiOpenError
from semiopen.formats.image.channel import (
    Errand,
    GuestMessage,
    HostMessage,
    as_line,
    read_message,
)
from semiopen.runtime.enclave.guest.system import await_device

_log = logging.getLogger("semiopen.enclave")

_STATEMENT_SECONDS = 20


def open_channel() -> int | None:
    port = await_device("dev/vport*")
    return None if port is None else os.open(port, os.O_RDWR)


class HostLink:
    """`on_stop` is called once, when the host asks for a stop, goes away or talks nonsense."""

    def __init__(self, descriptor: int, first: GuestMessage, on_stop: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_stop: Callable[[], None] | None = on_stop
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[HostMessage]] = {}
        # Until the host has connected, a write waits, whereas a read would say that it had gone.
        self.send(first)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: GuestMessage) -> None:
        rest = memoryview(as_line(message))
        with self._sending:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def ask(self, errand: Errand, body: bytes, seconds: float | None = None) -> bytes:
        number = next(self._numbers)
        replies = self._waiting[number] = queue.SimpleQueue()
        try:
            self.send(GuestMessage(kind=errand, number=number, body=body))
            reply = replies.get(timeout=seconds)
        except queue.Empty:
            raise GrantError("The launcher did not answer.") from None
        finally:
            del self._waiting[number]
        if reply.problem is not None:
            raise reply.problem.to_error()
        return reply.body

    def _listen(self) -> None:
        channel = io.BufferedReader(io.FileIO(self._descriptor, closefd=False))
        try:
            while (message := read_message(channel, HostMessage)) is not None:
                if message.kind == "stop":
                    self._stop()
                    continue
                # At most one reply for each errand, so that the host cannot fill the memory.
                with contextlib.suppress(KeyError):
                    if (replies := self._waiting[message.number]).empty():
                        replies.put(message)
        except (SemiOpenError, OSError) as error:
            _log.error("%s", error)
        self._stop()

    def _stop(self) -> None:
        on_stop, self._on_stop = self._on_stop, None
        if on_stop is not None:
            on_stop()


class HostGrantSource:
    """The launcher runs the real source, so the VM needs no route out, proxy or certificates."""

    def __init__(self, link: HostLink, is_manual: bool) -> None:
        self._link = link
        self.is_manual = is_manual

    def challenge(self) -> bytes:
        return self._link.ask("challenge", b"")

    def exchange(self, request: bytes) -> bytes:
        return self._link.ask("exchange", request)

    def report(self, statement: bytes) -> None:
        self._link.ask("report", statement, _STATEMENT_SECONDS)
