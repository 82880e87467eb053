"""A deadline and a cap for the broker's connections, from the moment each is accepted.

uvicorn waits for ever for a request, and does not see a connection until its TLS handshake is
done, so stalled peers could use up every descriptor.
"""

import asyncio
import contextlib
import ssl
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

_REQUEST_SECONDS = 10
_MAX_CONNECTIONS = 512


class _Gate(asyncio.Protocol):
    """Does any handshake itself, and passes the rest on to uvicorn."""

    tls: ClassVar[ssl.SSLContext | None]
    open_gates: ClassVar[dict["_Gate", None]]  # Oldest first.

    def __init__(self, **uvicorn_state: Any) -> None:
        self._http = H11Protocol(**uvicorn_state)
        self._early: bytearray | None = bytearray()  # What came with the handshake's last bytes.

    def connection_made(self, transport: Any) -> None:
        self._socket = transport
        self._timer = self._http.loop.call_later(_REQUEST_SECONDS, self._expire)
        self.open_gates[self] = None
        if len(self.open_gates) > _MAX_CONNECTIONS:
            next(gate for gate in self.open_gates if not gate._is_being_answered())._drop()
        if self.tls is None:
            self._admit(transport)
        elif self in self.open_gates:
            transport.pause_reading()
            self._handshake = asyncio.create_task(self._shake_hands(self.tls))

    async def _shake_hands(self, tls: ssl.SSLContext) -> None:
        secured = None
        if not self._socket.is_closing():
            with contextlib.suppress(OSError):
                secured = await self._http.loop.start_tls(self._socket, self, tls, server_side=True)
        if secured is None or self not in self.open_gates:
            self._drop()
        else:
            self._admit(secured)

    def _admit(self, transport: Any) -> None:
        early, self._early = self._early, None
        self._http.connection_made(transport)
        if early:
            self._http.data_received(bytes(early))

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self._http.data_received(data)
        else:
            self._early += data

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop()
        if self._early is None:
            self._http.connection_lost(exc)

    def _is_being_answered(self) -> bool:
        cycle = self._http.cycle
        return cycle is not None and not cycle.more_body and not cycle.response_complete

    def _expire(self) -> None:
        if self._is_being_answered():
            self._timer = self._http.loop.call_later(_REQUEST_SECONDS, self._expire)
        else:
            self._drop()

    def _drop(self) -> None:
        self._timer.cancel()
        self.open_gates.pop(self, None)
        self._socket.abort()


def gate_class(tls: ssl.SSLContext | None) -> type[asyncio.Protocol]:
    return type("Gate", (_Gate,), {"tls": tls, "open_gates": {}})
