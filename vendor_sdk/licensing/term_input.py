"""From what a vendor types to the terms of a licence."""

import datetime
import os
import re
from collections.abc import Sequence

from semiopen.formats.counts import read_count
from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.key_release import SIMULATED, UNLIMITED
from semiopen.formats.tee.hardware_policy import HARDWARE_KINDS

When = str | datetime.date | datetime.timedelta
"""A moment, a day (to its end, in UTC), or a span such as `90d`."""

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_count(value: int | str, what: str) -> int:
    return read_count(value, what, error=LicenseError)


def parse_allowance(value: int | str, what: str) -> int:
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return UNLIMITED
    try:
        return parse_count(value, what)
    except LicenseError as error:
        raise LicenseError(error.message, "Write it as 250000, 20M, 1B or unlimited.") from None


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


def span_of(value: When | None) -> int | None:
    """In seconds, or None for a day or a moment, which ends the same whenever it is given."""
    if value is None:
        return None
    return span if (span := parse_expiry(value, 0)) != parse_expiry(value, 1) else None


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
