"""A deadline and a cap for the broker's connections, from the moment each is accepted.

uvicorn waits for ever for a request, and does not see a connection until its TLS handshake is
done, so stalled peers could use up every descriptor.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import MutableMapping
from typing import Any, ClassVar

from semiopen.vendor_sdk.compat.uvicorn import HttpConnection

_REQUEST_SECONDS = 10
_MAX_CONNECTIONS = 512
_SPARED_UNTIL = "semiopen.spared_until"


def spare(scope: MutableMapping[str, Any], seconds: float) -> None:
    """Give an authenticated request longer, for its body and for its answer to be read."""
    scope[_SPARED_UNTIL] = time.monotonic() + seconds


class _Gate(asyncio.Protocol):
    """Does any handshake itself, and passes the rest on to uvicorn."""

    tls: ClassVar[ssl.SSLContext | None]
    open_gates: ClassVar[dict["_Gate", None]]  # Oldest first.

    def __init__(self, **uvicorn_state: Any) -> None:
        self.http = HttpConnection(**uvicorn_state)
        self._loop = asyncio.get_running_loop()
        self._early: bytearray | None = bytearray()  # What came with the handshake's last bytes.

    def connection_made(self, transport: Any) -> None:
        self._socket = transport
        self._timer = self._loop.call_later(_REQUEST_SECONDS, self._expire)
        self.open_gates[self] = None
        if len(self.open_gates) > _MAX_CONNECTIONS:
            next(gate for gate in self.open_gates if not gate.may_stay()).drop()
        if self.tls is None:
            self._admit(transport)
        elif self in self.open_gates:
            transport.pause_reading()
            self._handshake = asyncio.create_task(self._shake_hands(self.tls))

    async def _shake_hands(self, tls: ssl.SSLContext) -> None:
        secured = None
        if not self._socket.is_closing():
            with contextlib.suppress(OSError):
                secured = await self._loop.start_tls(self._socket, self, tls, server_side=True)
        if secured is None or self not in self.open_gates:
            self.drop()
        else:
            self._admit(secured)

    def _admit(self, transport: Any) -> None:
        early, self._early = self._early, None
        self.http.connection_made(transport)
        if early:
            self.http.data_received(bytes(early))

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self.http.data_received(data)
        else:
            self._early += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.drop()
        if self._early is None:
            self.http.connection_lost(exc)

    def may_stay(self) -> bool:
        is_spared = time.monotonic() < self.http.request_scope().get(_SPARED_UNTIL, 0)
        return is_spared or self.http.is_being_answered()

    def _expire(self) -> None:
        if self.may_stay():
            self._timer = self._loop.call_later(_REQUEST_SECONDS, self._expire)
        else:
            self.drop()

    def drop(self) -> None:
        self._timer.cancel()
        self.open_gates.pop(self, None)
        self._socket.abort()


def gate_class(tls: ssl.SSLContext | None) -> type[asyncio.Protocol]:
    return type("Gate", (_Gate,), {"tls": tls, "open_gates": {}})
