"""The QEMU program, and the options with which it boots a kernel under emulation."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from semiopen.formats.errors import EnclaveError
from semiopen.formats.files import StrPath

PROGRAM = "qemu-system-x86_64"
# No device or setting that we do not name. A reboot ends QEMU, since the guest cannot power off.
BARE = ("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot")
EMULATED_MACHINE = ("-accel", "tcg", "-machine", "q35")
EMULATED_CPU = "max"  # numpy and onnxruntime do not run on QEMU's default processor.
EMULATED = (*EMULATED_MACHINE, "-cpu", EMULATED_CPU)

_ANSWER_SECONDS = 60


def option_value(value: object) -> str:
    """Text as the value in a list of QEMU's `name=value` pairs, where a comma would end it."""
    return str(value).replace(",", ",,")


@dataclass(frozen=True)
class Qemu:
    program: str
    version: tuple[int, int]

    @classmethod
    def find(cls, program: StrPath | None = None) -> Self:
        path = shutil.which(os.path.expanduser(program or PROGRAM))
        if path is None:
            raise EnclaveError(
                f"This host has no program {program or PROGRAM}.",
                "Install QEMU (on Debian or Ubuntu, qemu-system-x86), or name it with --qemu.",
            )
        found = re.search(r"QEMU emulator version (\d+)\.(\d+)", _output(path, "--version"))
        if found is None:
            raise EnclaveError(f"{path} does not answer --version as QEMU does.")
        return cls(path, (int(found[1]), int(found[2])))

    def knows(self, option: str) -> set[str]:
        """The words in its list of the values of an option, such as `-object`."""
        return set(_output(self.program, option, "help").split())

    def kernel_options(self, kernel: Path, initrd: Path, cmdline: str) -> list[str]:
        options = ["-kernel", str(kernel), "-initrd", str(initrd), "-append", cmdline]
        if self.version < (10, 0):
            # These releases rewrite the kernel's header, which changes its digest. Later ones also
            # offer the untouched file under this name, and the firmware prefers it.
            options += ["-fw_cfg", f"name=etc/boot/kernel,file={option_value(kernel)}"]
        return options


def hashes_table_options(table_file: Path, address: int) -> list[str]:
    """Under emulation, this does what `kernel-hashes=on` does on hardware."""
    return ["-device", f"loader,file={option_value(table_file)},addr={address:#x},force-raw=on"]


def _output(*command: str) -> str:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EnclaveError(f"{command[0]} cannot be run: {error}.") from None
