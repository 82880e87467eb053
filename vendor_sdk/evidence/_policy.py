"""Holding an appraisal against a licence's hardware policy. An unknown fact never passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.hardware import TDX, HardwarePolicy, is_masked
from semiopen.vendor_sdk.evidence._appraisal import Appraisal


@dataclass(frozen=True)
class PolicyFailures:
    measurement: list[str]
    chip: list[str]
    tcb: list[str]


def policy_failures(appraisal: Appraisal, policy: HardwarePolicy) -> PolicyFailures:
    """Says nothing of authenticity: the caller must also require `appraisal.ok`."""
    if appraisal.tee == TDX:
        platform = status_failures(appraisal, policy.tdx_statuses)
    else:
        platform = _vmpl_failures(appraisal.vmpl, policy.vmpl)
    return PolicyFailures(
        measurement=_measurement_failures(appraisal.measurement, policy.measurements),
        chip=_chip_failures(appraisal.chip_id, policy.chip_ids),
        tcb=platform + _floor_failures(appraisal, policy.tcb_floors),
    )


def status_failures(appraisal: Appraisal, permitted: Sequence[str]) -> list[str]:
    if appraisal.tdx_status in permitted:
        return []
    status = appraisal.tdx_status or "unknown"
    return [f"The TDX TCB status is {status}; permitted: {', '.join(permitted) or 'none'}."]


def _vmpl_failures(vmpl: int | None, expected: int) -> list[str]:
    if vmpl == expected:
        return []
    return [f"The report's VMPL is {'unknown' if vmpl is None else vmpl}, not {expected}."]


def _measurement_failures(measurement: str | None, permitted: Sequence[str]) -> list[str]:
    if measurement is None:
        return ["The evidence gives no measurement."]
    if measurement not in permitted:
        return [f"The measurement {measurement} is not one that the licence lists."]
    return []


def _chip_failures(chip_id: str | None, permitted: Sequence[str]) -> list[str]:
    if not permitted:
        return []
    if chip_id is None or is_masked(chip_id):
        return ["The evidence does not show its chip id, and the licence lists chips."]
    if chip_id not in permitted:
        return [f"The chip {chip_id} is not one that the licence lists."]
    return []


def _floor_failures(appraisal: Appraisal, floors: dict[str, dict[str, int]]) -> list[str]:
    if not floors:
        return []
    if appraisal.product not in floors:
        product = appraisal.product or "an unknown product"
        return [f"The licence sets TCB floors, but none for {product}."]
    tcbs = {"reported": appraisal.reported_tcb}
    if appraisal.launch_tcb != appraisal.reported_tcb:
        tcbs["launch"] = appraisal.launch_tcb
    failures = []
    for which, tcb in tcbs.items():
        for part, floor in floors[appraisal.product].items():
            level = (tcb or {}).get(part)
            if level is None:
                failures.append(f"The {which} TCB has no part named {part}.")
            elif level < floor:
                failures.append(f"The {which} TCB has {part}={level}, below the floor of {floor}.")
    return failures
