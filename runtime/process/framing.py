"""Sending and receiving one frame: two lengths, a JSON header and a body."""

import socket
import struct
import time

from semiopen.formats.documents import Record
from semiopen.formats.errors import FormatError
from semiopen.formats.wire.frames import MAX_HEADER_BYTES

_PREFIX = struct.Struct(">IQ")


def send_frame(peer: socket.socket, header: Record, body: bytes | memoryview = b"") -> None:
    text = header.to_bytes()
    head = _PREFIX.pack(len(text), len(body)) + text
    if len(body) < 1 << 16:  # One write, so that a decoding step wakes the peer once.
        peer.sendall(head + body)
    else:
        peer.sendall(head)
        peer.sendall(body)


def receive_frame(
    peer: socket.socket, max_body_bytes: int, seconds: float | None = None, may_idle: bool = False
) -> tuple[bytes, bytearray]:
    """The next frame's header and body. Raises ConnectionError when the peer has gone.

    The whole frame must come within `seconds`, counted from its first byte if the peer `may_idle`.
    """
    prefix = bytearray(_PREFIX.size)
    rest = memoryview(prefix)
    if may_idle:
        peer.settimeout(None)
        rest = rest[peer.recv_into(rest) :]
    deadline = None if seconds is None else time.monotonic() + seconds
    _fill(peer, rest, deadline)
    header_bytes, body_bytes = _PREFIX.unpack(prefix)
    if header_bytes > MAX_HEADER_BYTES or body_bytes > max_body_bytes:
        raise FormatError(
            f"A frame is past the limit of {MAX_HEADER_BYTES:,} bytes of header "
            f"and {max_body_bytes:,} of body."
        )
    header, body = bytearray(header_bytes), bytearray(body_bytes)
    for part in (header, body):
        _fill(peer, memoryview(part), deadline)
    return bytes(header), body


def _fill(peer: socket.socket, rest: memoryview, deadline: float | None) -> None:
    while len(rest):
        if deadline is not None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("The peer is too slow.")
            peer.settimeout(left)
        count = peer.recv_into(rest)
        if count == 0:
            raise ConnectionResetError("The peer closed the connection.")
        rest = rest[count:]
