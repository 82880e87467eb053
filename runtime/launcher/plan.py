"""Choosing a VM's shape, and finding what stands in its way before anything is started."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.formats.image.description import GUEST_FEATURES, Image, open_image
from semiopen.formats.licensing.license import License
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.tee.hardware_policy import HARDWARE_KINDS, SEV_SNP, TDX, without_rtmr0
from semiopen.runtime.doctor.findings import Finding, Notes
from semiopen.runtime.enclave.guest.memory import least_bytes
from semiopen.runtime.launcher.host import Host
from semiopen.runtime.launcher.qemu import EMULATED_CPU, PROGRAM, Qemu

# QEMU's models, newest first. A processor can stand in for its own and for those after it.
_CPU_MODELS = ("EPYC-Turin", "EPYC-Genoa", "EPYC-Milan", "EPYC-v4")
_QEMU_NEEDS = {SEV_SNP: ("sev-snp-guest", (9, 1)), TDX: ("tdx-guest", (10, 1))}
_KERNEL_BYTES = 384 << 20
_KERNEL_SHARE = 0.08  # Of all memory, for its page tables and the buffers that devices go through.
_WORKING_BYTES = 2 << 30  # For caches and calls, unless the operator says otherwise.
_MAX_VCPUS = 255  # More would need an IOMMU in the VM.


@dataclass(frozen=True)
class VmOptions:
    """What an operator chooses of a VM."""

    emulate: bool = False
    tee: str | None = None
    vcpus: int = 2
    cpu: str | None = None
    memory_gib: int | None = None
    qemu: StrPath | None = None
    boot_seconds: int = 600

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """From a command's keywords, which name other things too."""
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    def __post_init__(self) -> None:
        if self.tee not in (None, *HARDWARE_KINDS):
            raise SemiOpenError(f"The TEE must be {' or '.join(HARDWARE_KINDS)}, not {self.tee}.")
        if not 1 <= self.vcpus <= _MAX_VCPUS:
            raise SemiOpenError(f"A VM has 1 to {_MAX_VCPUS} vCPUs, not {self.vcpus}.")
        if self.boot_seconds < 1:
            raise SemiOpenError("The time for a boot must be at least 1 second.")


@dataclass(frozen=True)
class Plan:
    image: Image
    host: Host
    qemu: Qemu
    tee: str  # Under emulation, this chooses only the firmware.
    is_emulated: bool
    vcpus: int
    cpu: str
    memory_gib: int
    boot_seconds: int
    findings: list[Finding]

    @property
    def shape(self) -> str:
        kind = (
            f"An emulated VM on {self.tee}'s firmware" if self.is_emulated else f"A {self.tee} VM"
        )
        return f"{kind}, with --vcpus {self.vcpus} --cpu {self.cpu} --memory-gib {self.memory_gib}"


def make_plan(
    folder: StrPath,
    package: SignedPackage | None,
    license: License | None,
    options: VmOptions,
    host: Host,
) -> Plan:
    """Whatever the host lacks is a finding, so that all of it can be told at once."""
    image = open_image(folder)
    findings: list[Finding] = []
    notes = Notes("tee", findings)
    tee = options.tee or (SEV_SNP if options.emulate else _likely_tee(host, license))
    if package is not None:
        _check_package(Notes("package", findings), image, package)
    if license is not None:
        _check_kind(Notes("license", findings), license, tee, options.emulate)
    memory_gib = _memory_gib(notes, image, package, options.memory_gib)
    needed, since = _QEMU_NEEDS[tee]
    qemu, models = Qemu(PROGRAM, max(since, (10, 0))), set(_CPU_MODELS)  # For showing the options.
    with notes.catching("Install QEMU."):
        qemu = Qemu.find(options.qemu)
        if not options.emulate and needed in qemu.knows("-object"):
            models = qemu.knows("-cpu")
        elif not options.emulate:
            notes.problem(
                f"QEMU {qemu.version[0]}.{qemu.version[1]} cannot start a {tee} VM.",
                f"Install QEMU {since[0]}.{since[1]} or later, or name one with --qemu.",
            )
    if options.emulate:
        cpu = options.cpu or EMULATED_CPU
    else:
        host.check(notes, tee, memory_gib)
        cpu = options.cpu or ("host" if tee == TDX else _snp_model(host, models))
        _check_listed(Notes("license", findings), image, license, tee, options.vcpus, cpu)
    return Plan(
        image,
        host,
        qemu,
        tee,
        options.emulate,
        options.vcpus,
        cpu,
        memory_gib,
        options.boot_seconds,
        findings,
    )


