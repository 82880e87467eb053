"""A tiny EFI program that shows that it has been run, in the forms that a firmware may load."""

import struct

MARK = 0x5E31_09E4_5E31_09E4  # The probe puts this in RAX, and then spins.

_CODE = b"\x48\xb8" + MARK.to_bytes(8, "little") + b"\xeb\xfe"  # mov rax, MARK; jmp $
_BLOCK_BYTES = 512
_X86_64 = 0x8664
_APPLICATION, _DRIVER = 10, 11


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
