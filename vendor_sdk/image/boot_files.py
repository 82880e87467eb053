"""Making the five files that boot, from an image's inputs."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from semiopen.formats.image.description import (
    CMDLINE_FILE,
    INITRD_FILE,
    KERNEL_FILE,
    SNP_FIRMWARE_FILE,
    TDX_FIRMWARE_FILE,
)
from semiopen.runtime.enclave.guest import layout
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.firmware import restricted
from semiopen.vendor_sdk.image.initrd.archive import write_initrd
from semiopen.vendor_sdk.image.initrd.bytecode import add_bytecode
from semiopen.vendor_sdk.image.initrd.checks import refuse_programs, require_imports
from semiopen.vendor_sdk.image.initrd.tree import Tree
from semiopen.vendor_sdk.image.initrd.unpacking import Members, add_drivers, add_system, add_wheels
from semiopen.vendor_sdk.image.inputs.gathering import Inputs
from semiopen.vendor_sdk.image.own_code import modules_to_import
from semiopen.vendor_sdk.jobs.progress import Progress

_PAGE_BYTES = 4096


def write_boot_files(
    folder: Path,
    inputs: Inputs,
    own_files: Mapping[str, bytes],
    engine: recipe.Engine,
    progress: Progress,
) -> int:
    """Returns the bytes of the VM's memory that the initrd's files will take."""
    progress("Unpacking", 0, 1)
    stock = {
        SNP_FIRMWARE_FILE: Members(inputs.debs[recipe.SNP_FIRMWARE]).at(recipe.SNP_FIRMWARE_MEMBER),
        TDX_FIRMWARE_FILE: Members(inputs.debs[recipe.TDX_FIRMWARE]).at(recipe.TDX_FIRMWARE_MEMBER),
    }
    kernel = Members(inputs.debs[recipe.KERNEL])
    (folder / KERNEL_FILE).write_bytes(kernel.one(r"boot/vmlinuz-[^/]+", "kernel"))
    (folder / CMDLINE_FILE).write_bytes(" ".join(layout.KERNEL_OPTIONS).encode("ascii"))

    with tempfile.TemporaryDirectory(prefix="semiopen-image-") as temporary:
        scratch = Path(temporary).resolve()
        tree = Tree(scratch / "root")
        tree.add(own_files.items(), "semiopen")
        add_drivers(tree, kernel)
        add_system(tree, inputs)
        add_wheels(tree, inputs)
        refuse_programs(tree)
        progress("Compiling", 0, 1)
        add_bytecode(tree, scratch / "bytecode")
        progress("Compressing", 0, 1)
        write_initrd(tree, inputs, folder / INITRD_FILE, scratch / "zstd")
        sizes = [(tree.root / name).stat().st_size for name in tree.names]
        # Only now, so that nothing that a module does as it is imported can reach the archive.
        progress("Trying the image's Python", 0, 1)
        require_imports(tree, modules_to_import(own_files, engine), scratch / "home")
        progress("Restricting the firmware", 0, 1)
        for name, firmware in restricted(tree, stock, scratch / "firmware").items():
            (folder / name).write_bytes(firmware)
    return sum(size + -size % _PAGE_BYTES for size in sizes)
