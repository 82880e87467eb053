"""A benchmark that was read from a file."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from semiopen.vendor_sdk.audit.benchmarks.benchmark import Marks
from semiopen.vendor_sdk.audit.benchmarks.likelihood import likelihoods


@dataclass(frozen=True)
class Item:
    context: str
    continuations: list[str]  # Only the right one, for a last-word item.
    answer: int
    texts: list[str]  # Without the prompt's own words, as a query sample might hold them.


@dataclass
class FileBenchmark:
    name: str
    kind: Literal["choice", "last-word"]
    group: str | None
    items: list[Item]

    def fingerprint(self) -> str:
        return repr(self.items)

    def texts(self) -> list[str]:
        return [text for item in self.items for text in item.texts]

    def score(self, model: Any, tokenizer: Any) -> Marks:
        pairs = [(item.context, rest) for item in self.items for rest in item.continuations]
        found = iter(likelihoods(model, tokenizer, pairs))
        if self.kind == "last-word":
            right, chance = [float(likelihood.is_greedy) for likelihood in found], 0.0
        else:
            right, chance = [], fmean(1 / len(item.continuations) for item in self.items)
            for item in self.items:
                scores = [next(found).log_probability for _ in item.continuations]
                right.append(float(scores.index(max(scores)) == item.answer))
        return Marks(
            kind=self.kind,
            group=self.group,
            items=len(right),
            score=fmean(right),
            chance=chance,
            per_item=right,
        )
