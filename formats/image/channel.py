"""What a guest and its launcher say to each other, a line of JSON at a time.

docs/spec/guest.md specifies it. Nothing here is secret, and neither side trusts the other.
"""

from typing import BinaryIO, Literal, TypeVar

from semiopen.formats.documents import Base64, Count, Document
from semiopen.formats.errors import FormatError
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Evidence
from semiopen.formats.wire.problems import Problem

# The guest's one network, on which it only listens. These are the addresses that QEMU expects.
GUEST_ADDRESS, GATEWAY_ADDRESS, NETMASK = "10.0.2.15", "10.0.2.2", "255.255.255.0"
ENCLAVE_PORT, METRICS_PORT = 8751, 8752

_MAX_LINE_BYTES = 2 * MAX_MESSAGE_BYTES

Errand = Literal["challenge", "exchange", "report"]  # The methods of a grant source.


class GuestMessage(Document):
    """`started` has evidence or the reason for none, and `ended` has the cause of a failure."""

    FORMAT = "semiopen.guest-message"

    kind: Literal["started", "ready", "ended"] | Errand
    number: Count = 0  # Of an errand, for its reply to name.
    body: Base64 = b""
    evidence: Evidence | None = None
    problem: Problem | None = None


class HostMessage(Document):
    FORMAT = "semiopen.host-message"

    kind: Literal["reply", "stop"]
    number: Count = 0
    body: Base64 = b""
    problem: Problem | None = None


_Message = TypeVar("_Message", GuestMessage, HostMessage)


def as_line(message: GuestMessage | HostMessage) -> bytes:
    return message.to_bytes() + b"\n"


def read_message(channel: BinaryIO, kind: type[_Message]) -> _Message | None:
    """None once the other side has gone."""
    line = channel.readline(_MAX_LINE_BYTES)
    if line.endswith(b"\n"):
        return kind.parse(line, "A message between the VM and its host")
    if len(line) == _MAX_LINE_BYTES:
        raise FormatError(
            f"A message between the VM and its host is over {_MAX_LINE_BYTES:,} bytes."
        )
    return None
