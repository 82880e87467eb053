"""The initrd's bytes: a cpio archive in the kernel's `newc` form, compressed by Debian's zstd."""

import shutil
import stat
import subprocess
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.initrd.tree import Tree, finish
from semiopen.vendor_sdk.image.initrd.unpacking import Members
from semiopen.vendor_sdk.image.inputs.gathering import Inputs

# With one worker or more, zstd's output does not depend on their number or on the cores.
_ZSTD_OPTIONS = ("-9", "-T4", "--quiet", "--stdout")


def write_initrd(tree: Tree, inputs: Inputs, output: Path, scratch: Path) -> None:
    scratch.mkdir()
    program, library = scratch / "zstd", scratch / "liblz4.so.1"
    program.write_bytes(Members(inputs.debs[recipe.COMPRESSOR]).at("usr/bin/zstd"))
    library.write_bytes(Members(inputs.debs[recipe.COMPRESSOR_LIBRARY]).library(library.name))
    with (
        output.open("xb") as file,
        tree.running(
            [program, *_ZSTD_OPTIONS], libraries=[scratch], stdin=subprocess.PIPE, stdout=file
        ) as zstd,
    ):
        if zstd.stdin is not None:
            with suppress(BrokenPipeError):  # zstd has failed, and will say why.
                write_cpio(tree, zstd.stdin)
        finish(zstd, "The initrd cannot be compressed")


def write_cpio(tree: Tree, stream: IO[bytes]) -> None:
    """Everything is root's, and from 1970. Only the names and the contents come from the tree."""
    modes = dict.fromkeys(layout.EMPTY_FOLDERS, stat.S_IFDIR | 0o755)
    modes |= dict.fromkeys(layout.DEVICES, stat.S_IFCHR | 0o600)
    for name in tree.names:
        modes[name] = stat.S_IFREG | (0o755 if name in recipe.PROGRAMS else 0o644)
    folders = {str(folder) for name in modes for folder in PurePosixPath(name).parents[:-1]}
    modes |= dict.fromkeys(folders, stat.S_IFDIR | 0o755)

    for inode, (name, mode) in enumerate(sorted(modes.items()), 1):
        size = (tree.root / name).stat().st_size if stat.S_ISREG(mode) else 0
        stream.write(_header(name, inode, mode, size))
        if size:
            with (tree.root / name).open("rb") as file:
                shutil.copyfileobj(file, stream)
            stream.write(bytes(-size % 4))
    stream.write(_header("TRAILER!!!", 0, 0, 0))


def _header(name: str, inode: int, mode: int, size: int) -> bytes:
    owner = group = modified = checksum = 0
    links, disk, device = 1, (0, 0), layout.DEVICES.get(name, (0, 0))
    fields = (inode, mode, owner, group, links, modified, size, *disk, *device, len(name) + 1)
    header = f"070701{''.join(f'{field:08X}' for field in (*fields, checksum))}{name}\0".encode()
    return header + bytes(-len(header) % 4)
