"""AMD's certificates and revocation lists, read into plain values. Reading proves nothing."""

import threading
import warnings
from dataclasses import dataclass
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa, utils
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from semiopen.formats.errors import FormatError
from semiopen.formats.tee.snp_report import SnpReport

_AMD_OID = "1.3.6.1.4.1.3704.1."
_LEVEL_OIDS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
_PEM_MARK = b"-----BEGIN "
# cryptography parses fields on first use, and these are its ways of refusing one.
_MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
_warning_filters = threading.Lock()


@dataclass(frozen=True)
class Certificate:
    parsed: x509.Certificate
    name: str
    serial: int
    sha256: str
    not_before: float
    not_after: float
    key: CertificatePublicKeyTypes
    extensions: dict[str, bytes]  # AMD's own, by the rest of their OID.

    @classmethod
    def of(cls, parsed: x509.Certificate) -> Self:
        names = parsed.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        return cls(
            parsed=parsed,
            name=str(names[0].value) if names else "",
            serial=parsed.serial_number,
            sha256=parsed.fingerprint(hashes.SHA256()).hex(),
            not_before=parsed.not_valid_before_utc.timestamp(),
            not_after=parsed.not_valid_after_utc.timestamp(),
            key=parsed.public_key(),
            extensions={
                extension.oid.dotted_string.removeprefix(_AMD_OID): extension.value.value
                for extension in parsed.extensions
                if extension.oid.dotted_string.startswith(_AMD_OID)
            },
        )

    @property
    def chip_id(self) -> bytes | None:
        """As a report gives it. Turin's has 8 bytes, and some come inside an OCTET STRING."""
        value = self.extensions.get("4", b"")
        if len(value) in (10, 66) and value[:2] == bytes([0x04, len(value) - 2]):
            value = value[2:]
        return value.ljust(64, b"\0") if len(value) in (8, 64) else None

    def level(self, part: str) -> int | None:
        value = self.extensions.get(_LEVEL_OIDS[part], b"")
        if len(value) not in (3, 4) or value[:2] != bytes([0x02, len(value) - 2]):
            return None
        return int.from_bytes(value[2:], "big", signed=True)

    def is_current(self, now: int) -> bool:
        return self.not_before <= now <= self.not_after

    def issued(self, other: "Certificate") -> bool:
        try:
            other.parsed.verify_directly_issued_by(self.parsed)
        except (InvalidSignature, *_MALFORMED):
            return False
        return True

    def signed(self, report: SnpReport) -> bool:
        key = self.key
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp384r1":
            return False
        signature = utils.encode_dss_signature(*report.signature)
        try:
            key.verify(signature, report.signed_bytes, ec.ECDSA(hashes.SHA384()))
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class RevocationList:
    parsed: x509.CertificateRevocationList
    issuer: x509.Name
    next_update: float | None
    serials: frozenset[int]

    def is_signed_by(self, root: Certificate) -> bool:
        try:
            key = root.key
            return isinstance(key, rsa.RSAPublicKey) and self.parsed.is_signature_valid(key)
        except _MALFORMED:
            return False


def load_certificates(data: bytes, what: str) -> list[Certificate]:
    """One certificate in DER, or any number in PEM."""
    with _warning_filters:
        # AMD gives every VCEK the serial 0. catch_warnings would undo other threads' filters.
        warnings.filterwarnings("ignore", "Parsed a serial number", module=__name__)
        try:
            if _PEM_MARK in data:
                return [Certificate.of(each) for each in x509.load_pem_x509_certificates(data)]
            return [Certificate.of(x509.load_der_x509_certificate(data))]
        except _MALFORMED:
            raise FormatError(f"{what} is not a certificate in PEM or DER.") from None


def load_revocation_list(data: bytes, what: str) -> RevocationList:
    try:
        crl = (x509.load_pem_x509_crl if _PEM_MARK in data else x509.load_der_x509_crl)(data)
        return RevocationList(
            parsed=crl,
            issuer=crl.issuer,
            next_update=crl.next_update_utc.timestamp() if crl.next_update_utc else None,
            serials=frozenset(entry.serial_number for entry in crl),
        )
    except _MALFORMED:
        raise FormatError(f"{what} is not a revocation list in PEM or DER.") from None
