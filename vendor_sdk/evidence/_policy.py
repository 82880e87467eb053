"""Holding an appraisal against a licence's hardware policy. An unknown fact never passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.hardware import TDX, HardwarePolicy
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
        platform = policy.vmpl_failures(appraisal.vmpl)
    tcbs = {"reported": appraisal.reported_tcb}
    if appraisal.launch_tcb != appraisal.reported_tcb:
        tcbs["launch"] = appraisal.launch_tcb
    return PolicyFailures(
        measurement=policy.measurement_failures(appraisal.measurement),
        chip=policy.chip_failures(appraisal.chip_id),
        tcb=platform + policy.floor_failures(appraisal.product, tcbs),
    )


def status_failures(appraisal: Appraisal, permitted: Sequence[str]) -> list[str]:
    if appraisal.tdx_status in permitted:
        return []
    status = appraisal.tdx_status or "unknown"
    return [f"The TDX TCB status is {status}; permitted: {', '.join(permitted) or 'none'}."]