def _likely_tee(host: Host, license: License | None) -> str:
    kinds = license.terms.tees if license and not license.terms.is_simulated else [host.tee]
    return host.tee if host.tee in kinds else kinds[0]


def _snp_model(host: Host, known: set[str]) -> str:
    own = f"EPYC-{host.product}"
    usable = _CPU_MODELS[_CPU_MODELS.index(own) :] if own in _CPU_MODELS else ()
    return next((model for model in usable if model in known), _CPU_MODELS[-1])


def _check_package(notes: Notes, image: Image, package: SignedPackage) -> None:
    signer, described = package.manifest.root.fingerprint, image.description
    if signer != described.signer:
        notes.problem(
            f"The package is signed by {signer}, but the image accepts only {described.signer}.",
            "Check that both came from the same vendor.",
        )
    if described.engine == "onnx" and not package.manifest.has_onnx:
        notes.problem(
            "The image runs ONNX, and the package has no graph.",
            "Ask the vendor for an image built with --engine torch.",
        )


def _check_kind(notes: Notes, license: License, tee: str, is_emulated: bool) -> None:
    kinds = " or ".join(license.terms.tees)
    if license.terms.is_simulated and not is_emulated:
        notes.problem(
            "The licence is simulated, and the image refuses that on hardware.", "Add --emulate."
        )
    elif not license.terms.is_simulated and (is_emulated or tee not in license.terms.tees):
        notes.problem(
            f"The licence is for {kinds}, and this VM is {'emulated' if is_emulated else tee}.",
            "Emulation takes a simulated licence." if is_emulated else None,
        )


def _memory_gib(
    notes: Notes, image: Image, package: SignedPackage | None, asked: int | None
) -> int:
    shard = package.folder / SHARD_FILE if package else None
    shard_bytes = shard.stat().st_size if shard and shard.exists() else 0
    unpacked = image.description.unpacked_bytes
    # The kernel lets the initrd's files take only half of the memory.
    needed = unpacked + max(unpacked, least_bytes(shard_bytes))
    least = (_KERNEL_BYTES + needed) / (1 - _KERNEL_SHARE)
    if asked is None:
        # A power of two, so that few packages need an RTMR 0 of their own: it varies with memory.
        return 1 << math.ceil(math.log2((least + _WORKING_BYTES) / 2**30))
    if asked << 30 < least:
        notes.problem(
            f"{asked} GiB of memory is too little for this VM.",
            f"Give --memory-gib {math.ceil(least / 2**30)} or more.",
        )
    return asked


def _check_listed(
    notes: Notes, image: Image, license: License | None, tee: str, vcpus: int, cpu: str
) -> None:
    """Only warnings, since the vendor's ledger may hold later terms than this file."""
    policy = license.terms.hardware if license else None
    if tee == TDX:
        tdx = image.description.tdx
        registers = map(without_rtmr0, policy.measurements if policy else [])
        is_listed = [tdx.mrtd, tdx.rtmr1, tdx.rtmr2] in registers
    else:
        predicted = {
            (each.vcpus, each.cpu): each.measurement
            for each in image.description.sev_snp
            if each.guest_features == GUEST_FEATURES
        }
        if (vcpus, cpu) not in predicted:
            counts, models = (
                ", ".join(map(str, sorted(set(each)))) for each in zip(*predicted, strict=True)
            )
            notes.warning(
                f"The image predicts no measurement for --vcpus {vcpus} --cpu {cpu}.",
                f"It does for {counts} vCPUs of {models}.",
            )
            return
        is_listed = policy is not None and predicted[vcpus, cpu] in policy.measurements
    if policy is not None and not is_listed:
        notes.warning(
            f"The licence file does not list this image's measurement for such a {tee} VM.",
            "Check that the image is the one that the licence was issued for.",
        )
