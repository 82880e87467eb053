"""Reading a build of OVMF, the firmware."""

import lzma
import struct
from pathlib import Path
from typing import Any
from uuid import UUID

from sevsnpmeasure.ovmf import OVMF

from semiopen.formats.errors import FormatError
from semiopen.formats.files import read_given

PAGE_BYTES = 4096

_MAX_BYTES = 16 << 20  # x86 keeps no more room than this for firmware.
_MAX_UNPACKED_BYTES = 128 << 20
_LZMA_SECTION = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le


def read_ovmf(path: Path) -> Any:
    """sev-snp-measure's view of the file: its bytes, and the tables at its end."""
    size = len(read_given(path, _MAX_BYTES, "The firmware"))
    try:
        if size and size % PAGE_BYTES == 0:
            return OVMF(str(path))
    except (RuntimeError, ValueError):
        pass
    raise FormatError(f"{path} is not a whole build of OVMF.", "Fetch the firmware again.")


def unpacked_drivers(data: bytes) -> bytes:
    """The firmware's compressed part, which holds nearly all of its code. Empty if it has none."""
    at = data.find(_LZMA_SECTION, 4)
    while at >= 0:
        try:
            # The GUID follows the section's 4-byte header, and the data's offset follows the GUID.
            start = at - 4 + struct.unpack_from("<H", data, at + 16)[0]
            unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=_MAX_UNPACKED_BYTES)
            drivers = unpacker.decompress(data[start:], _MAX_UNPACKED_BYTES)
            if unpacker.eof:
                return drivers
        except (lzma.LZMAError, struct.error):
            pass  # The code that unpacks the section holds the same GUID.
        at = data.find(_LZMA_SECTION, at + 1)
    return b""
