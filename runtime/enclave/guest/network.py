"""Giving the VM its fixed address. There is no DHCP or DNS, through which the host would speak."""

import fcntl
import socket
import struct

from semiopen.formats.errors import EnclaveError
from semiopen.formats.image.channel import GATEWAY_ADDRESS, GUEST_ADDRESS, NETMASK
from semiopen.runtime.enclave.guest.system import await_device

# From linux/sockios.h, linux/if.h and linux/route.h.
_ADD_ROUTE, _SET_FLAGS, _SET_ADDRESS, _SET_NETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_UP, _THROUGH_GATEWAY = 0x1, 0x2
_INTERFACE_REQUEST = struct.Struct("16s24s")  # struct ifreq
_ROUTE = struct.Struct("8x16s16s16sH62x")  # struct rtentry: destination, gateway, mask and flags.


def join_network() -> None:
    device = await_device("sys/class/net/eth*")
    if device is None:
        raise EnclaveError("The VM has no virtio network device.")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for request, value in (
            (_SET_ADDRESS, _address(GUEST_ADDRESS)),
            (_SET_NETMASK, _address(NETMASK)),
            (_SET_FLAGS, struct.pack("H", _UP)),
        ):
            fcntl.ioctl(control, request, _INTERFACE_REQUEST.pack(device.name.encode(), value))
        # QEMU keeps the address of a client on another machine, so replies need a default route.
        anywhere, gateway = _address("0.0.0.0"), _address(GATEWAY_ADDRESS)  # noqa: S104
        fcntl.ioctl(
            control, _ADD_ROUTE, _ROUTE.pack(anywhere, gateway, anywhere, _UP | _THROUGH_GATEWAY)
        )


def _address(text: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(text))
