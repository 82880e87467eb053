"""What a measurement needs to know of a Linux kernel file (a bzImage, which is also a PE file)."""

import hashlib
import re
import struct

import pefile

from semiopen.formats.errors import FormatError

_SIGNATURES = 4  # The index of the certificate table among a PE file's directories.


def linux_version(kernel: bytes) -> tuple[int, int]:
    if kernel[0x202:0x206] == b"HdrS":
        at = 0x200 + int.from_bytes(kernel[0x20E:0x210], "little")
        if found := re.match(rb"(\d+)\.(\d+)", kernel[at : at + 16]):
            return int(found[1]), int(found[2])
    raise FormatError("The kernel is not a Linux bzImage for x86-64.")


def authenticode(kernel: bytes, algorithm: str = "sha384") -> bytes:
    """The digest that UEFI takes of a program: all but its checksum and its signatures."""
    try:
        program = pefile.PE(data=kernel, fast_load=True)
        header = program.OPTIONAL_HEADER
        signatures = header.DATA_DIRECTORY[_SIGNATURES]
    except (pefile.PEFormatError, IndexError):
        raise FormatError(
            "The kernel is not an EFI program, so the firmware cannot measure it.",
            "Use a kernel built with CONFIG_EFI_STUB.",
        ) from None
    checksum_at = header.get_field_absolute_offset("CheckSum")
    signatures_at = signatures.get_file_offset()
    spans = [
        (0, checksum_at),
        (checksum_at + 4, signatures_at),
        (signatures_at + 8, header.SizeOfHeaders),
    ]
    spans += sorted(
        (section.PointerToRawData, section.PointerToRawData + section.SizeOfRawData)
        for section in program.sections
        if section.SizeOfRawData
    )
    covered = header.SizeOfHeaders + sum(section.SizeOfRawData for section in program.sections)
    spans.append((covered, len(kernel) - signatures.Size))
    if not all(start <= end <= len(kernel) for start, end in spans):
        raise FormatError("The kernel is cut short or damaged.", "Fetch it again.")
    digest, view = hashlib.new(algorithm), memoryview(kernel)
    for start, end in spans:
        digest.update(view[start:end])
    return digest.digest()


def with_rewritten_header(kernel: bytes, initrd_size: int, low_memory: int) -> bytes:
    """The kernel as QEMU's older route offers it, given the VM's memory below 4 GiB.

    QEMU fills in the fields that Linux's boot protocol leaves to a boot loader.
    """
    acpi_room = 0x28000
    initrd_address = max(low_memory - acpi_room - 1 - initrd_size, 0) & ~0xFFF
    changed = bytearray(kernel)
    changed[0x210] = 0xB0  # type_of_loader: QEMU.
    changed[0x211] |= 0x80  # loadflags: CAN_USE_HEAP.
    struct.pack_into("<II", changed, 0x218, initrd_address, initrd_size)
    struct.pack_into("<H", changed, 0x224, 0xFE00)  # heap_end_ptr.
    struct.pack_into("<I", changed, 0x228, 0x20000)  # cmd_line_ptr.
    return bytes(changed)
