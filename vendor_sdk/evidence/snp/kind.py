"""AMD SEV-SNP as a kind of TEE."""

import dataclasses

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import CHIP_ID_DIGITS, SEV_SNP, HardwarePolicy
from semiopen.formats.tee.snp_report import REPORT_BYTES, SnpReport
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.snp.certificates import load_certificates, load_revocation_list
from semiopen.vendor_sdk.evidence.snp.gathering import gather_and_endorse, host_certificates
from semiopen.vendor_sdk.evidence.snp.report_checks import appraise_report, endorse
from semiopen.vendor_sdk.evidence.tee_kind import EvidenceFiles, Supplies, TeeKind, read_named

_TURIN_ID_DIGITS = 16  # As AMD's certificates give it. Reports pad it with zeros.


class SevSnp(TeeKind):
    name = SEV_SNP
    measurement_pattern = r"[0-9a-f]{96}"
    measurement_form = "96 hex digits"

    def appraise(self, evidence: Evidence, supplies: Supplies, now: int) -> Appraisal:
        report = SnpReport.parse(evidence.report)
        offered, notes = host_certificates(evidence.certificates)
        endorsement = gather_and_endorse(report, offered, [], supplies, now, notes)
        return appraise_report(report, endorsement)

    def recognises(self, data: bytes) -> bool:
        return len(data) == REPORT_BYTES

    def appraise_file(
        self, evidence: Evidence, files: EvidenceFiles, supplies: Supplies | None, now: int
    ) -> Appraisal:
        if files.collateral is not None:
            raise SemiOpenError(
                f"{files.evidence} is an SEV-SNP report; collateral is for TDX quotes."
            )
        certificates = [
            certificate
            for path in (files.cert, files.chain)
            if path is not None
            for certificate in load_certificates(read_named(path), str(path))
        ]
        crl = files.crl
        crls = [] if crl is None else [load_revocation_list(read_named(crl), str(crl))]
        try:
            report = SnpReport.parse(evidence.report)
        except FormatError as error:
            return Appraisal(SEV_SNP, failures=[error.message])
        offered, notes = host_certificates(evidence.certificates)
        certificates += offered
        if supplies is None:
            endorsement = endorse(report, certificates, crls, now)
        else:
            endorsement = gather_and_endorse(report, certificates, crls, supplies, now, notes)
        authority = endorsement.authority
        if authority is not None and not all(map(authority.is_subject_to, crls)):
            failures = [*endorsement.failures, f"{crl} is not the list of {authority.root.name}."]
            endorsement = dataclasses.replace(endorsement, failures=failures)
        return appraise_report(report, endorsement)

    def policy_failures(self, appraisal: Appraisal, policy: HardwarePolicy) -> list[str]:
        vectors = {"current": appraisal.mitigation_bits, "launch": appraisal.launch_mitigation_bits}
        return [
            *policy.vmpl_failures(appraisal.vmpl),
            *policy.mitigation_failures(appraisal.product, vectors),
            *policy.platform_failures(appraisal.product, appraisal.platform_bits),
        ]

    def parse_chip_id(self, digits: str) -> str | None:
        if len(digits) == _TURIN_ID_DIGITS:
            digits = digits.ljust(CHIP_ID_DIGITS[SEV_SNP], "0")
        return super().parse_chip_id(digits)
