"""A tiny EFI program that shows that it has been run, in the forms that a firmware may load."""

import struct
from uuid import UUID

from semiopen.vendor_sdk.measuring.ovmf import uefi_text

MARK = 0x5E31_09E4_5E31_09E4  # The probe puts this in RAX, and then spins.

_CODE = b"\x48\xb8" + MARK.to_bytes(8, "little") + b"\xeb\xfe"  # mov rax, MARK; jmp $
_BLOCK_BYTES = 512
_X86_64 = 0x8664
_APPLICATION, _DRIVER = 10, 11
_GLOBAL_VARIABLES = UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c").bytes_le
_BESIDE_THE_KERNEL = UUID("1428f772-b64a-441e-b8c3-9ebdd7f893c7").bytes_le  # A file system.


def application() -> bytes:
    return _program(_APPLICATION)


def option_rom() -> bytes:
    """A PCI card's ROM: a block of headers, and then the probe as a driver."""
    driver = _program(_DRIVER)
    blocks, pci_header_at, efi_code, last_image = 1 + len(driver) // _BLOCK_BYTES, 28, 3, 0x80
    headers = struct.pack(
        "<HHIHH10xHH2x", 0xAA55, blocks, 0xEF1, _DRIVER, _X86_64, _BLOCK_BYTES, pci_header_at
    ) + struct.pack("<4s6xH4xH2xBB", b"PCIR", 24, blocks, efi_code, last_image)
    # OVMF takes a ROM of the smallest size, 2 KiB, for no ROM.
    return (headers.ljust(_BLOCK_BYTES, b"\0") + driver).ljust(8192, b"\0")


def boot_variables(file_name: str) -> bytes:
    """OVMF's file of variables, whose one boot option is this file beside the kernel."""
    name = uefi_text(file_name)
    # Each step of a device path starts with its type, its subtype and its size.
    path = struct.pack("<BBH16sBBH", 4, 3, 20, _BESIDE_THE_KERNEL, 4, 4, 4 + len(name))
    path += name + struct.pack("<BBH", 0x7F, 0xFF, 4)
    is_active, is_stored_and_visible = 1, 7
    option = struct.pack("<IH", is_active, len(path)) + name + path
    variables = {uefi_text("Boot0100"): option, uefi_text("BootOrder"): struct.pack("<H", 0x100)}
    return b"".join(
        struct.pack(f"<I{len(key)}s16s", len(key), key, _GLOBAL_VARIABLES)
        + struct.pack(f"<II{len(value)}s", is_stored_and_visible, len(value), value)
        for key, value in variables.items()
    )


def _program(subsystem: int) -> bytes:
    """A PE32+ file with one section, which is loaded one page in and may lie at any address."""
    page, block = 4096, _BLOCK_BYTES
    headers = b"".join(
        [
            struct.pack("<2s58xI", b"MZ", 64),
            # The machine, the count of sections, the next header's size, and "executable".
            struct.pack("<4sHH12xHH", b"PE", _X86_64, 1, 240, 0x22),
            # The entry point, the two alignments, and the sizes of the image and of its headers.
            struct.pack("<H14xI12xII16xII4x", 0x20B, page, page, block, 2 * page, block),
            # "Needs no writable code", and 16 empty directories.
            struct.pack("<HH36xI128x", subsystem, 0x100, 16),
            # The section's size and place in memory and in the file, and "readable code".
            struct.pack("<8sIIII12xI", b".text", block, page, block, block, 0x6000_0020),
        ]
    )
    return headers.ljust(block, b"\0") + _CODE.ljust(block, b"\0")
