"""An image's boot files, read once, in the form in which the predictors need them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from semiopen.formats.errors import FormatError, SourceError
from semiopen.formats.files import open_regular, read_given
from semiopen.formats.image.description import CMDLINE_FILE, INITRD_FILE, KERNEL_FILE

_MAX_KERNEL_BYTES = 256 << 20
# Linux keeps 2,047 characters, and the firmware adds `initrd=initrd` and a space.
_MAX_CMDLINE_BYTES = 2047 - 14
# Guests get at most 2 GiB below the 4 GiB line, and QEMU must fit the initrd there.
_MAX_INITRD_BYTES = 2 << 30


@dataclass(frozen=True)
class Initrd:
    size: int
    sha256: bytes
    sha384: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        sha256, sha384, size = hashlib.sha256(), hashlib.sha384(), 0
        try:
            with open_regular(path) as file:
                if not 0 < path.stat().st_size <= _MAX_INITRD_BYTES:
                    raise FormatError(f"{path} is empty, or larger than the 2 GiB that can boot.")
                while piece := file.read(1 << 20):
                    sha256.update(piece)
                    sha384.update(piece)
                    size += len(piece)
        except OSError as error:
            raise SourceError(f"The initrd {path} cannot be read: {error.strerror}.") from None
        return cls(size, sha256.digest(), sha384.digest())


@dataclass(frozen=True)
class Payload:
    """What a firmware is asked to boot."""

    kernel: bytes
    initrd: Initrd
    cmdline: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        cmdline = read_cmdline(folder)
        kernel = read_given(folder / KERNEL_FILE, _MAX_KERNEL_BYTES, "The kernel")
        return cls(kernel, Initrd.read(folder / INITRD_FILE), cmdline)


def read_cmdline(folder: Path) -> str:
    path = folder / CMDLINE_FILE
    line = read_given(path, _MAX_CMDLINE_BYTES, "The command line").decode("latin-1")
    if not (line and line.isascii() and line.isprintable()):
        raise FormatError(f"{path} must hold one line of ASCII, with no line break after it.")
    return line
