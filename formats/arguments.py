"""Arguments that take one value or several."""

from collections.abc import Sequence
from typing import TypeVar, cast

_T = TypeVar("_T")


def as_list(given: _T | Sequence[_T]) -> list[_T]:
    is_many = isinstance(given, Sequence) and not isinstance(given, str)
    return list(cast(Sequence[_T], given)) if is_many else [cast(_T, given)]
