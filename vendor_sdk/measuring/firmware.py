"""The rule for an image's firmware: it may run nothing that the measurement does not cover.

SEV-SNP measures only the firmware and a table of hashes. Some firmware has a place for the
table and ignores it, and some checks the kernel and then runs other programs of the host's.
"""

import tempfile
from pathlib import Path

from semiopen.formats.errors import EnclaveError, IntegrityError
from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import SNP_FIRMWARE_FILE, TDX_FIRMWARE_FILE
from semiopen.runtime.launcher.qemu import Qemu
from semiopen.vendor_sdk.measuring.emulation import Outcome, emulate
from semiopen.vendor_sdk.measuring.ovmf import RTMR_DRIVER, TPM_DRIVER, unpack_drivers
from semiopen.vendor_sdk.measuring.snp import SnpFirmware
from semiopen.vendor_sdk.measuring.tdx import TdxFirmware
from semiopen.vendor_sdk.measuring.trial import Boot, boots

# The SHA-256 of each firmware that has been seen to pass the trial. These are the files as
# `restriction.restrict` leaves them: as Debian ships them, they fail.
KNOWN = {
    "c0754747928478b293c727443472026430a11e2205432cf7f0055945531db95b": "ovmf-amdsev 2026.08+ds-2",
}

_USE_KNOWN = (
    "Build from inputs with a known firmware, which the build then restricts: "
    f"{', '.join(KNOWN.values())}."
)


def require_enforcing(folder: Path) -> None:
    """For SEV-SNP, the firmware must be a known one or pass the trial. For TDX, it must measure."""
    _require_rtmrs(TdxFirmware.read(folder / TDX_FIRMWARE_FILE))
    SnpFirmware.read_with_table(folder / SNP_FIRMWARE_FILE)
    if sha256_file(folder / SNP_FIRMWARE_FILE) not in KNOWN:
        _try(folder)


def _require_rtmrs(firmware: TdxFirmware) -> None:
    drivers = unpack_drivers(firmware.data)
    if not (drivers and drivers.find(RTMR_DRIVER)):
        fault = "has no driver that measures into the RTMRs"
    elif drivers.find(TPM_DRIVER):
        fault = "would let a TPM of the host's take the measurements that belong in RTMR 2"
    else:
        return
    raise IntegrityError(
        f"The firmware for TDX {fault}.",
        "Build from inputs with Debian's ovmf-generic, which the build then restricts.",
    )


def _try(folder: Path) -> None:
    try:
        qemu = Qemu.find()
        with tempfile.TemporaryDirectory(prefix="semiopen-trial-") as scratch:
            for boot in boots(qemu, folder, Path(scratch)):
                with emulate(qemu, boot.options) as vm:
                    _judge(boot, vm.outcome())
    except EnclaveError as error:
        raise IntegrityError(
            f"The firmware for SEV-SNP is not a known one, and could not be tried. {error.message}",
            f"The trial needs QEMU (on Debian or Ubuntu, qemu-system-x86). {_USE_KNOWN}",
        ) from None


def _judge(boot: Boot, outcome: Outcome) -> None:
    if outcome is boot.expected:
        return
    if boot.expected is Outcome.KERNEL_STARTED:
        fault = f"does not boot {boot.offer} under emulation"
    else:
        fault = (
            f"ran code that was not measured when it was given {boot.offer}, "
            "so its measurement would not show what runs in the VM"
        )
    raise IntegrityError(f"The firmware for SEV-SNP {fault}.", _USE_KNOWN)
