"""From what a vendor types to the terms of a licence."""

import datetime
import os
import re
import warnings
from collections.abc import Sequence
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.counts import read_count
from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import Broker
from semiopen.formats.tee.hardware_policy import HARDWARE_KINDS
from semiopen.formats.text import read_carried
from semiopen.formats.wire.connection_file import is_loopback

When = str | datetime.date | datetime.timedelta
"""A moment, a day (to its end, in UTC), or a span such as `90d`."""

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_count(value: int | str, what: str) -> int:
    return read_count(value, what, error=LicenseError)


def parse_seconds(value: str | datetime.timedelta, what: str) -> int:
    if isinstance(value, datetime.timedelta):
        return int(value.total_seconds())
    if found := re.fullmatch(r"(\d{1,9})([smhd])", value.strip()):
        return int(found[1]) * _SECONDS[found[2]]
    raise LicenseError(f"{what} cannot be {value!r}.", "Write it as 30s, 15m, 12h or 90d.")


def parse_expiry(value: When, start: int) -> int:
    """A Unix time. A span is counted from `start`, and a moment with no zone is in UTC."""
    if isinstance(value, str) and re.match(r"\d{4}-", text := value.strip()):
        kind = datetime.date if len(text) == 10 else datetime.datetime
        try:
            value = kind.fromisoformat(text)
        except ValueError:
            raise LicenseError(
                f"The expiry {value!r} is no date.", "Write it as 2030-12-31."
            ) from None
    if isinstance(value, datetime.datetime):
        return int(value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp())
    if isinstance(value, datetime.date):
        last_second = datetime.datetime.combine(value, datetime.time.max, datetime.UTC)
        return int(last_second.replace(microsecond=0).timestamp())
    try:
        return start + parse_seconds(value, "The expiry")
    except LicenseError as error:
        raise LicenseError(error.message, "Write it as 2030-12-31, or as a span: 90d.") from None


def check_tees(tees: Sequence[str], disclose_weights: bool, has_hardware_terms: bool) -> None:
    if not tees or not set(tees) <= {SIMULATED, *HARDWARE_KINDS}:
        raise LicenseError(f"The TEE must be one of {', '.join([*HARDWARE_KINDS, SIMULATED])}.")
    if SIMULATED not in tees:
        if disclose_weights:
            raise LicenseError("--disclose-weights is only for simulated enclaves.")
    elif set(tees) != {SIMULATED} or has_hardware_terms:
        raise LicenseError(
            "A licence is for simulated enclaves or for hardware, never both.",
            "Simulated evidence has no measurement, chip or TCB to check.",
        )
    elif not disclose_weights:
        raise LicenseError(
            "Simulated evidence can be forged, so this licence gives its holder the sealed "
            "weights, and no revocation undoes that.",
            "Pass --disclose-weights if you mean it.",
        )


def require_hardware(tees: Sequence[str]) -> None:
    if SIMULATED in tees:
        raise LicenseError(
            "A simulated licence checks no image or hardware, since its evidence can be forged.",
            "Issue one with --tee sev-snp or --tee tdx. To try an image under emulation, use a "
            "simulated licence without --image.",
        )


def one_or_more(value: StrPath | Sequence[StrPath] | None) -> list[str]:
    values = [value] if isinstance(value, str | os.PathLike) else value or ()
    return list(dict.fromkeys(map(str, values)))


def describe_broker(url: str | None, certificate_file: StrPath | None) -> Broker | None:
    if url is None:
        if certificate_file is not None:
            raise LicenseError("A broker's certificate needs the broker's address too.")
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(url)
    except ValueError:
        raise LicenseError(f"{url!r} is not an http or https address.") from None
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        warnings.warn(
            "Over plain http, onlookers can read the licence's terms and usage, though no key.",
            SemiOpenWarning,
            stacklevel=3,
        )
    certificate = None
    if certificate_file is not None:
        data = read_carried(certificate_file, 32 << 10, "The broker's certificate")
        try:
            # Written out afresh, so that a private key in the same file stays behind.
            found = x509.load_pem_x509_certificates(data)
        except ValueError:
            raise LicenseError(f"{certificate_file} holds no PEM certificate.") from None
        certificate = "".join(each.public_bytes(Encoding.PEM).decode() for each in found)
    return Broker.from_fields({"url": url, "certificate": certificate}, "The broker's address")
