"""What the guest's code expects of the image that it is built into. The builder reads this."""

from pathlib import Path

APP = Path("/opt/app")  # The bundle's `app` folder, with the guest's modules added.
ROOT_KEY = APP / "root.pem"
# Uncompressed kernel modules, named so that each sorts after those that it needs.
DRIVER_FOLDER = Path("/drivers")
DRIVERS = (
    # sev-guest asks for gcm(aes) as it loads, without declaring it, and there is no modprobe.
    *("ghash-generic", "gcm"),
    *("configfs", "tsm", "sev-guest", "tdx-guest"),
    *("virtio_blk", "virtio_net"),
)
EMPTY_FOLDERS = ("dev", "proc", "run", "sys", "tmp")
# Major and minor numbers. Python needs both before it can mount /dev.
DEVICES = {"dev/console": (5, 1), "dev/urandom": (1, 9)}

KERNEL_OPTIONS = (
    # The kernel reports a failed boot here. The init silences it before there is any secret.
    "console=ttyS0",
    "loglevel=3",  # Above this, drivers complain that there is no ACPI.
    # The host writes the ACPI tables, and SEV-SNP does not measure them, so none of their
    # bytecode may run. `acpi=off` would leave only one vCPU.
    "initcall_blacklist=acpi_init",
    # These tables are acted on even so, and name memory to read and write.
    "erst_disable",
    "bert_disable",
    # Otherwise a restart writes a byte of the host's choice to an address of its choice.
    "reboot=pci",
    # No device may be plugged in later, when there are secrets for its driver to spill.
    "pcie_ports=compat",
    # ACPI would have found the devices, so scan for them. `lastbus=0` would scan nothing, and
    # `noacpi` would leave them without interrupts.
    "pci=noearly,nommconf,lastbus=1",
    # A fault ends the VM.
    "oops=panic",
    "panic=-1",
    # Not even root may read or change the kernel's memory, nor may the host press SysRq.
    "lockdown=confidentiality",
    "sysctl.kernel.sysrq=0",
    # Take randomness from the processor, and the time from its counter.
    "random.trust_cpu=on",
    "random.trust_bootloader=off",
    "no-kvmclock",
    "tsc=reliable",
    # Less code that reads what the host's devices say.
    "mce=off",
    "ia32_emulation=off",
    "ipv6.disable=1",
)
