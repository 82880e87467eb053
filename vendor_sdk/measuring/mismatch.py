"""Why a measurement is not one of an image's: a search among the launches that people get wrong."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sevsnpmeasure.vmm_types import VMMType

from semiopen.formats.errors import FormatError
from semiopen.formats.image.description import (
    GUEST_FEATURES,
    SNP_FIRMWARE_FILE,
    TDX_FIRMWARE_FILE,
    Image,
)
from semiopen.vendor_sdk.measuring import tdx
from semiopen.vendor_sdk.measuring.boot_files import Payload
from semiopen.vendor_sdk.measuring.kernel import authenticode, with_rewritten_header
from semiopen.vendor_sdk.measuring.prediction import CPUS
from semiopen.vendor_sdk.measuring.snp import KernelHashes, SnpFirmware, launch_digests

_LAUNCH = "Start the VM with `semiopen enclave launch`, or with the options that its --print shows."
_SAME_FILES = "Compare the host's copy of the image with this one, by the digests in image.json."
_ZERO = "0" * 96

# QEMU's other names for these models give the same measurements.
_ALL_CPUS = (*CPUS, "EPYC-Rome")
# Features that a host may turn on, by their bit in the VM's SEV_FEATURES.
_FEATURES = {0x20: "DebugSwap", 0x200: "SecureTSC"}
_MAX_VCPUS = 256
_CLOUDS = {VMMType.ec2: "AWS", VMMType.gce: "Google Cloud"}


def explain_mismatch(image: Image, tee: str, measurement: str) -> str | None:
    """None if the image lists the measurement. Otherwise, its likeliest cause and the cure.

    The answer is advice to a person. Nothing may be admitted on the strength of it.
    """
    registers = measurement.lower().split(":")
    if len(registers) != {"sev-snp": 1, "tdx": 4}.get(tee) or not all(
        re.fullmatch("[0-9a-f]{96}", register) for register in registers
    ):
        raise FormatError(
            "An image has no measurement of this kind.",
            "Give 96 hex digits for sev-snp, or MRTD:RTMR0:RTMR1:RTMR2 for tdx.",
        )
    if tee == "sev-snp":
        return _explain_snp(image, registers[0])
    return _explain_tdx(image, registers[0], registers[2], registers[3])


def _cmdline_slips(cmdline: str) -> dict[str, str]:
    return {
        "": "the command line was empty",
        f"{cmdline}\n": "the command line had a line break after it",
        f"{cmdline}\r\n": "the command line had a Windows line break after it",
        f"{cmdline} ": "the command line had a space after it",
        f'"{cmdline}"': "the command line had quotation marks around it",
        cmdline.split(" ")[0]: "the command line was cut off at its first space",
    }


class _Start(NamedTuple):
    """What a VM's memory may have held at launch, and how that differs from the image."""

    firmware: SnpFirmware
    hashes: KernelHashes | None
    faults: list[str]
    vmm: Any = VMMType.QEMU


def _explain_snp(image: Image, measurement: str) -> str | None:
    listed = image.description.sev_snp
    if any(each.measurement == measurement for each in listed):
        return None
    for start in _snp_starts(image):
        for features, cpu in itertools.product(_feature_sets(), _ALL_CPUS):
            digests = launch_digests(
                start.firmware, start.hashes, cpu, features, _MAX_VCPUS, start.vmm
            )
            for vcpus, digest in digests:
                if digest == measurement:
                    return _describe_snp(image, start, vcpus, cpu, features)
    return (
        "No likely launch of this image gives this measurement, so the firmware, kernel, initrd "
        "or command line probably differs; SEV-SNP's one digest cannot show which. "
        f"{_SAME_FILES} A cloud that boots its own firmware never matches."
    )


def _feature_sets() -> Iterator[int]:
    for count in range(len(_FEATURES) + 1):
        for bits in itertools.combinations(_FEATURES, count):
            yield GUEST_FEATURES | sum(bits)


def _snp_starts(image: Image) -> Iterator[_Start]:
    payload = Payload.read(image.folder)
    kernel, initrd = hashlib.sha256(payload.kernel).digest(), payload.initrd.sha256
    hashes = KernelHashes(kernel, initrd, payload.cmdline)
    firmware = SnpFirmware.read_with_table(image.folder / SNP_FIRMWARE_FILE)
    unhashed = (
        "the kernel, initrd and command line were not measured (kernel-hashes=on was missing)"
    )
    yield _Start(firmware, hashes, [])
    yield _Start(firmware, None, [unhashed])
    no_initrd = KernelHashes(kernel, hashlib.sha256().digest(), payload.cmdline)
    yield _Start(firmware, no_initrd, ["the VM had no initrd"])
    for line, fault in _cmdline_slips(payload.cmdline).items():
        yield _Start(firmware, KernelHashes(kernel, initrd, line), [fault])
    with suppress(FormatError):  # Not every build for TDX can start under SEV-SNP.
        other = SnpFirmware.read(image.folder / TDX_FIRMWARE_FILE)
        swapped = f"the firmware was {TDX_FIRMWARE_FILE}, not {SNP_FIRMWARE_FILE}"
        yield _Start(other, None, [swapped, unhashed])
        if other.table_address:
            yield _Start(other, hashes, [swapped])
    for vmm, cloud in _CLOUDS.items():
        fault = f"the VM was started as {cloud} starts one, which measures only the firmware"
        yield _Start(firmware, None, [fault], vmm)


