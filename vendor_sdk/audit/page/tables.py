"""The page's tables, as plain text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from semiopen.vendor_sdk.audit.page.wording import (
    MISSING,
    number,
    percent,
    points,
    with_interval,
)
from semiopen.vendor_sdk.audit.results import (
    BenchmarkScore,
    DeploymentResult,
    Outcome,
    Recommendation,
    Run,
    Study,
    Summary,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]


def _table(items: Iterable[T], columns: dict[str, Callable[[T], str]]) -> Table:
    """Columns that no row has a value for are left out."""
    listed = list(items)
    cells = {name: [cell(item) for item in listed] for name, cell in columns.items()}
    kept = {name: column for name, column in cells.items() if set(column) != {MISSING}}
    return Table(list(kept), [list(row) for row in zip(*kept.values(), strict=True)])


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _training(outcome: Outcome) -> str:
    return f"{outcome.train_tokens:,}" + ("\nstill rising" if outcome.still_rising else "")


def _with_corrected(plain: str, corrected: str) -> str:
    return plain if corrected == MISSING else f"{plain}\n({corrected})"


def summary_table(summaries: Sequence[Summary]) -> Table:
    return _table(
        summaries,
        {
            "Attack": lambda outcome: outcome.label,
            "Ratio": lambda s: with_interval(s.ratio, s.interval).replace(" ", "\n"),
            "Gain": lambda s: percent(s.gain),
            "Agreement": lambda s: percent(s.agreement),
            "Perplexity": lambda s: number(s.perplexity),
            "ADR (corrected)": lambda s: _with_corrected(percent(s.adr), percent(s.adr_corrected)),
            "ΔADR (corrected)": lambda s: _with_corrected(
                points(s.delta_adr), points(s.delta_adr_corrected)
            ),
            "Query tokens": lambda s: f"{s.query_tokens:,}\nof {s.queries:,}" if s.queries else "0",
            "Training tokens": _training,
            "Runs averaged": lambda s: str(len(s.seeds)),
        },
    )


def trade_off_table(advice: Recommendation) -> Table:
    return _table(
        advice.depths,
        {
            "Layers sealed": lambda d: (
                f"{d.layers}{' (recommended)' * (d.layers == advice.layers)}"
            ),
            "Thief rebuilds": lambda d: percent(d.recovery),
            "Attack": lambda d: d.attack,
            "Thief's query tokens": lambda d: f"{d.query_tokens:,}",
            "Fine-tuning keeps": lambda d: percent(d.tuning_kept),
            "Enclave's share": lambda d: percent(d.enclave_share),
        },
    )


def benchmark_table(runs: Sequence[Run]) -> Table:
    by_name: dict[tuple[str, str], list[BenchmarkScore]] = {}
    for run in runs:
        for score in run.benchmarks:
            by_name.setdefault((score.name, score.kind), []).append(score)
    return _table(
        by_name.values(),
        {
            "Benchmark": lambda scores: scores[0].name,
            "Kind": lambda scores: ", ".join(filter(None, [scores[0].kind, scores[0].group])),
            "Items": lambda scores: f"{scores[0].items:,}",
            "Chance": lambda scores: percent(scores[0].chance),
            "Victim": lambda scores: percent(_mean(s.victim for s in scores)),
            "Replica": lambda scores: percent(_mean(s.replica for s in scores)),
            "Corrected ratio": lambda scores: percent(_mean(s.corrected for s in scores)),
            "Ratio, by seed": lambda scores: "\n".join(
                with_interval(s.ratio, s.interval) for s in scores
            ),
        },
    )


def group_ratios(runs: Sequence[Run]) -> dict[str, str]:
    names = dict.fromkeys(name for run in runs for name in run.groups)
    return {name: percent(_mean(run.groups.get(name) for run in runs)) for name in names}


def _trials(run: Run) -> str:
    trials = [
        f"{trial.learning_rate:g}: {'diverged' if trial.loss is None else number(trial.loss)}"
        for trial in run.rates_tried
    ]
    return "; ".join(trial.replace(" ", "\N{NBSP}") for trial in trials) or "no search"


def rate_table(runs: Sequence[Run]) -> Table:
    return _table(
        (run for run in runs if run.learning_rate is not None or run.rates_tried),
        {
            "Attack": lambda outcome: outcome.label,
            "Budget": lambda run: f"{run.queries:,}",
            "Seed": lambda run: str(run.seed),
            "Rate used": lambda run: number(run.learning_rate),
            "Rates tried, with loss": _trials,
            "Seconds": lambda run: f"{run.seconds:,.0f}",
        },
    )


def _layers(layers: Sequence[int]) -> str:
    if not layers:
        return "none known"
    return ("layer " if len(layers) == 1 else "layers ") + ", ".join(map(str, layers))


def deployment_table(deployments: Sequence[DeploymentResult]) -> Table:
    return _table(
        deployments,
        {
            "Deployment": lambda d: d.name,
            "What is sealed": lambda d: d.description,
            "Sealed parameters": lambda d: f"{d.sealed_parameters:,} ({percent(d.sealed_share)})",
            "Already shipped open": lambda d: _layers(d.known_layers),
            "Query budget": lambda d: (
                "none given" if d.query_budget is None else f"{d.query_budget:,} tokens"
            ),
        },
    )


def study_table(study: Study) -> Table:
    return Table(study.columns, [[number(cell) for cell in row] for row in study.rows])
