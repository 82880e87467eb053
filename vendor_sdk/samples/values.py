"""The values that records are made of, whichever container they came from."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from semiopen.vendor_sdk.samples.place import Place, name_list


@dataclass(frozen=True, slots=True)
class JsonNumber:
    """A JSON number as it was spelled, so that 1.50 reads the same as in a CSV cell."""

    spelling: str


@dataclass(frozen=True, slots=True)
class Fields:
    """A JSON object or table row. It keeps repeated names, which a dict would hide."""

    pairs: list[tuple[str, object]]

    def names(self) -> set[str]:
        return {fold(name) for name, _ in self.pairs}

    def by_name(self, place: Place) -> dict[str, object]:
        refuse_repeats((name for name, _ in self.pairs), "key", place)
        return {fold(name): value for name, value in self.pairs}


@dataclass(frozen=True, slots=True)
class FileRecord:
    place: Place
    value: object


# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(
    object_pairs_hook=Fields,
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    parse_constant=lambda _: None,
)


def spelling(value: object) -> str | None:
    """Return a string, number, boolean or null as a table's cell holds it, and None for others."""
    if isinstance(value, JsonNumber):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    return (value or "") if isinstance(value, str | None) else None


def fold(name: str) -> str:
    return name.strip().casefold()


def refuse_repeats(names: Iterable[str], noun: str, place: Place) -> None:
    folded = [fold(name) for name in names]
    if len(set(folded)) < len(folded):
        repeated = [name for name, count in Counter(folded).items() if count > 1]
        raise place.error(
            f"has the same {noun} twice{name_list(repeated)}",
            "Remove or rename one; case does not tell names apart.",
        )
