"""What was found for each family, kept in a file so that a few can be run again."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

SAME, REFUSED, WRONG, CRASHED = "stock tokens", "refused", "WRONG", "CRASHED"


@dataclass
class Outcome:
    verdict: str
    reason: str = ""


@dataclass
class Result:
    kind: str
    unbuilt: str = ""  # Why there is no stock model to compare with.
    stock_lacks: list[str] = field(default_factory=list)  # Modes in which the stock model fails.
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By engine.

    def verdict(self, engine: str) -> str | None:
        return self.outcomes[engine].verdict if engine in self.outcomes else None

    def awaits(self, engines: Sequence[str]) -> bool:
        """Whether one of them is still to be tried. Each is tried if those before it passed."""
        passed = not self.unbuilt and all(one.verdict == SAME for one in self.outcomes.values())
        return passed and not set(engines) <= set(self.outcomes)

    @property
    def is_fault(self) -> bool:
        return any(outcome.verdict in (WRONG, CRASHED) for outcome in self.outcomes.values())


def read(path: Path) -> dict[str, Result]:
    results = {}
    for family, saved in (json.loads(path.read_text()) if path.exists() else {}).items():
        outcomes = {engine: Outcome(**one) for engine, one in saved.pop("outcomes").items()}
        results[family] = Result(**saved, outcomes=outcomes)
    return results


def merge(path: Path, family: str, result: Result) -> None:
    results = {**read(path), family: result}
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({name: asdict(one) for name, one in results.items()}, indent=1))
    draft.replace(path)
