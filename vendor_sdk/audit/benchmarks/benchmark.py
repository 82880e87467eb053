"""What every benchmark has, whether it comes from a file or from the harness."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, Literal, Protocol, TypeVar

from semiopen.formats.documents import Count, Record
from semiopen.formats.errors import SemiOpenError

_T = TypeVar("_T")


class Marks(Record):
    """One model's result on one benchmark."""

    kind: Literal["choice", "last-word", "harness"]
    group: str | None
    items: Count
    score: float
    chance: float
    per_item: list[float] | None  # None if the score is not a mean over items.


class Benchmark(Protocol):
    name: str

    def fingerprint(self) -> str:
        """Return all that decides the marks beside the texts, such as answers and prompts."""

    def texts(self) -> list[str]:
        """Return the text of every scored item, which has to be kept out of the queries."""

    def score(self, model: Any, tokenizer: Any) -> Marks:
        """Score a transformers causal language model that is in eval mode, on any device."""


def subset(items: Sequence[_T], max_items: int | None) -> list[_T]:
    """Pick the same items every time, in their order. A larger subset holds a smaller one."""
    if max_items is not None and max_items < 1:
        raise SemiOpenError("A benchmark needs at least one item.", "Raise --eval-items.")
    # A hash, unlike a generator's stream, cannot change between a run and its resumption.
    ranked = sorted(range(len(items)), key=lambda n: hashlib.sha256(b"%d" % n).digest())
    return [items[n] for n in sorted(ranked[:max_items])]


def unused_name(name: str, taken: Collection[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate
