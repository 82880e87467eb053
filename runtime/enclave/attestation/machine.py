"""What a vendor needs to know of this VM to tie a licence to it."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from semiopen.formats.errors import EnclaveError, FormatError
from semiopen.formats.licensing.key_release import Evidence
from semiopen.formats.tee.hardware_policy import SEV_SNP, TDX, TDX_PRODUCT, Machine, split_tcb
from semiopen.formats.tee.snp_report import SnpReport, product_of_cpu
from semiopen.formats.tee.tdx_quote import TdxQuote
from semiopen.runtime.enclave.attestation.tsm import KERNEL_FILES, TsmAttester, TsmFiles

_CPUINFO = Path("/proc/cpuinfo")
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# In DER: the OID 1.2.840.113741.1.13.1.1, then an OCTET STRING of 16 bytes.
_PPID = re.compile(rb"\x06\x0a\x2a\x86\x48\x86\xf8\x4d\x01\x0d\x01\x01\x04\x10(.{16})", re.DOTALL)


@dataclass(frozen=True)
class OwnReport:
    """As the report has it, with no signature checked."""

    machine: Machine
    measurement: str
    vmpl: int | None


def collect_evidence() -> Machine:
    """Describe the confidential VM that this process runs in, so that a vendor can license it.

    The function asks the hardware for a report, which takes root in an SEV-SNP or TDX guest.

    Returns:
        The description holds `tee`, `product`, `chip_id` and the firmware levels in `tcb`. For
        SEV-SNP it also holds `cpuid`, `mitigation_bits` and `platform_bits`. Its `to_bytes()` gives
        the file for the vendor's `semiopen license issue --machine`. It is unsigned, and holds no
        measurement.

    Raises:
        EnclaveError: This machine gives no report, or its processor is not supported.
    """
    return look_at_machine(KERNEL_FILES).machine


def look_at_machine(files: TsmFiles) -> OwnReport:
    return describe_report(TsmAttester(files).attest(secrets.token_bytes(64)))


def describe_report(evidence: Evidence, product: str | None = None) -> OwnReport:
    """Read a report or quote, in the VM that made it or on that VM's host.

    An SEV-SNP report of version 2 names no processor. It is taken to come from `product` or, with
    none, from this machine's.
    """
    if evidence.tee == SEV_SNP:
        return _describe_snp(evidence.report, product)
    if evidence.tee == TDX:
        return _describe_tdx(evidence.report)
    raise EnclaveError(f"Evidence of the kind {evidence.tee} describes no machine.")


def _describe_snp(data: bytes, product: str | None) -> OwnReport:
    report = SnpReport.parse(data)
    if report.cpu or product is None:
        product = _product_of(*report.cpu or _cpu_of_this_machine())
    reported, launch = (split_tcb(product, tcb) for tcb in (report.reported_tcb, report.launch_tcb))
    # A policy binds both the launch and the present, so only the lower lets this very VM pass.
    tcb = {part: min(level, launch[part]) for part, level in reported.items()}
    mitigated, at_launch = report.mitigation_bits, report.launch_mitigation_bits or ()
    machine = Machine(
        tee=SEV_SNP,
        product=product,
        chip_id=report.chip_id.hex(),
        tcb=tcb,
        cpuid=report.cpuid,
        mitigation_bits=mitigated and [bit for bit in mitigated if bit in at_launch],
        platform_bits=report.platform_bits,
    )
    return OwnReport(machine, report.measurement.hex(), report.vmpl)


def _product_of(family: int, model: int) -> str:
    product = product_of_cpu(family, model)
    if product is None:
        raise EnclaveError(
            f"CPU family {family:#x}, model {model:#x} is not an AMD Milan, Genoa or Turin."
        )
    return product


def cpu_in(cpuinfo: str) -> tuple[int, int] | None:
    """The processor's family and model, from the text of /proc/cpuinfo."""
    found = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)$", cpuinfo, re.M | re.ASCII)
    return (int(found[1]), int(found[2])) if found else None


def _cpu_of_this_machine() -> tuple[int, int]:
    if (cpu := cpu_in(_CPUINFO.read_text(errors="replace"))) is None:
        raise EnclaveError(f"Neither the report nor {_CPUINFO} names the processor.")
    return cpu


def _describe_tdx(data: bytes) -> OwnReport:
    try:
        quote = TdxQuote.parse(data)
    except FormatError as error:
        raise EnclaveError(error.message) from None
    machine = Machine(tee=TDX, product=TDX_PRODUCT, chip_id=_find_ppid(data).hex(), tcb=quote.tcb)
    return OwnReport(machine, quote.measurement, None)


def _find_ppid(quote: bytes) -> bytes:
    """From the PCK certificate, the first in the quote. The customer's VM needs no dcap-qvl."""
    pem = _PEM_CERTIFICATE.search(quote)
    try:
        body = x509.load_pem_x509_certificate(pem[0]).tbs_certificate_bytes if pem else b""
    except (ValueError, x509.InvalidVersion):
        body = b""
    found = _PPID.search(body)
    if found is None:
        raise EnclaveError(
            "The TDX quote holds no PCK certificate with a PPID.",
            "Have the host's quote generation service embed the PCK certificate chain.",
        )
    return found[1]
