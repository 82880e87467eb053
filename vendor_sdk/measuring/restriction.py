"""Cutting out of OVMF the ways in which a host can run code that is not measured.

Even the AmdSev build checks only the kernel, the initrd and the command line, and not the other
things that it runs. The edit changes no instruction: it deletes drivers, and spoils file names.
"""

import lzma

from semiopen.formats.errors import FormatError
from semiopen.vendor_sdk.measuring.ovmf import TPM_DRIVER, Drivers, uefi_text, unpack_drivers

_DELETED_DRIVERS = (
    # PciBusDxe runs a card's option ROM, and every disk and keyboard is reached through it.
    # Linux finds and sets up the PCI devices by itself.
    "93b80004-9fb3-11d4-9a3a-0090273fc14d",
    # FvbServicesRuntimeDxe reads variables from the host's flash, and they can name a program.
    "733cbac2-b23f-4b92-bc8e-fb01ce5907b7",
    # Offered a TPM, which the host would play, Linux measures into that and leaves TDX's RTMR 2
    # empty. Any initrd could then fill the register with the digests of the true one.
    TPM_DRIVER,
)
# The host may offer files of any name beside the kernel. The firmware runs the first of these
# in the kernel's place, and the second if the kernel fails to start. From the third it takes
# variables, which can name any other of those files as a program.
_SPOILED_NAMES = ("shim", "\\EFI\\BOOT\\BOOTX64.EFI", "NvVars")
# The host's names are widened from bytes, so none can hold this character.
_OUT_OF_REACH = "\N{EMPTY SET}"

_DELETED = 0xE8  # A file's state, which is the last byte of its header and in no checksum.


def restrict(firmware: bytes) -> bytes:
    """Always the same bytes for one firmware. `require_enforcing` says whether they suffice."""
    drivers = unpack_drivers(firmware)
    if drivers is None:
        raise FormatError(
            "A firmware is not a whole build of OVMF: its drivers cannot be unpacked.",
            "Fetch the firmware again.",
        )
    code = bytearray(drivers.code)
    for guid in _DELETED_DRIVERS:
        if body := drivers.find(guid):
            code[body.start - 1] = _DELETED
            code[body] = bytes(len(code[body]))
    for name in _SPOILED_NAMES:
        code = code.replace(uefi_text(name), uefi_text(name[:-1] + _OUT_OF_REACH))
    return firmware if code == drivers.code else _repacked(firmware, drivers, code)


def _repacked(firmware: bytes, drivers: Drivers, code: bytearray) -> bytes:
    """In the old place and padded to the old size, so that no header or address changes."""
    settings = {"id": lzma.FILTER_LZMA1, "preset": 6, "dict_size": 16 << 20}
    packed = bytearray(lzma.compress(code, lzma.FORMAT_ALONE, filters=[settings]))
    packed[5:13] = len(code).to_bytes(8, "little")  # OVMF needs the size, which liblzma leaves out.
    start, stop = drivers.place.start, drivers.place.stop
    if len(packed) > stop - start:
        raise FormatError(
            "A firmware has no room for its drivers once they are restricted.",
            "Use the inputs of an image that has been built before.",
        )
    return firmware[:start] + packed.ljust(stop - start, b"\0") + firmware[stop:]
