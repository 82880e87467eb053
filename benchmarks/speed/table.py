"""Results against their targets, as Markdown."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from benchmarks.speed.harness import Series

_SCALES = {"s": 1, "ms": 1000, "tokens/s": 1, "tokens": 1}
_PACKAGES = ("torch", "transformers", "onnxruntime", "cryptography")


@dataclass(frozen=True)
class Result:
    work: str
    ours: Series
    peer: Series
    unit: Literal["s", "ms", "tokens/s", "tokens"]  # Trials of a time hold seconds.
    wording: Literal["faster", "the time", "the rate", "the tokens"]
    target: float
    note: str = ""

    @property
    def ratio(self) -> float:
        ours, peer = self.ours.median, self.peer.median
        return peer / ours if self.wording == "faster" else ours / peer

    @property
    def is_a_cost(self) -> bool:
        return self.wording in ("the time", "the tokens")

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.target if self.is_a_cost else self.ratio >= self.target


def markdown(results: list[Result], quick: bool) -> str:
    lines = [
        "| Work | semiopen | Against | Peer | Ratio | Target | Result | Peak MB | Runs |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for result in results:
        bound = "at most" if result.is_a_cost else "at least"
        cells = (
            result.work,
            figure(result.ours, result.unit),
            result.peer.name,
            figure(result.peer, result.unit),
            f"{result.ratio:.2f}x {result.wording}",
            f"{bound} {result.target:g}x",
            "not judged" if quick else "met" if result.is_met else "**missed**",
            f"{_megabytes(result.ours)} / {_megabytes(result.peer)}",
            str(len(result.ours.trials)),
        )
        lines.append(f"| {' | '.join(cells)} |")
    notes = [f"- {result.work}: {result.note}" for result in results if result.note]
    return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(notes), _machine()]))


def figure(series: Series, unit: str) -> str:
    """The median and, from several runs, their range."""

    def number(value: float) -> str:
        value *= _SCALES[unit]
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    values = [trial.value for trial in series.trials]
    spread = f" ({number(min(values))}-{number(max(values))})" if len(values) > 1 else ""
    return f"{number(series.median)} {unit}{spread}"


def _megabytes(series: Series) -> str:
    return f"{max(trial.peak_bytes or 0 for trial in series.trials) / 1e6:,.0f}"


def _machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [
        f"{name} {each.version}" for name in _PACKAGES for each in metadata.distributions(name=name)
    ]
    threads = os.environ.get("OMP_NUM_THREADS")
    return (
        f"On {len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"with Python {platform.python_version()}, {', '.join(versions)}"
        f"{f' and OMP_NUM_THREADS={threads}' if threads else ''}."
    )
