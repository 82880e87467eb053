"""Intel TDX as a kind of TEE."""

import dataclasses

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import TDX, HardwarePolicy
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.tdx.intel_service import download_collateral
from semiopen.vendor_sdk.evidence.tdx.quote_checks import QuoteChecker
from semiopen.vendor_sdk.evidence.tee_kind import EvidenceFiles, Supplies, TeeKind, read_named

_MAKER = "intel"
_TEE_TYPE = bytes.fromhex("81000000")
_INTEL_VENDOR_ID = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")


class Tdx(TeeKind):
    name = TDX
    measurement_pattern = r"[0-9a-f]{96}(:[0-9a-f]{96}){3}"
    measurement_form = "MRTD:RTMR0:RTMR1:RTMR2, of 96 hex digits each"

    def appraise(self, evidence: Evidence, supplies: Supplies, now: int) -> Appraisal:
        """Takes no collateral from the host, which would pick the issue that suits it best."""
        return _gather_and_appraise(QuoteChecker(evidence.report), supplies, now)

    def recognises(self, data: bytes) -> bool:
        # Either marks a quote, so one damaged byte still gets a verdict.
        return data[4:8] == _TEE_TYPE or data[12:28] == _INTEL_VENDOR_ID

    def appraise_file(
        self, evidence: Evidence, files: EvidenceFiles, supplies: Supplies | None, now: int
    ) -> Appraisal:
        if (files.cert, files.chain, files.crl) != (None, None, None):
            raise SemiOpenError(
                f"{files.evidence} is a TDX quote, which takes collateral, not certificates."
            )
        try:
            quote = QuoteChecker(evidence.report)
        except FormatError as error:
            return Appraisal(TDX, failures=[error.message])
        if files.collateral is not None:
            return quote.appraise(read_named(files.collateral), now)
        if supplies is not None:
            return _gather_and_appraise(quote, supplies, now)
        return quote.refuse(f"No Intel collateral for FMSPC {quote.fmspc} was given.")

    def policy_failures(self, appraisal: Appraisal, policy: HardwarePolicy) -> list[str]:
        if appraisal.tdx_status in policy.tdx_statuses:
            return []
        status, permitted = appraisal.tdx_status or "unknown", ", ".join(policy.tdx_statuses)
        failure = f"The TDX TCB status is {status}; permitted: {permitted or 'none'}."
        if status.startswith("TDRelaunchAdvised"):
            failure += " The TDX module was updated after this VM started, so start the VM again."
        return [failure]

    def baseline_failures(self, appraisal: Appraisal) -> list[str]:
        # A quote that has no status did not verify, and its appraisal already says why.
        return self.policy_failures(appraisal, HardwarePolicy()) if appraisal.tdx_status else []


def _gather_and_appraise(quote: QuoteChecker, supplies: Supplies, now: int) -> Appraisal:
    folder, name = supplies.folder, f"{quote.fmspc}.json"
    if folder.has(_MAKER, name):
        appraisal = quote.appraise(folder.read(_MAKER, name), now)
    else:
        appraisal = quote.refuse(f"No Intel collateral for FMSPC {quote.fmspc} is at hand.")
    if appraisal.ok or supplies.downloader is None:
        return appraisal
    try:
        fresh = download_collateral(supplies.downloader, quote.fmspc, quote.ca)
    except SemiOpenError as error:
        return dataclasses.replace(appraisal, failures=[*appraisal.failures, error.message])
    appraisal = quote.appraise(fresh, now)
    if appraisal.ok:
        folder.keep(_MAKER, name, fresh)
    return appraisal
