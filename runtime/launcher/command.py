"""QEMU's command for a VM.

On TDX the devices and their order are measured in RTMR 0, so a change here would lock out every
licence that has been issued. Only their back ends may differ between launches.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.image.channel import GUEST_ADDRESS
from semiopen.formats.image.description import (
    CMDLINE_FILE,
    INITRD_FILE,
    KERNEL_FILE,
    SNP_FIRMWARE_FILE,
    TDX_FIRMWARE_FILE,
)
from semiopen.formats.tee.hardware_policy import SEV_SNP, TDX
from semiopen.runtime.launcher.plan import Plan
from semiopen.runtime.launcher.qemu import (
    BARE,
    EMULATED_MACHINE,
    hashes_table_options,
    option_value,
)

_FIRMWARE = {SEV_SNP: SNP_FIRMWARE_FILE, TDX: TDX_FIRMWARE_FILE}
# The host cannot reach a guest's private memory, so devices must go through shared buffers.
_VIRTIO = "disable-legacy=on,iommu_platform=on"
# The policy allows SMT, and forbids debugging and migration. Bit 51 marks an encrypted page.
_SNP_GUEST = "sev-snp-guest,id=tee,policy=0x30000,cbitpos=51,reduced-phys-bits=1,kernel-hashes=on"


@dataclass(frozen=True)
class Wiring:
    """The host's ends of the VM's devices."""

    disk: Path
    channel: Path
    hashes_table: Path
    forwards: Mapping[int, tuple[str, int]]  # By the guest's port: an IPv4 address and a port.


def qemu_command(plan: Plan, wiring: Wiring) -> list[str]:
    folder = plan.image.folder
    cmdline = (folder / CMDLINE_FILE).read_text("ascii", "replace")
    forwards = "".join(
        f",hostfwd=tcp:{address}:{port}-{GUEST_ADDRESS}:{inner}"
        for inner, (address, port) in wiring.forwards.items()
    )
    return [
        plan.qemu.program,
        *BARE,
        *_machine(plan, wiring),
        *("-cpu", plan.cpu, "-smp", str(plan.vcpus), "-m", f"{plan.memory_gib}G"),
        *("-bios", str(folder / _FIRMWARE[plan.tee])),
        *plan.qemu.kernel_options(folder / KERNEL_FILE, folder / INITRD_FILE, cmdline),
        *("-serial", "stdio"),
        *("-drive", f"if=none,id=disk,format=raw,readonly=on,file={option_value(wiring.disk)}"),
        *("-device", f"virtio-blk-pci,drive=disk,{_VIRTIO}"),
        # `restrict` leaves the guest no way out: it can only answer on the forwarded ports.
        *("-netdev", f"user,id=net,restrict=on,ipv6=off{forwards}"),
        *("-device", f"virtio-net-pci,netdev=net,romfile=,{_VIRTIO}"),
        *("-chardev", f"socket,id=channel,path={option_value(wiring.channel)}"),
        *("-device", f"virtio-serial-pci,max_ports=2,{_VIRTIO}"),
        *("-device", "virtserialport,chardev=channel"),
    ]


def _machine(plan: Plan, wiring: Wiring) -> list[str]:
    if plan.is_emulated:
        address = plan.image.description.hashes_table.address
        table = hashes_table_options(wiring.hashes_table, address) if plan.tee == SEV_SNP else []
        return [*EMULATED_MACHINE, *table]
    machine = "q35,confidential-guest-support=tee,memory-backend=ram,vmport=off"
    guest = _SNP_GUEST
    if plan.tee == TDX:
        machine += ",kernel-irqchip=split,hpet=off"
        service = plan.host.quote_service
        guest = json.dumps(
            {"qom-type": "tdx-guest", "id": "tee", "quote-generation-socket": service}
        )
    memory = f"memory-backend-memfd,id=ram,size={plan.memory_gib}G,share=on"
    return ["-accel", "kvm", "-machine", machine, "-object", memory, "-object", guest]
