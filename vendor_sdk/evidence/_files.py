"""Verifying a report or quote that lies in a file."""

import dataclasses
import time

from semiopen.formats.errors import FormatError, SemiOpenError
from semiopen.formats.files import StrPath, read_capped, user_path
from semiopen.formats.hardware import SEV_SNP, TDX, UP_TO_DATE, HardwarePolicy
from semiopen.formats.home import home_folder
from semiopen.formats.snp_report import REPORT_BYTES, SnpReport
from semiopen.vendor_sdk.evidence._amd_certificates import load_certificates, load_revocation_list
from semiopen.vendor_sdk.evidence._appraisal import Appraisal
from semiopen.vendor_sdk.evidence._folder import MAX_FILE_BYTES
from semiopen.vendor_sdk.evidence._policy import policy_failures, status_failures
from semiopen.vendor_sdk.evidence._snp import appraise_report, endorse
from semiopen.vendor_sdk.evidence._tdx import Quote
from semiopen.vendor_sdk.evidence._verifier import EvidenceVerifier

# Either marks a quote, so one damaged byte still gets a verdict.
_TDX_TEE_TYPE = bytes.fromhex("81000000")
_INTEL_VENDOR_ID = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")


def verify_evidence(
    file: StrPath,
    *,
    cert: StrPath | None = None,
    chain: StrPath | None = None,
    collateral: StrPath | None = None,
    crl: StrPath | None = None,
    at: int | None = None,
    download: bool = False,
    policy: HardwarePolicy | None = None,
    license: StrPath | None = None,
) -> Appraisal:
    """Appraise the SEV-SNP report or TDX quote in `file`, at the Unix time `at` or now.

    A report needs `cert`, its VCEK or VLEK, and `chain`, AMD's certificates above that; a quote
    needs `collateral`. `download` fetches and caches what is missing. Without `policy` or
    `license`, only authenticity, debug, migration and the TDX TCB status are checked.

    Evidence that fails gives an appraisal that is not `ok`. A file that cannot be used raises.
    """
    if policy is not None and license is not None:
        raise SemiOpenError("Give a policy or a licence, not both.")
    now = int(time.time() if at is None else at)
    verifier = EvidenceVerifier(home_folder() / "evidence") if download else None
    data = _read(file)
    if len(data) == REPORT_BYTES:
        if collateral is not None:
            raise SemiOpenError(f"{file} is an SEV-SNP report; collateral is for TDX quotes.")
        appraisal = _verify_report(data, cert, chain, crl, now, verifier)
    elif data[4:8] == _TDX_TEE_TYPE or data[12:28] == _INTEL_VENDOR_ID:
        if (cert, chain, crl) != (None, None, None):
            raise SemiOpenError(f"{file} is a TDX quote, which takes collateral, not certificates.")
        appraisal = _verify_quote(data, collateral, now, verifier)
    else:
        raise FormatError(
            f"{file} is neither an SEV-SNP report nor a TDX quote.",
            f"Give the raw bytes, not hex or base64. A report has {REPORT_BYTES} bytes; "
            f"this file has {len(data)}.",
        )
    if license is not None:
        more = _license_failures(appraisal, license)
    elif policy is not None:
        more = _all_policy_failures(appraisal, policy)
    else:
        more = status_failures(appraisal, [UP_TO_DATE]) if appraisal.tdx_status else []
    return dataclasses.replace(appraisal, failures=appraisal.failures + more)


def _verify_report(
    data: bytes,
    cert: StrPath | None,
    chain: StrPath | None,
    crl: StrPath | None,
    now: int,
    verifier: EvidenceVerifier | None,
) -> Appraisal:
    certificates = [
        certificate
        for path in (cert, chain)
        if path is not None
        for certificate in load_certificates(_read(path), str(path))
    ]
    crls = [] if crl is None else [load_revocation_list(_read(crl), str(crl))]
    try:
        report = SnpReport.parse(data)
    except FormatError as error:
        return Appraisal(SEV_SNP, failures=[error.message])
    endorsement = (verifier.endorse if verifier else endorse)(report, certificates, crls, now)
    authority = endorsement.authority
    if authority is not None and not all(map(authority.is_subject_to, crls)):
        failures = [*endorsement.failures, f"{crl} is not the list of {authority.root.name}."]
        endorsement = dataclasses.replace(endorsement, failures=failures)
    return appraise_report(report, endorsement)


def _verify_quote(
    data: bytes, collateral: StrPath | None, now: int, verifier: EvidenceVerifier | None
) -> Appraisal:
    try:
        quote = Quote(data)
    except FormatError as error:
        return Appraisal(TDX, failures=[error.message])
    if collateral is not None:
        return quote.appraise(_read(collateral), now)
    if verifier is not None:
        return verifier.appraise_quote(quote, now)
    return quote.refuse(f"No Intel collateral for FMSPC {quote.fmspc} was given.")


def _license_failures(appraisal: Appraisal, path: StrPath) -> list[str]:
    from semiopen.formats.license import read_license

    terms = read_license(path).terms
    if terms.hardware is None or appraisal.tee not in terms.tees:
        return [f"The licence permits {', '.join(terms.tees)}, not {appraisal.tee}."]
    return _all_policy_failures(appraisal, terms.hardware)


def _all_policy_failures(appraisal: Appraisal, policy: HardwarePolicy) -> list[str]:
    failures = policy_failures(appraisal, policy)
    return failures.measurement + failures.chip + failures.tcb


def _read(path: StrPath) -> bytes:
    try:
        return read_capped(user_path(path), MAX_FILE_BYTES)
    except OSError as error:
        raise SemiOpenError(f"{path} cannot be read: {error.strerror}.") from None
