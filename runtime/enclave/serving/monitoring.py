"""/health and Prometheus /metrics over plain HTTP. They hold counts, and nothing a client sent."""

import contextlib
import socket
from http.server import BaseHTTPRequestHandler
from typing import Any

from semiopen.runtime.enclave.serving.server import Server
from semiopen.runtime.process.sockets import Lobby


def _metrics(server: Server) -> str:
    status = server.status()
    events = server.events
    unleased = "+Inf" if status.is_unlimited else status.license_tokens_left
    rows = (
        ("tokens_total", status.tokens_used, "Tokens counted since the start."),
        ("steps_total", events["steps"], "Steps computed."),
        ("refused_steps_total", events["refused_steps"], "Steps refused, evicted caches included."),
        ("replays_total", status.replays, "Steps whose cache had gone, and had to be sent again."),
        ("replayed_tokens_total", status.replayed_tokens, "Tokens that those caches had held."),
        ("refused_logins_total", events["refused_logins"], "Logins refused."),
        ("clients", status.clients, "Clients connected."),
        ("cache_bytes", status.cache_bytes, "Keys and values held."),
        ("lease_tokens_left", status.tokens_left, "Tokens left in the lease."),
        ("lease_seconds_left", status.seconds_left, "Seconds left in the lease."),
        ("license_tokens_left", unleased, "Tokens left beyond the lease."),
        ("license_expiry_time_seconds", status.license_expires, "When the licence expires."),
        ("renewal_overdue", int(status.renewal is not None), "1 while a renewal has not come."),
    )
    return "".join(
        f"# HELP semiopen_enclave_{name} {meaning}\n"
        f"# TYPE semiopen_enclave_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"semiopen_enclave_{name} {value}\n"
        for name, value, meaning in rows
        if value is not None
    )


class _Handler(BaseHTTPRequestHandler):
    timeout = 5
    server: Any

    def do_GET(self) -> None:
        route = self.path.partition("?")[0]
        if route == "/metrics":
            self._send(200, _metrics(self.server))
        elif route != "/health":
            self._send(404, "There are /health and /metrics.\n")
        elif (status := self.server.status()).is_out_of_tokens:
            self._send(503, "The lease has no tokens left.\n")
        elif "spent" in status.notices:
            self._send(503, "The lease had too few tokens for the last call.\n")
        else:
            self._send(200, "ok\n")

    def _send(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


class Monitor:
    def __init__(self, server: Server) -> None:
        self._server: Any = server
        self._lobby = Lobby()

    def attend(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, self._lobby.waiting(connection):
            _Handler(connection, ("", 0), self._server)
