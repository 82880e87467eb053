"""What a vendor needs to know of this VM to tie a licence to it."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from semiopen.formats.errors import EnclaveError
from semiopen.formats.hardware import SEV_SNP, TDX, TDX_PRODUCT, Machine, split_tcb
from semiopen.formats.snp_report import SnpReport, product_of_cpu
from semiopen.runtime.enclave.tsm import KERNEL_FILES, TsmAttester, TsmFiles

_CPUINFO = Path("/proc/cpuinfo")
_QUOTE_BODY_OFFSETS = {4: 48, 5: 54}  # By version. The body opens with TEE_TCB_SVN.
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# In DER: the OID 1.2.840.113741.1.13.1.1, then an OCTET STRING of 16 bytes.
_PPID = re.compile(rb"\x06\x0a\x2a\x86\x48\x86\xf8\x4d\x01\x0d\x01\x01\x04\x10(.{16})", re.DOTALL)
_TDX_MEASUREMENTS = (136, 328, 376, 424)  # MRTD and RTMR 0 to 2, within the body.


@dataclass(frozen=True)
class Platform:
    """As the report has it, with no signature checked."""

    machine: Machine
    measurement: str
    vmpl: int | None


def collect_evidence(*, _files: TsmFiles = KERNEL_FILES) -> Machine:
    """This VM's TEE kind, chip id and TCB, for the vendor's `license issue --machine`."""
    return look_at_machine(_files).machine


def look_at_machine(files: TsmFiles) -> Platform:
    evidence = TsmAttester(files).attest(secrets.token_bytes(64))
    describe = _describe_snp if evidence.tee == SEV_SNP else _describe_tdx
    return describe(evidence.report)


def _describe_snp(data: bytes) -> Platform:
    report = SnpReport.parse(data)
    family, model = report.cpu or _cpu_of_this_machine()
    product = product_of_cpu(family, model)
    if product is None:
        raise EnclaveError(
            f"CPU family {family:#x}, model {model:#x} is not an AMD Milan, Genoa or Turin."
        )
    reported, launch = (split_tcb(product, tcb) for tcb in (report.reported_tcb, report.launch_tcb))
    # A floor binds both, so only the lower of each part lets this very VM pass.
    tcb = {part: min(level, launch[part]) for part, level in reported.items()}
    machine = Machine(tee=SEV_SNP, product=product, chip_id=report.chip_id.hex(), tcb=tcb)
    return Platform(machine, report.measurement.hex(), report.vmpl)


def _cpu_of_this_machine() -> tuple[int, int]:
    found = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)$", _CPUINFO.read_text(), re.M)
    if found is None:
        raise EnclaveError(f"Neither the report nor {_CPUINFO} names the processor.")
    return int(found[1]), int(found[2])


def _describe_tdx(quote: bytes) -> Platform:
    version = int.from_bytes(quote[:2], "little")
    if version not in _QUOTE_BODY_OFFSETS:
        raise EnclaveError(f"The TDX quote has version {version}; this semiopen reads 4 and 5.")
    ppid, body = _find_ppid(quote), quote[_QUOTE_BODY_OFFSETS[version] :]
    tcb = split_tcb(TDX_PRODUCT, body)
    machine = Machine(tee=TDX, product=TDX_PRODUCT, chip_id=ppid.hex(), tcb=tcb)
    return Platform(machine, ":".join(body[at : at + 48].hex() for at in _TDX_MEASUREMENTS), None)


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
