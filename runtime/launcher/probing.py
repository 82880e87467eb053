"""`enclave probe`: booting an image with no cargo, to learn what its hardware says of it."""

import time
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.files import StrPath, user_path, write_private
from semiopen.formats.image.channel import GuestMessage
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.package.signed import open_package
from semiopen.formats.tee.hardware_policy import Machine
from semiopen.runtime.doctor.findings import Diagnosis, Notes
from semiopen.runtime.doctor.tee_checks import check_report
from semiopen.runtime.enclave.attestation.machine import OwnReport, describe_report
from semiopen.runtime.launcher.data_disk import data_disk
from semiopen.runtime.launcher.host import Host
from semiopen.runtime.launcher.plan import Plan, VmOptions, make_plan
from semiopen.runtime.launcher.vm import running

MACHINE_FILE, EVIDENCE_FILE, LOG_FILE = "machine.json", "evidence.bin", "vm.log"


@dataclass(frozen=True)
class ProbeResult(Diagnosis):
    """This is what `probe_image` saw. It has the `findings` and `ok` of `doctor`'s result.

    Attributes:
        output: This folder holds the VM's log and, from hardware, machine.json and evidence.bin.
        machine: This is what machine.json says, or None if the VM gave no report.
        measurement: This is the report's, as a licence lists it. No signature has been checked.
    """

    output: Path
    machine: Machine | None
    measurement: str | None


def probe_image(
    image: StrPath,
    package: StrPath | None = None,
    *,
    output: StrPath = "probe",
    license: StrPath | None = None,
    emulate: bool = False,
    tee: str | None = None,
    vcpus: int = VmOptions.vcpus,
    cpu: str | None = None,
    memory_gib: int | None = None,
    qemu: StrPath | None = None,
    boot_seconds: int = VmOptions.boot_seconds,
) -> ProbeResult:
    """Boot an image as `launch_enclave` would, take a report from its hardware, and halt it.

    This asks for no key and spends no tokens. Whatever is wrong with the host or the VM comes back
    as a finding. Each keyword is the option of `semiopen enclave probe` that has the same name.

    Args:
        image: This is the folder that `build_image` wrote.
        package: With this folder, the VM gets the memory that its launch would.
    """
    options = VmOptions.among(locals())
    signed = None if package is None else open_package(user_path(package).absolute())
    licensed = None if license is None else read_license(license)
    plan = make_plan(image, signed, licensed, options, Host())
    folder, report = user_path(output).absolute(), None
    if Diagnosis(plan.findings).ok:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (MACHINE_FILE, EVIDENCE_FILE):  # An earlier VM's must not pass for this one's.
            (folder / name).unlink(missing_ok=True)
        notes = Notes("enclave", plan.findings)
        with notes.catching(f"The VM's log is {folder / LOG_FILE}."):
            started = _boot(plan, folder)
            notes.ok(f"{plan.shape}, boots the image.")
            report = _keep_report(plan, started, licensed, folder)
    machine, measurement = (report.machine, report.measurement) if report else (None, None)
    return ProbeResult(plan.findings, folder, machine, measurement)


def _boot(plan: Plan, folder: Path) -> GuestMessage:
    with data_disk(folder) as disk, running(plan, disk, {}, folder / LOG_FILE) as vm:
        started = vm.await_start(plan.boot_seconds)
        ended = vm.receive(time.monotonic() + plan.boot_seconds)
        vm.await_halt()
    if ended.problem is not None:
        raise ended.problem.to_error()
    return started


def _keep_report(
    plan: Plan, started: GuestMessage, license: License | None, folder: Path
) -> OwnReport | None:
    notes = Notes("tee", plan.findings)
    if started.evidence is None:
        if plan.is_emulated:
            notes.warning("An emulated VM has no report to give, and protects nothing.")
        elif problem := started.problem:
            notes.problem(f"The VM says: {problem.message}", problem.hint)
        else:
            notes.problem("The VM gave no report.", None)
        return None
    write_private(folder / EVIDENCE_FILE, started.evidence.report)
    report = describe_report(started.evidence)
    write_private(folder / MACHINE_FILE, report.machine.to_bytes(indent=2))
    check_report(notes, report, license)
    return report
