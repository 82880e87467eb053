"""Reading a broker's TLS certificates from a file that the vendor gives."""

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.license import Broker
from semiopen.formats.text import read_carried


def read_certificates(path: StrPath) -> list[x509.Certificate]:
    data = read_carried(path, 64 << 10, "The broker's certificate")
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        raise LicenseError(f"{path} holds no PEM certificate.") from None


def certificates_as_pem(path: StrPath) -> str:
    """Written out afresh, so that a private key in the same file stays behind."""
    pem = "".join(each.public_bytes(Encoding.PEM).decode() for each in read_certificates(path))
    Broker.from_fields({"url": "https://broker", "certificate": pem}, str(path))  # For its limit.
    return pem
