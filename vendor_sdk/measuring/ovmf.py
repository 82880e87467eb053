"""Reading a build of OVMF, the firmware."""

import lzma
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from sevsnpmeasure.ovmf import OVMF

from semiopen.formats.errors import FormatError
from semiopen.formats.files import read_given

PAGE_BYTES = 4096
TPM_DRIVER = "fdff263d-5f68-4591-87ba-b768f445a9af"  # Tcg2Dxe.
RTMR_DRIVER = "f062221e-c607-44c2-b0b4-c3886331d351"  # TdTcg2Dxe.

_MAX_BYTES = 16 << 20  # x86 keeps no more room than this for firmware.
_MAX_UNPACKED_BYTES = 128 << 20
_LZMA_SECTION = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le


def uefi_text(text: str) -> bytes:
    return f"{text}\0".encode("utf-16-le")


def read_ovmf(path: Path) -> Any:
    """sev-snp-measure's view of the file: its bytes, and the tables at its end."""
    size = len(read_given(path, _MAX_BYTES, "The firmware"))
    try:
        if size and size % PAGE_BYTES == 0:
            return OVMF(str(path))
    except (RuntimeError, ValueError):
        pass
    raise FormatError(f"{path} is not a whole build of OVMF.", "Fetch the firmware again.")


class Drivers(NamedTuple):
    """The firmware's compressed part, which holds nearly all of its code."""

    place: slice  # Where the compressed bytes lie in the file.
    code: bytes

    def find(self, guid: str) -> slice | None:
        """Where in `code` a driver lies, after its header. None if it is absent or deleted."""
        # The GUID, two checksums, the type (a driver), attributes, the size and the state (valid).
        header = re.escape(UUID(guid).bytes_le) + rb"..\x07.(...)\xf8"
        found = re.search(header, self.code, re.DOTALL)
        return found and slice(found.end(), found.start() + int.from_bytes(found[1], "little"))


def unpack_drivers(data: bytes) -> Drivers | None:
    for found in re.finditer(re.escape(_LZMA_SECTION), data):
        # A section starts with its size, its type, this GUID and the offset of its content.
        section = found.start() - 4
        size = int.from_bytes(data[section : section + 3], "little")
        offset = int.from_bytes(data[found.end() : found.end() + 2], "little")
        place = slice(section + offset, section + size)
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=_MAX_UNPACKED_BYTES)
        with suppress(lzma.LZMAError):  # The code that unpacks the section holds the GUID too.
            code = unpacker.decompress(data[place], _MAX_UNPACKED_BYTES)
            if unpacker.eof:
                return Drivers(place, code)
    return None
