"""The one place where http.client lets a caller see a socket before it is used."""

import http.client
import socket
from collections.abc import Callable


def connect_through(
    connection: http.client.HTTPConnection, connect: Callable[..., socket.socket]
) -> None:
    """`connect` then stands for `socket.create_connection`, ahead of any tunnel or handshake."""
    connection._create_connection = connect  # type: ignore[attr-defined]
