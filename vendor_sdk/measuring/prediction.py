"""The measurements that SEV-SNP and TDX will report of a folder of boot files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import FormatError
from semiopen.formats.image.description import (
    GUEST_FEATURES,
    SNP_FIRMWARE_FILE,
    TDX_FIRMWARE_FILE,
    HashesTable,
    SnpMeasurement,
    TdxMeasurement,
)
from semiopen.vendor_sdk.measuring import tdx
from semiopen.vendor_sdk.measuring.boot_files import Payload
from semiopen.vendor_sdk.measuring.kernel import authenticode, linux_version
from semiopen.vendor_sdk.measuring.snp import KernelHashes, SnpFirmware, launch_digests

VCPUS = (1, 2, 4, 8, 16, 32, 64)
CPUS = ("EPYC-v4", "EPYC-Milan", "EPYC-Genoa", "EPYC-Turin")

_OLDEST_LINUX = (6, 9)


@dataclass(frozen=True)
class Prediction:
    sev_snp: list[SnpMeasurement]
    tdx: TdxMeasurement
    hashes_table: HashesTable


def predict(folder: Path) -> Prediction:
    """Raises for files whose measurement would not cover them, or cannot be known from them."""
    payload = Payload.read(folder)
    firmware = SnpFirmware.read_with_table(folder / SNP_FIRMWARE_FILE)
    registers = _predict_tdx(tdx.TdxFirmware.read(folder / TDX_FIRMWARE_FILE), payload)
    kernel_sha256 = hashlib.sha256(payload.kernel).digest()
    hashes = KernelHashes(kernel_sha256, payload.initrd.sha256, payload.cmdline)
    launches = [
        SnpMeasurement(vcpus=vcpus, cpu=cpu, guest_features=GUEST_FEATURES, measurement=digest)
        for cpu in CPUS
        for vcpus, digest in launch_digests(firmware, hashes, cpu, GUEST_FEATURES, max(VCPUS))
        if vcpus in VCPUS
    ]
    table = HashesTable(address=firmware.table_address, table=hashes.construct_table())
    return Prediction(launches, registers, table)


def _predict_tdx(firmware: tdx.TdxFirmware, payload: Payload) -> TdxMeasurement:
    version = linux_version(payload.kernel)
    if version < _OLDEST_LINUX:
        raise FormatError(
            f"The kernel is Linux {version[0]}.{version[1]}, "
            "which under TDX measures neither its initrd nor its command line.",
            "Use Linux 6.9 or later.",
        )
    load_options = tdx.load_options_sha384(firmware.cmdline_form().format(payload.cmdline))
    return TdxMeasurement(
        mrtd=firmware.mrtd(),
        rtmr1=tdx.replay(tdx.rtmr1_events(authenticode(payload.kernel))),
        rtmr2=tdx.replay(tdx.rtmr2_events(load_options, payload.initrd.sha384)),
    )
