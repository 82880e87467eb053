"""From a certificate up to one of AMD's pinned roots."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.tee.snp_report import VCEK
from semiopen.vendor_sdk.evidence.snp.certificates import Certificate, RevocationList

# SHA-256 of each ARK's DER. Trust starts here alone: nothing may add to this table.
_PINNED_ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "Milan",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "Genoa",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "Turin",
}


@dataclass(frozen=True)
class Authority:
    """A pinned ARK, and an ASK or ASVK that it issued."""

    product: str
    root: Certificate
    intermediate: Certificate

    def failures(self, crls: Sequence[RevocationList], now: int) -> list[str]:
        failures = date_failures(self.root, now) + date_failures(self.intermediate, now)
        for crl in filter(self.is_subject_to, crls):
            if not crl.is_signed_by(self.root):
                failures.append(f"The revocation list is not signed by {self.root.name}.")
            elif self.intermediate.serial in crl.serials:
                failures.append(f"AMD has revoked the certificate {self.intermediate.name}.")
            elif crl.next_update is not None and now > crl.next_update:
                failures.append(f"The revocation list expired on {_day(crl.next_update)}.")
        return failures

    def is_subject_to(self, crl: RevocationList) -> bool:
        return crl.issuer == self.root.parsed.subject


def find_authorities(certificates: Sequence[Certificate], signer: str) -> list[Authority]:
    """Those among `certificates` that may issue a key of the kind `signer`."""
    prefix = "SEV-" if signer == VCEK else "SEV-VLEK-"
    distinct = {certificate.sha256: certificate for certificate in certificates}.values()
    return [
        Authority(product, root, intermediate)
        for root in distinct
        if (product := _PINNED_ROOTS.get(root.sha256))
        for intermediate in distinct
        if intermediate.name == prefix + product and root.issued(intermediate)
    ]


def date_failures(certificate: Certificate, now: int) -> list[str]:
    if now < certificate.not_before:
        start = _day(certificate.not_before)
        return [f"The certificate {certificate.name} is not valid until {start}."]
    if now > certificate.not_after:
        return [f"The certificate {certificate.name} expired on {_day(certificate.not_after)}."]
    return []


def _day(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time))
