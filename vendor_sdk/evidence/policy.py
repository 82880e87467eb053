"""Holding an appraisal against a licence's hardware policy. An unknown fact never passes."""

from dataclasses import dataclass

from semiopen.formats.tee.hardware_policy import HardwarePolicy
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.kinds import KINDS, unknown_kind


@dataclass(frozen=True)
class PolicyFailures:
    measurement: list[str]
    chip: list[str]
    tcb: list[str]


def policy_failures(appraisal: Appraisal, policy: HardwarePolicy) -> PolicyFailures:
    """Says nothing of authenticity: the caller must also require `appraisal.ok`."""
    kind = KINDS.get(appraisal.tee)
    platform = kind.policy_failures(appraisal, policy) if kind else [unknown_kind(appraisal.tee)]
    tcbs = {"reported": appraisal.reported_tcb}
    if appraisal.launch_tcb != appraisal.reported_tcb:
        tcbs["launch"] = appraisal.launch_tcb
    return PolicyFailures(
        measurement=policy.measurement_failures(appraisal.measurement),
        chip=policy.chip_failures(appraisal.chip_id),
        tcb=platform + policy.floor_failures(appraisal.product, appraisal.variant, tcbs),
    )
