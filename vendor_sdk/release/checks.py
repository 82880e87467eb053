"""The checks of a request that need no database."""

import datetime
from dataclasses import dataclass

from semiopen.formats.license import Terms
from semiopen.formats.release import SIMULATED, Check, Request
from semiopen.vendor_sdk.evidence import EvidenceVerifier, policy_failures
from semiopen.vendor_sdk.release.accounts import LicenseState
from semiopen.vendor_sdk.release.grants import Failures


@dataclass(frozen=True)
class Platform:
    measurement: str | None = None
    chip_id: str | None = None


def check_in_force(state: LicenseState, now: int, failures: Failures) -> None:
    end = datetime.datetime.fromtimestamp(state.terms.expires, datetime.UTC)
    for check, passed, reason in (
        (Check.LICENSE, state.moved_at is None, "The licence has moved to a broker's ledger."),
        (Check.REVOCATION, state.revoked_at is None, "The licence is revoked."),
        (Check.EXPIRY, now < end.timestamp(), f"The licence expired at {end:%Y-%m-%d %H:%M} UTC."),
    ):
        failures.require(check, passed, reason)


def all_spent(terms: Terms) -> str:
    return f"The licence's {terms.tokens:,} tokens are spent."


def check_evidence(
    verifier: EvidenceVerifier, request: Request, terms: Terms, now: int, failures: Failures
) -> Platform:
    evidence, machine = request.evidence, Platform()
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
        machine = Platform(appraisal.measurement, appraisal.chip_id)
    is_bound = report_data == request.claims.report_data.hex()
    failures.require(Check.BINDING, is_bound, "The evidence does not bind these claims.")
    return machine
