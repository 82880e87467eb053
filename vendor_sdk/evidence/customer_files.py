"""What a customer sends of a VM: a raw report or quote, a request, or a machine file."""

from dataclasses import dataclass

from semiopen.formats.errors import FormatError, NewerFormatError, SemiOpenError
from semiopen.formats.files import StrPath, read_given
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, SIMULATED, Evidence, Request
from semiopen.formats.tee.hardware_policy import SEV_SNP, Machine
from semiopen.formats.tee.snp_report import REPORT_BYTES, SnpReport
from semiopen.formats.text import as_utf8
from semiopen.runtime.enclave.attestation.machine import describe_report
from semiopen.vendor_sdk.evidence.kinds import KINDS
from semiopen.vendor_sdk.evidence.snp.chain import find_authorities
from semiopen.vendor_sdk.evidence.snp.gathering import host_certificates
from semiopen.vendor_sdk.evidence.tee_kind import read_named


@dataclass(frozen=True)
class SentMachine:
    """Nothing here is verified, so the measurement may be compared, and never listed."""

    path: StrPath
    machine: Machine
    unverified_measurement: str | None = None


def read_evidence(path: StrPath) -> tuple[Evidence, bytes | None]:
    """With the report data that the evidence must hold, if it is a request's."""
    data = read_named(path)
    if found := _find_evidence(data, path):
        return found
    hint = (
        f"Give the raw bytes, not hex or base64. A report has {REPORT_BYTES} bytes; "
        f"this file has {len(data)}."
    )
    if _names_format(as_utf8(data), Machine.FORMAT):
        hint = "A machine file holds no evidence. Give evidence.bin, or a request.json."
    raise FormatError(f"{path} is not an SEV-SNP report, a TDX quote or a request.", hint)


def read_machine(path: StrPath) -> SentMachine:
    data = read_given(path, MAX_MESSAGE_BYTES, "The machine file")
    if found := _find_evidence(data, path):
        return _describe(found[0], path)
    try:
        return SentMachine(path, Machine.parse(as_utf8(data), f"The machine file {path}"))
    except NewerFormatError:
        raise
    except FormatError as error:
        raise FormatError(
            error.message,
            "Ask for the file as `semiopen enclave probe` or `evidence collect` wrote it, "
            "unedited, or for the enclave's request.json.",
        ) from None


def _find_evidence(data: bytes, path: StrPath) -> tuple[Evidence, bytes | None] | None:
    text = as_utf8(data)
    if _names_format(text, Request.FORMAT):
        request = Request.parse(text, str(path))
        return request.evidence, request.claims.report_data
    if _names_format(text, Machine.FORMAT):  # It could have just the length of a report.
        return None
    kind = next((kind for kind in KINDS.values() if kind.recognises(data)), None)
    return (Evidence(tee=kind.name, report=data), None) if kind else None


def _names_format(text: bytes, name: str) -> bool:
    return text.lstrip().startswith(b"{") and f'"{name}"'.encode() in text


def _describe(evidence: Evidence, path: StrPath) -> SentMachine:
    if evidence.tee == SIMULATED:
        raise SemiOpenError(
            f"{path} comes from a simulated enclave, so it describes no machine.",
            "Ask for a file from a confidential VM.",
        )
    try:
        report = describe_report(evidence, _certified_product(evidence))
    except SemiOpenError as error:
        raise FormatError(f"{path} describes no machine. {error.message}", error.hint) from None
    return SentMachine(path, report.machine, report.measurement)


def _certified_product(evidence: Evidence) -> str | None:
    """For a report that names no processor, which must not be taken for the vendor's own."""
    if evidence.tee != SEV_SNP or (report := SnpReport.parse(evidence.report)).cpu:
        return None
    certificates, _ = host_certificates(evidence.certificates)
    products = {each.product for each in find_authorities(certificates, report.signer)}
    if len(products) != 1:
        raise FormatError(
            "Its report is of version 2, which names no processor, and no chain of certificates "
            "names one.",
            "Ask for a machine file, or for a host with newer firmware.",
        )
    return products.pop()
