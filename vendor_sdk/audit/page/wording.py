"""How numbers and names read on the page."""

import re
from collections.abc import Sequence

from semiopen.vendor_sdk.audit.results import Outcome

MISSING = "n/a"

# Controls and direction overrides could reorder the text around a name, and a lone surrogate
# cannot be written as UTF-8.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def visible(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:z,.1%}"


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None or interval is None:
        return percent(value)
    low, high = interval
    return f"{percent(value)} ({low * 100:z,.1f}\N{NBSP}to\N{NBSP}{high * 100:z,.1f})"


def points(difference: float | None) -> str:
    return MISSING if difference is None else f"{difference * 100:+z,.1f}"


def number(value: float | str | None) -> str:
    if value is None:
        return MISSING
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:z.4g}"


def compact(value: float) -> str:
    """A number short enough for an axis."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.4g}{suffix}"
    return f"{value:z.4g}"


def budget(outcome: Outcome) -> str:
    return f"budget {outcome.queries:,} tokens" if outcome.queries else "no queries"
