"""Cutting out of OVMF's AmdSev build the ways in which a host can run code that is not measured.

That build checks the kernel, the initrd and the command line, and nothing else that it runs.
The edit changes no instruction: it deletes whole drivers, and spoils two file names.
"""

import lzma
import re
from uuid import UUID

from semiopen.formats.errors import FormatError
from semiopen.vendor_sdk.measuring.ovmf import Drivers, unpack_drivers

_DELETED_DRIVERS = (
    # PciBusDxe runs a card's option ROM, and every disk and keyboard is reached through it.
    # Linux finds and sets up the PCI devices by itself.
    "93b80004-9fb3-11d4-9a3a-0090273fc14d",
    # FvbServicesRuntimeDxe reads variables from the host's flash, and they can name a program.
    "733cbac2-b23f-4b92-bc8e-fb01ce5907b7",
)
# The host may offer files of any name beside the kernel. The firmware runs the first of these
# in the kernel's place, and the second if the kernel fails to start.
_SPOILED_NAMES = ("shim", "\\EFI\\BOOT\\BOOTX64.EFI")
# The host's names are widened from bytes, so none can hold this character.
_OUT_OF_REACH = "\N{EMPTY SET}"

_FILE_HEADER_BYTES = 24
_DELETED = 0xE8


def restrict(firmware: bytes) -> bytes:
    """Always the same bytes for one firmware. `require_enforcing` says whether they suffice."""
    drivers = unpack_drivers(firmware)
    if drivers is None:
        raise FormatError(
            "The firmware for SEV-SNP is not a build of OVMF: it holds no compressed drivers.",
            "Use OVMF's AmdSev build (ovmf-amdsev).",
        )
    code = bytearray(drivers.code)
    for guid in _DELETED_DRIVERS:
        # A file's header: its GUID, checksums, type (driver), attributes, size and state (valid).
        header = re.escape(UUID(guid).bytes_le) + rb".\xaa\x07.(...)\xf8"
        for found in re.finditer(header, drivers.code, re.DOTALL):
            body_bytes = int.from_bytes(found[1], "little") - _FILE_HEADER_BYTES
            code[found.end() - 1] = _DELETED
            code[found.end() : found.end() + body_bytes] = bytes(body_bytes)
    for name in _SPOILED_NAMES:
        code = code.replace(_utf16(name), _utf16(name[:-1] + _OUT_OF_REACH))
    return firmware if code == drivers.code else _repacked(firmware, drivers, code)


def _utf16(name: str) -> bytes:
    return f"{name}\0".encode("utf-16-le")


def _repacked(firmware: bytes, drivers: Drivers, code: bytearray) -> bytes:
    """In the old place and padded to the old size, so that no header or address changes."""
    settings = {"id": lzma.FILTER_LZMA1, "preset": 6, "dict_size": 16 << 20}
    packed = bytearray(lzma.compress(code, lzma.FORMAT_ALONE, filters=[settings]))
    packed[5:13] = len(code).to_bytes(8, "little")  # OVMF needs the size, which liblzma leaves out.
    start, stop = drivers.place.start, drivers.place.stop
    if len(packed) > stop - start:
        raise FormatError(
            "The firmware for SEV-SNP has no room for its drivers once they are restricted.",
            "Use the inputs of an image that has been built before.",
        )
    return firmware[:start] + packed.ljust(stop - start, b"\0") + firmware[stop:]