def _describe_snp(image: Image, start: _Start, vcpus: int, cpu: str, features: int) -> str:
    listed = image.description.sev_snp
    faults = list(start.faults)
    counts = sorted({each.vcpus for each in listed})
    if vcpus not in counts:
        faults.append(f"the VM had {vcpus} vCPUs (the image lists {_joined(counts)})")
    cpus = list(dict.fromkeys(each.cpu for each in listed))
    if cpu not in cpus:
        faults.append(f"the processor model was {cpu} (the image lists {_joined(cpus)})")
    if names := [name for bit, name in _FEATURES.items() if features & bit]:
        faults.append(f"the host turned on {_joined(names)} (guest features {features:#x})")
    if not faults:
        return (
            f"The files are this image's, with {vcpus} vCPUs of the model {cpu}, "
            "but image.json does not list that measurement. Build the image again."
        )
    return f"This is the measurement that the image gives if {_joined(faults)}. {_LAUNCH}"


def _explain_tdx(image: Image, mrtd: str, rtmr1: str, rtmr2: str) -> str | None:
    expected = image.description.tdx
    if (mrtd, rtmr1, rtmr2) == (expected.mrtd, expected.rtmr1, expected.rtmr2):
        return None
    payload = Payload.read(image.folder)
    firmware = tdx.TdxFirmware.read(image.folder / TDX_FIRMWARE_FILE)
    findings = []
    if mrtd != expected.mrtd:
        findings.append(_explain_mrtd(firmware, mrtd))
    if rtmr1 != expected.rtmr1:
        findings.append(_explain_rtmr1(payload, rtmr1))
    if rtmr2 != expected.rtmr2:
        findings.append(_explain_rtmr2(payload, firmware.cmdline_form(), rtmr2))
    causes, cures = zip(*findings, strict=True)
    return " ".join([*causes, *dict.fromkeys(cures)])


_NEWER_QEMU = "Use QEMU 10.1 or later."


def _explain_mrtd(firmware: tdx.TdxFirmware, mrtd: str) -> tuple[str, str]:
    if mrtd == firmware.mrtd(two_passes=True):
        return "MRTD shows the right firmware, loaded in the order of QEMU 8.", _NEWER_QEMU
    return f"MRTD shows a firmware other than this image's {TDX_FIRMWARE_FILE}.", _SAME_FILES


def _explain_rtmr1(payload: Payload, rtmr1: str) -> tuple[str, str]:
    if rtmr1 == _ZERO:
        return "RTMR 1 is zero: the firmware did not measure the kernel there.", _LAUNCH
    for low_memory in range(512 << 20, 0xB000_0000, 256 << 20):
        kernel = with_rewritten_header(payload.kernel, payload.initrd.size, low_memory)
        if rtmr1 == tdx.replay(tdx.rtmr1_events(authenticode(kernel))):
            return "RTMR 1 shows the right kernel, with a header that QEMU rewrote.", _NEWER_QEMU
    return "RTMR 1 shows another kernel, or a boot loader before it.", _SAME_FILES


def _explain_rtmr2(payload: Payload, form: str, rtmr2: str) -> tuple[str, str]:
    if rtmr2 == _ZERO:
        return (
            "RTMR 2 is zero: the initrd and command line were not measured there, "
            "as when the VM has a TPM or its Linux is older than 6.9.",
            _LAUNCH,
        )
    other_form = tdx.INITRD_LAST if form == tdx.INITRD_FIRST else tdx.INITRD_FIRST
    lines = {form.format(line): fault for line, fault in _cmdline_slips(payload.cmdline).items()}
    lines[other_form.format(payload.cmdline)] = "another release of the firmware passed them on"
    for line, fault in lines.items():
        events = tdx.rtmr2_events(tdx.load_options_sha384(line), payload.initrd.sha384)
        if rtmr2 == tdx.replay(events):
            return f"RTMR 2 is what the initrd and command line give if {fault}.", _LAUNCH
    if rtmr2 == tdx.replay([tdx.load_options_sha384(payload.cmdline)]):
        return "RTMR 2 shows the right command line, and no initrd.", _LAUNCH
    return (
        "RTMR 2 shows another initrd or command line. "
        "An image built for another root key, engine or release has another initrd.",
        _SAME_FILES,
    )


def _joined(items: list[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last
