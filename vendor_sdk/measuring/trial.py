"""The emulated boots that try a firmware for SEV-SNP: one honest host, and several dishonest."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.image.description import INITRD_FILE, KERNEL_FILE, SNP_FIRMWARE_FILE
from semiopen.runtime.launcher.qemu import Qemu, hashes_table_options, option_value
from semiopen.vendor_sdk.measuring import probe
from semiopen.vendor_sdk.measuring.boot_files import Payload
from semiopen.vendor_sdk.measuring.emulation import Outcome
from semiopen.vendor_sdk.measuring.snp import KernelHashes, SnpFirmware

_SPARE_MIB = 256


@dataclass(frozen=True)
class Boot:
    offer: str  # What the host offers the firmware, in words.
    options: list[str]
    expected: Outcome


def boots(qemu: Qemu, folder: Path, scratch: Path) -> Iterator[Boot]:
    """The control comes first: without it, a firmware that boots nothing would pass."""
    firmware = folder / SNP_FIRMWARE_FILE
    address = SnpFirmware.read_with_table(firmware).table_address
    payload = Payload.read(folder)
    kernel, initrd, cmdline = folder / KERNEL_FILE, folder / INITRD_FILE, payload.cmdline
    # The firmware and the kernel each hold a copy of the initrd.
    machine = ["-bios", str(firmware), "-m", f"{_SPARE_MIB + 3 * (payload.initrd.size >> 20)}M"]

    def write(name: str, data: bytes) -> Path:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(data)
        return scratch / name

    def table_for(name: str, data: bytes) -> list[str]:
        hashes = KernelHashes(hashlib.sha256(data).digest(), payload.initrd.sha256, cmdline)
        return hashes_table_options(write(name, hashes.construct_table()), address)

    def boot(offer: str, expected: Outcome, *options: list[str]) -> Boot:
        return Boot(offer, [option for some in (machine, *options) for option in some], expected)

    started, stopped = Outcome.KERNEL_STARTED, Outcome.FIRMWARE_STOPPED
    table = table_for("table", payload.kernel)
    true_files = qemu.kernel_options(kernel, initrd, cmdline)
    yield boot("the image's own files", started, table, true_files)

    files = qemu.kernel_options(kernel, _changed(initrd, scratch), cmdline)
    yield boot("a changed initrd", stopped, table, files)
    files = qemu.kernel_options(kernel, initrd, f"{cmdline} x")
    yield boot("a changed command line", stopped, table, files)
    files = qemu.kernel_options(_changed(kernel, scratch), initrd, cmdline)
    yield boot("a changed kernel", stopped, table, files)
    yield boot("no table of hashes", stopped, true_files)

    # A host can make the true kernel fail, as by starving it of memory. Here the table names a
    # kernel that cannot load, so each boot shows what runs before the kernel and after it.
    dud = b"\0\0" + payload.kernel[2:]
    failing = table_for("dud-table", dud) + qemu.kernel_options(write("dud", dud), initrd, cmdline)
    program = option_value(write("disk/EFI/BOOT/BOOTX64.EFI", probe.application()))
    rom = option_value(write("rom", probe.option_rom()))
    disk = option_value(scratch / "disk")
    for offer, options in {
        "a shim": ["-fw_cfg", f"name=etc/boot/shim,file={program}"],
        "a card with an option ROM": ["-device", f"virtio-rng-pci,romfile={rom}"],
        "a boot loader beside a kernel that fails": [
            "-fw_cfg",
            f"name=etc/boot/EFI\\BOOT\\BOOTX64.EFI,file={program}",
        ],
        "a bootable disk and a kernel that fails": [
            "-drive",
            f"driver=vvfat,dir={disk},if=virtio,readonly=on",
        ],
        "a file of variables beside a kernel that fails": variables_offer(scratch),
    }.items():
        yield boot(offer, stopped, failing, options)


def variables_offer(scratch: Path) -> list[str]:
    """Two files beside the kernel: the probe, and variables that make it the boot option."""
    options = []
    files = {"probe.efi": probe.application(), "NvVars": probe.boot_variables("probe.efi")}
    for name, data in files.items():
        (scratch / name).write_bytes(data)
        options += ["-fw_cfg", f"name=etc/boot/{name},file={option_value(scratch / name)}"]
    return options


def _changed(path: Path, scratch: Path) -> Path:
    """A copy with another last byte, which would not keep the kernel from starting."""
    copy = Path(shutil.copyfile(path, scratch / path.name))
    with copy.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    return copy
