"""What this host offers a confidential VM, going by its kernel's own files."""

import os
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.tee.hardware_policy import SEV_SNP, TDX
from semiopen.formats.tee.snp_report import product_of_cpu
from semiopen.runtime.doctor.findings import Notes
from semiopen.runtime.enclave.attestation.machine import cpu_in
from semiopen.runtime.enclave.guest.memory import available_in

_SWITCHES = {
    SEV_SNP: "sys/module/kvm_amd/parameters/sev_snp",
    TDX: "sys/module/kvm_intel/parameters/tdx",
}
_SWITCH_HINTS = {
    SEV_SNP: "SEV-SNP takes an AMD EPYC with SNP enabled in its BIOS, and Linux 6.11 or later.",
    TDX: "TDX takes an Intel Xeon with TDX enabled in its BIOS, "
    "and Linux 6.16 or later with kvm_intel.tdx=1.",
}
_DEVICES = {SEV_SNP: ("dev/kvm", "dev/sev"), TDX: ("dev/kvm",)}
_QUOTE_SOCKET = "var/run/tdx-qgs/qgs.socket"


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")

    @property
    def tee(self) -> str:
        """The only kind that its processor could offer."""
        return TDX if "GenuineIntel" in self._read("proc/cpuinfo") else SEV_SNP

    @property
    def product(self) -> str | None:
        cpu = cpu_in(self._read("proc/cpuinfo"))
        return product_of_cpu(*cpu) if cpu else None

    @property
    def quote_service(self) -> dict[str, str]:
        """Where Intel's quote generation service listens, as QEMU writes an address."""
        if (self.root / _QUOTE_SOCKET).exists():
            return {"type": "unix", "path": str(self.root / _QUOTE_SOCKET)}
        return {"type": "vsock", "cid": "2", "port": "4050"}

    def check(self, notes: Notes, tee: str, memory_gib: int) -> None:
        if self._read(_SWITCHES[tee]).strip() not in ("Y", "1"):
            notes.problem(f"This host's KVM does not offer {tee}.", _SWITCH_HINTS[tee])
        for name in _DEVICES[tee]:
            if not (device := self.root / name).exists():
                notes.problem(f"This host has no /{name}.", None)
            elif not os.access(device, os.R_OK | os.W_OK):
                notes.problem(f"This user may not use /{name}.", "Join its group, or run as root.")
        free = available_in(self._read("proc/meminfo"))
        if free is not None and free < memory_gib << 30:
            notes.problem(
                f"This host has {free / 2**30:.1f} GiB free, of {memory_gib} needed.",
                "A confidential VM's memory cannot be swapped. Free some, or lower --memory-gib.",
            )

    def _read(self, name: str) -> str:
        try:
            return (self.root / name).read_text(errors="replace")
        except OSError:
            return ""
