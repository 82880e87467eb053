"""TDX's registers: MRTD, which covers the firmware, and RTMR 1 and 2, which cover what it boots."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from semiopen.formats.errors import FormatError
from semiopen.vendor_sdk.measuring.ovmf import PAGE_BYTES, read_ovmf, uefi_text, unpack_drivers

INITRD_FIRST = "initrd=initrd {}"
INITRD_LAST = "{} initrd=initrd"

_METADATA_GUID = "e47a6535-984a-4798-865e-4685a7bf8ec2"
_CONTENT_IS_MEASURED, _ADDED_AFTER_LAUNCH = 1, 2  # A section's attributes.
_CHUNK_BYTES = 256
_MAX_SECTIONS_BYTES = 64 << 20
_OTHER_FIRMWARE = "Use OVMF 2025.02 or later, such as Debian's ovmf-generic."


class _Section(NamedTuple):
    offset: int
    file_size: int
    address: int
    size: int
    kind: int
    attributes: int


@dataclass(frozen=True)
class TdxFirmware:
    path: Path
    data: bytes
    sections: list[_Section]

    @classmethod
    def read(cls, path: Path) -> Self:
        ovmf = read_ovmf(path)
        data = ovmf.data()
        try:
            at = len(data) - int.from_bytes(ovmf.table_item(_METADATA_GUID), "little")
            magic, _, version, count = struct.unpack_from("<4sIII", data, at)
            table = data[at + 16 : at + 16 + 32 * count]
            sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQII", table)]
        except (KeyError, struct.error):
            magic, version, sections = b"", 0, []
        measured = [each for each in sections if each.attributes & _CONTENT_IS_MEASURED]
        if (
            (magic, version) != (b"TDVF", 1)
            or not measured
            or any(each.offset + each.size > len(data) for each in measured)
            or any(each.size % PAGE_BYTES or each.address >> 52 for each in sections)
            or sum(each.size for each in sections) > _MAX_SECTIONS_BYTES
        ):
            raise FormatError(f"{path} is not firmware for TDX.", _OTHER_FIRMWARE)
        return cls(path, data, sections)

    def mrtd(self, *, two_passes: bool = False) -> str:
        """Each page is added and then measured. QEMU 8 added a whole section before measuring."""
        digest = hashlib.sha384()
        for section in self.sections:
            pages = range(0, section.size, PAGE_BYTES)
            for group in [pages] if two_passes else ([page] for page in pages):
                if not section.attributes & _ADDED_AFTER_LAUNCH:
                    for page in group:
                        digest.update(_operation(b"MEM.PAGE.ADD", section.address + page))
                if section.attributes & _CONTENT_IS_MEASURED:
                    for page in group:
                        for chunk in range(page, page + PAGE_BYTES, _CHUNK_BYTES):
                            digest.update(_operation(b"MR.EXTEND", section.address + chunk))
                            start = section.offset + chunk
                            digest.update(self.data[start : start + _CHUNK_BYTES])
        return digest.hexdigest()

    def cmdline_form(self) -> str:
        """Where it adds `initrd=initrd`. Its code holds those words, with the space on one side."""
        drivers = unpack_drivers(self.data)
        code = drivers.code if drivers else b""
        forms = [
            form for form in (INITRD_FIRST, INITRD_LAST) if form.format("").encode() + b"\0" in code
        ]
        if len(forms) != 1:
            raise FormatError(
                f"How {self.path} passes on the command line is not known, "
                "so RTMR 2 cannot be predicted.",
                _OTHER_FIRMWARE,
            )
        if b"etc/boot/" not in code:
            raise FormatError(
                f"{self.path} boots a kernel that QEMU has rewritten for the VM's memory, "
                "so RTMR 1 cannot be predicted.",
                _OTHER_FIRMWARE,
            )
        return forms[0]


def rtmr1_events(kernel_authenticode: bytes) -> list[bytes]:
    """The firmware measures the kernel, and then the steps by which it hands over to it."""
    steps = (
        b"Calling EFI Application from Boot Option",
        bytes(4),
        b"Exit Boot Services Invocation",
        b"Exit Boot Services Returned with Success",
    )
    return [kernel_authenticode, *(hashlib.sha384(step).digest() for step in steps)]


def rtmr2_events(load_options_sha384: bytes, initrd_sha384: bytes) -> list[bytes]:
    """The kernel's EFI stub measures these two, from Linux 6.9 on."""
    return [load_options_sha384, initrd_sha384]


def load_options_sha384(line: str) -> bytes:
    """The digest of the command line, in the form in which the firmware hands it to the kernel."""
    return hashlib.sha384(uefi_text(line)).digest()


def replay(events: Iterable[bytes]) -> str:
    """A register's value after it has been extended with each digest in turn."""
    register = bytes(48)
    for digest in events:
        register = hashlib.sha384(register + digest).digest()
    return register.hex()


def _operation(name: bytes, address: int) -> bytes:
    return struct.pack("<16sQ104x", name, address)
