"""Booting under emulation, and telling from the vCPU's registers how far the boot has got.

Each outcome rests on something seen. Time running out is an error, and never an outcome.
"""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

from semiopen.formats.errors import EnclaveError
from semiopen.runtime.launcher.qemu import BARE, EMULATED, Qemu
from semiopen.vendor_sdk.measuring import probe

_KERNEL_SPACE = 0xFFFF_8000_0000_0000  # Firmware never runs above this address.
# edk2 refuses by calling CpuDeadLoop. A loop that waits for time to pass, or for a device,
# needs some instruction other than these.
_DEAD_LOOP_INSTRUCTION = re.compile(r"(mov|cmp|test)[lq]?|j[a-z]+|pause")
_LOOP_BYTES = 32
_LOOP_CPU_SECONDS = 0.3
_LOOP_SAMPLES = 5
_SAMPLE_SECONDS = 0.05
_LIMIT_SECONDS = 600


class Outcome(Enum):
    KERNEL_STARTED = auto()
    PROBE_RAN = auto()
    FIRMWARE_STOPPED = auto()


class Vm:
    """A running QEMU with one vCPU, which speaks QMP on its standard streams."""

    def __init__(self, process: subprocess.Popen[str], complaints: IO[str]) -> None:
        self._process = process
        self._complaints = complaints
        self.ask("qmp_capabilities")
        self._thread = self.ask("query-cpus-fast")[0]["thread-id"]

    def ask(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        with suppress(BrokenPipeError):
            message = {"execute": command, "arguments": arguments or {}}
            print(json.dumps(message), file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            answer = json.loads(line)
            if "return" in answer:
                return answer["return"]
            if "error" in answer:
                raise EnclaveError(f"QEMU refused {command}: {answer['error']['desc']}.")
        self._complaints.seek(0)
        last_words = self._complaints.read().strip().rpartition("\n")[2]
        raise EnclaveError(f"QEMU ended in the middle of an emulated boot. {last_words}".strip())

    def outcome(self) -> Outcome:
        deadline = time.monotonic() + _LIMIT_SECONDS
        # The run of samples in which the vCPU has not moved on: its state, and its CPU time.
        still: list[tuple[dict[str, int], float]] = []
        while time.monotonic() < deadline:
            is_running = self.ask("query-status")["running"]
            registers = self._registers()
            if registers.get("RAX") == probe.MARK:
                return Outcome.PROBE_RAN
            if registers.get("RIP", 0) >= _KERNEL_SPACE:
                return Outcome.KERNEL_STARTED
            if not is_running:
                raise EnclaveError("In an emulated boot, the firmware reset the VM.")
            if still and not _same_place(still[0][0], registers):
                still = []
            still.append((registers, self._cpu_seconds()))
            # The vCPU's own CPU time shows that it ran between the samples, on however busy a host.
            has_run = still[-1][1] - still[0][1] >= _LOOP_CPU_SECONDS
            if has_run and len(still) >= _LOOP_SAMPLES and self._is_dead_loop(registers["RIP"]):
                return Outcome.FIRMWARE_STOPPED
            time.sleep(_SAMPLE_SECONDS)
        raise EnclaveError(
            f"In {_LIMIT_SECONDS} seconds of an emulated boot, "
            "the firmware neither started a kernel nor stopped for good."
        )

    def _monitor(self, line: str) -> str:
        return str(self.ask("human-monitor-command", {"command-line": line}))

    def _registers(self) -> dict[str, int]:
        """The general registers and RIP. There are none before the vCPU is in 64-bit mode."""
        pattern = r"\b(R[A-D]X|R[SD]I|R[BSI]P|R\d+) ?=([0-9a-f]{16})"
        found = re.findall(pattern, self._monitor("info registers"))
        return {name: int(value, 16) for name, value in found}

    def _cpu_seconds(self) -> float:
        stat = Path(f"/proc/{self._thread}/task/{self._thread}/stat").read_text()
        user, system = stat.rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _is_dead_loop(self, address: int) -> bool:
        for end, name, operand in self._instructions(address):
            start = int(operand, 16) if name[0] == "j" and operand.startswith("0x") else 0
            if address - _LOOP_BYTES <= start <= address:
                names = [name for at, name, _ in self._instructions(start) if at <= end]
                return "pause" in names and all(map(_DEAD_LOOP_INSTRUCTION.fullmatch, names))
        return False

    def _instructions(self, address: int) -> list[tuple[int, str, str]]:
        """Enough of them to fill a loop, each with its address, name and operands."""
        listing = self._monitor(f"x/{_LOOP_BYTES}i {address:#x}")
        found = re.findall(r"(?m)^0x(\w+):(?: +[0-9a-f]{2}\b)* +([a-z]\w+) *(\S*)", listing)
        return [(int(at, 16), name, operands) for at, name, operands in found]


def _same_place(earlier: dict[str, int], later: dict[str, int]) -> bool:
    if not (earlier and later) or abs(earlier["RIP"] - later["RIP"]) > _LOOP_BYTES:
        return False
    return earlier | {"RIP": 0} == later | {"RIP": 0}


@contextmanager
def emulate(qemu: Qemu, options: Sequence[str]) -> Iterator[Vm]:
    # With -no-shutdown, a VM that resets itself stays to be looked at.
    command = [qemu.program, *BARE, *EMULATED, "-no-shutdown", "-qmp", "stdio", *options]
    with tempfile.TemporaryFile("w+", errors="replace") as complaints:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=complaints, text=True
        )
        try:
            yield Vm(process, complaints)
        finally:
            process.kill()
            process.communicate()
