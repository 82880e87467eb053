"""A position in a user's file, and the one shape that every message about it takes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import DataError

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.-]{0,31}")
_MAX_NAMES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Place:
    path: Path
    line: int | None = None

    def __str__(self) -> str:
        name = str(self.path)
        shown = name if name.isprintable() else repr(name)
        return shown if self.line is None else f"Line {self.line} of {shown}"

    def at(self, line: int) -> "Place":
        return Place(self.path, line)

    def error(self, cause: str, hint: str) -> DataError:
        """`cause` finishes a sentence whose subject is this place."""
        return DataError(f"{self} {cause}.", hint)


def name_list(names: Iterable[str]) -> str:
    """Bracket field names for a message, leaving out keys that may be sample text."""
    plain = [name for name in names if _PLAIN_NAME.fullmatch(name)]
    return f" ({', '.join(plain[:_MAX_NAMES_SHOWN])})" if plain else ""
