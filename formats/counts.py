"""Counts of tokens, as people type them."""

import re

from semiopen.formats.errors import SemiOpenError

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def read_count(
    value: int | str, what: str, *, least: int = 1, error: type[SemiOpenError] = SemiOpenError
) -> int:
    if isinstance(value, int):
        count = value
    elif found := re.fullmatch(r"(\d{1,16})([kmbt]?)", value.strip().replace("_", "").lower()):
        count = int(found[1]) * _MULTIPLES[found[2]]
    else:
        raise error(f"{what} cannot be {value!r}.", "Write it as 250000, 500k, 20M or 1B.")
    if not least <= count < 2**53:
        raise error(f"{what} must be at least {least}, and below 2^53.")
    return count
