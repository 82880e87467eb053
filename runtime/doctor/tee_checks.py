"""Whether this machine could pass a licence's hardware policy, going by its own report."""

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.licensing.license import License
from semiopen.runtime.doctor.findings import Notes
from semiopen.runtime.enclave.attestation import tsm
from semiopen.runtime.enclave.attestation.machine import OwnReport, look_at_machine

SIMULATED_WARNING = "The enclave is simulated: it protects nothing from its machine's owner."

_ELSEWHERE = "Run this in the vendor's VM, or give that enclave's file as --enclave."
_BOOT_THE_IMAGE = (
    "Boot the vendor's image, unchanged. If the vendor has moved the licence to a new image, ask "
    "for a fresh licence file."
)
_UPDATE_FIRMWARE = (
    "Update the host's firmware and microcode, and start the VM again. If they are the latest, "
    "tell the vendor."
)
_SET_UP_HOST = "Update the host's BIOS or change its settings, and restart the host."
_SEND_MACHINE = (
    "Send the vendor the machine file from `semiopen enclave probe IMAGE`, or from "
    "`semiopen evidence collect` in a VM that has a login."
)


def check_machine(notes: Notes, license: License | None) -> None:
    policy = license.terms.hardware if license else None
    if license and policy is None:
        notes.warning(SIMULATED_WARNING)
        return
    try:
        report = look_at_machine(tsm.KERNEL_FILES)
    except SemiOpenError as error:
        if license is None:
            notes.warning(f"{error.message} An enclave here can only be simulated.", error.hint)
        else:
            notes.problem(
                f"The licence is for {' or '.join(license.terms.tees)}. {error.message}",
                " ".join(filter(None, (_ELSEWHERE, error.hint))),
            )
        return
    check_report(notes, report, license)


def check_report(notes: Notes, report: OwnReport, license: License | None) -> None:
    """Judge a VM's report, in that VM or on its host."""
    machine, policy = report.machine, license.terms.hardware if license else None
    what = f"This is a {machine.tee} guest on {machine.product}"
    if license is None or policy is None:
        notes.ok(f"{what}.")
        return
    if machine.tee not in license.terms.tees:
        notes.problem(
            f"{what}, and the licence is for {' or '.join(license.terms.tees)}.",
            "Ask the vendor for a licence for this kind.",
        )
        return
    if policy.tcb_floors and machine.product not in policy.tcb_floors:
        notes.problem(
            f"{what}, and the licence permits only {', '.join(policy.tcb_floors)}.",
            f"Use such a host, or ask the vendor for a licence that permits {machine.product}.",
        )
        return
    faults = {
        _BOOT_THE_IMAGE: policy.measurement_failures(report.measurement)
        + ([] if report.vmpl is None else policy.vmpl_failures(report.vmpl)),
        _SEND_MACHINE: policy.chip_failures(machine.chip_id),
        _UPDATE_FIRMWARE: machine.firmware_failures(policy),
        _SET_UP_HOST: machine.platform_failures(policy),
    }
    for hint, failures in faults.items():
        for failure in failures:
            notes.problem(failure, hint)
    if not any(faults.values()):
        notes.ok(f"{what}, and its report fits the licence. Only the vendor checks its signature.")
