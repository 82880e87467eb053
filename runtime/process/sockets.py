"""Listening, and keeping strangers from using up the enclave's connections."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from semiopen.formats.errors import EnclaveError
from semiopen.formats.wire.connection_file import join_address, parse_address

_MAX_WAITING = 128


@contextlib.contextmanager
def listening(address: str) -> Iterator[socket.socket]:
    """A bound socket. It refuses connections until `accept_in_background`, so clients move on."""
    target = parse_address(address)
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(target, str):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                _remove_if_abandoned(Path(target))
                listener.bind(target)
                stack.callback(Path(target).unlink, missing_ok=True)
                Path(target).chmod(0o600)
            else:
                family, _, _, _, place = socket.getaddrinfo(*target, type=socket.SOCK_STREAM)[0]
                listener = stack.enter_context(socket.socket(family))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(place)
        except OSError as error:
            raise EnclaveError(f"Cannot listen on {address}: {error.strerror or error}.") from None
        stack.callback(hang_up, listener)  # Wakes the thread in accept.
        yield listener


def _remove_if_abandoned(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()


def address_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{Path(listener.getsockname()).absolute()}"
    return reachable_at(*listener.getsockname()[:2])


def reachable_at(host: str, port: int) -> str:
    """For one who listens on every address, that is this machine's name."""
    return join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)  # noqa: S104


def accept_in_background(listener: socket.socket, attend: Callable[[socket.socket], None]) -> None:
    def accept() -> None:
        while listener.fileno() != -1:
            try:
                threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
                time.sleep(0.05)

    try:
        listener.listen(_MAX_WAITING)
    except OSError as error:
        raise EnclaveError(f"Cannot listen on {address_of(listener)}: {error.strerror}.") from None
    threading.Thread(target=accept, daemon=True).start()


def tune(connection: socket.socket) -> None:
    """Send small frames at once, and notice within a minute a peer that vanished."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE", 20),
            ("TCP_KEEPINTVL", 10),
            ("TCP_KEEPCNT", 3),
            ("TCP_USER_TIMEOUT", 60_000),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def hang_up(connection: socket.socket) -> None:
    """Wake whichever thread is using a socket, and leave the closing to it."""
    with contextlib.suppress(OSError):
        # The base method: SSLSocket's would switch that thread's writes to plaintext.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Lobby:
    """Connections that have proved nothing yet. When it is full, the oldest must leave."""

    def __init__(self) -> None:
        self._waiting: dict[socket.socket, None] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def waiting(self, connection: socket.socket) -> Iterator[None]:
        with self._lock:
            self._waiting[connection] = None
            if len(self._waiting) > _MAX_WAITING:
                oldest = next(iter(self._waiting))
                del self._waiting[oldest]
                hang_up(oldest)
        try:
            yield
        finally:
            with self._lock:
                self._waiting.pop(connection, None)
