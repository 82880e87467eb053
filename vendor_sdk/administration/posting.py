"""One HTTP request that ends by a deadline, however slowly the other side sends."""

import contextlib
import http.client
import socket
import ssl
import threading
import time
import urllib.request
from typing import Any

from semiopen.vendor_sdk.compat.http_client import connect_through


class TooLongError(Exception):
    pass


def post(
    request: urllib.request.Request, tls: ssl.SSLContext | None, max_bytes: int, deadline: float
) -> tuple[int, bytes]:
    """Returns any status, and so follows no redirect. `deadline` is by `time.monotonic`."""
    data = bytearray()
    with contextlib.ExitStack() as stack:
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.UnknownHandler())
        opener.add_handler(_CutOff(tls, deadline, stack))
        try:
            with opener.open(request, timeout=_seconds_until(deadline)) as response:
                while len(data) <= max_bytes and (piece := response.read1(1 << 16)):
                    data += piece
        finally:
            _seconds_until(deadline)  # A cut looks like any other end of the answer.
    if len(data) > max_bytes and response.status == 200:
        raise TooLongError
    return response.status, bytes(data)


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class _CutOff(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """A socket's timeout starts anew with each byte, so a timer shuts the connection down."""

    def __init__(
        self, tls: ssl.SSLContext | None, deadline: float, stack: contextlib.ExitStack
    ) -> None:
        urllib.request.AbstractHTTPHandler.__init__(self)
        self._tls, self._deadline, self._stack = tls, deadline, stack

    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open(req, http.client.HTTPConnection)

    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open(req, http.client.HTTPSConnection, context=self._tls)

    def _open(
        self, request: urllib.request.Request, kind: Any, **options: Any
    ) -> http.client.HTTPResponse:
        def connection(*args: Any, **kwargs: Any) -> Any:
            connect_through(made := kind(*args, **kwargs), self._connect)
            return made

        return self.do_open(connection, request, **options)

    def _connect(self, *args: Any) -> socket.socket:
        connected = socket.create_connection(*args)
        handle = self._stack.enter_context(connected.dup())  # TLS takes the first one over.
        timer = threading.Timer(self._deadline - time.monotonic(), _shut_down, [handle])
        timer.start()
        self._stack.callback(timer.join)
        self._stack.callback(timer.cancel)
        return connected


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
