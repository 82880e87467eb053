"""The checks of a request that need no database."""

import datetime

from semiopen.formats.licensing.key_release import SIMULATED, Check, Request
from semiopen.formats.licensing.license import Terms
from semiopen.vendor_sdk.evidence.policy import policy_failures
from semiopen.vendor_sdk.evidence.verifier import EvidenceVerifier
from semiopen.vendor_sdk.granting.grant_signing import Failures
from semiopen.vendor_sdk.ledger.records import AttestedHardware, LicenseState, LicenseUsage


def check_in_force(state: LicenseState, now: int, failures: Failures) -> None:
    end = datetime.datetime.fromtimestamp(state.terms.expires, datetime.UTC)
    for check, passed, reason in (
        (Check.LICENSE, state.moved_at is None, "The licence has moved to a broker's ledger."),
        (Check.REVOCATION, state.revoked_at is None, "The licence is revoked."),
        (Check.EXPIRY, now < end.timestamp(), f"The licence expired at {end:%Y-%m-%d %H:%M} UTC."),
    ):
        failures.require(check, passed, reason)


def none_left(usage: LicenseUsage) -> str:
    if not (usage.leased_tokens or usage.lost_tokens):
        return f"The licence's {usage.tokens:,} tokens are spent."
    return (
        f"None of the licence's {usage.tokens:,} tokens is free: {usage.used_tokens:,} are used, "
        f"{usage.leased_tokens:,} are leased to enclaves, and {usage.lost_tokens:,} were lost with "
        "enclaves that sent no statement."
    )


def check_evidence(
    verifier: EvidenceVerifier, request: Request, terms: Terms, now: int, failures: Failures
) -> AttestedHardware:
    evidence, machine = request.evidence, AttestedHardware()
    reason = f"The licence permits {' and '.join(terms.tees)}, not {evidence.tee}."
    failures.require(Check.TEE_KIND, evidence.tee in terms.tees, reason)
    if evidence.tee == SIMULATED:
        report_data: str | None = evidence.report.hex()
    elif terms.hardware is None:
        return machine
    else:
        appraisal = verifier.appraise(evidence, now)
        found = policy_failures(appraisal, terms.hardware)
        for check, reasons in (
            (Check.AUTHENTICITY, appraisal.failures),
            (Check.MEASUREMENT, found.measurement),
            (Check.CHIP, found.chip),
            (Check.TCB, found.tcb),
        ):
            failures.require(check, not reasons, " ".join(reasons))
        report_data = appraisal.report_data
        machine = AttestedHardware(appraisal.measurement, appraisal.chip_id)
    is_bound = report_data == request.claims.report_data.hex()
    failures.require(Check.BINDING, is_bound, "The evidence does not bind these claims.")
    return machine
