"""The host's addresses that lead into the VM."""

import socket

from semiopen.formats.errors import EnclaveError
from semiopen.formats.wire.connection_file import join_address, parse_address


def resolve(address: str) -> tuple[str, int]:
    target = parse_address(address)
    if isinstance(target, str):
        raise EnclaveError(f"QEMU cannot forward {address} to a VM.", "Write HOST:PORT.")
    try:
        return socket.gethostbyname(target[0]), target[1]
    except OSError:
        raise EnclaveError(f"{target[0]} has no IPv4 address, which QEMU needs.") from None


def try_out(place: tuple[str, int]) -> tuple[str, int]:
    """Raise unless QEMU could listen there. A free port takes the place of 0."""
    try:
        with socket.create_server(place) as trial:
            return place[0], trial.getsockname()[1]
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise EnclaveError(f"Cannot listen on {join_address(*place)}: {reason}.") from None
