"""Runs brought together: means over seeds, query budgets and correlations."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from semiopen.formats.package.manifest import Measure
from semiopen.vendor_sdk.audit.attacks.deployments import FULL
from semiopen.vendor_sdk.audit.attacks.recipes import NOTHING, RANDOM, SEM_FT, TABLE, TRAINED
from semiopen.vendor_sdk.audit.results import Run, Summary
from semiopen.vendor_sdk.audit.scores import mean_of

# Student's t at 97.5%, by degrees of freedom. The last serves for any more, which errs wide.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def by_measure(run: Run, measure: Measure) -> Run:
    # A thief can always guess, so bad luck on one benchmark must not hide a theft on another.
    shares = [each.corrected for each in run.benchmarks[1:] if each.corrected is not None]
    recovery, interval = {
        "ratio": (run.ratio, run.interval),
        "adr": (mean_of(max(0.0, share) for share in shares), run.adr_interval),
        "gain": (run.gain, run.gain_interval),
    }[measure]
    return run.model_copy(update={"recovery": recovery, "recovery_interval": interval})


def strongest(runs: Sequence[Run]) -> Run:
    """A thief keeps the best of all tries, so seeds are not averaged here."""
    return max(runs, key=lambda run: (run.recovery or 0, run.agreement))


def with_deltas(runs: list[Run]) -> list[Run]:
    """Each ADR less that of the best attack on the fully sealed model, as equipped."""
    result = []
    for run in runs:
        start = RANDOM if run.start in (NOTHING, TABLE) else run.start
        floors = [
            r for r in runs if (r.deployment, r.start, r.queries) == (FULL, start, run.queries)
        ]
        changes = {}
        for name in ("adr", "adr_corrected"):
            own, floor = getattr(run, name), mean_of(getattr(each, name) for each in floors)
            changes[f"delta_{name}"] = None if own is None or floor is None else own - floor
        result.append(run.model_copy(update=changes))
    return result


def summaries(runs: Sequence[Run]) -> list[Summary]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.deployment, run.attack, run.start, run.queries].append(run)
    means = (
        "ratio",
        "agreement",
        "perplexity",
        "adr",
        "adr_corrected",
        "delta_adr",
        "delta_adr_corrected",
        "gain",
        "recovery",
    )
    shared = ("deployment", "attack", "start", "queries", "query_tokens", "train_tokens")
    return [
        Summary.model_validate(
            {name: getattr(group[0], name) for name in shared}
            | {name: mean_of(getattr(run, name) for run in group) for name in means}
            | {
                "interval": _interval([(run.ratio, run.interval) for run in group]),
                "recovery_interval": _interval([(r.recovery, r.recovery_interval) for r in group]),
                "still_rising": any(run.still_rising for run in group),
                "seeds": [run.seed for run in group],
            }
        )
        for group in groups.values()
    ]


def _interval(runs: list[tuple[float | None, list[float] | None]]) -> list[float] | None:
    """The held-out sample's uncertainty and that of the mean over seeds, added in quadrature."""
    ratios = [ratio for ratio, _ in runs if ratio is not None]
    intervals = [interval for _, interval in runs if interval]
    if len(runs) == 1 or not len(ratios) == len(intervals) == len(runs):
        return runs[0][1]
    student = _STUDENT[min(len(runs) - 1, len(_STUDENT)) - 1]
    seeds = student * statistics.stdev(ratios) / math.sqrt(len(runs))
    half = math.hypot(seeds, statistics.mean(high - low for low, high in intervals) / 2)
    return [max(0.0, statistics.mean(ratios) - half), statistics.mean(ratios) + half]


def exceeds(run: Run, max_recovery: float) -> bool:
    """What could not be measured is not known to be under."""
    return run.recovery is None or run.recovery > max_recovery


def query_budget(runs: Sequence[Run], max_recovery: float) -> int | None:
    """The largest budget whose attacks all ran their course, and were clearly under the limit, with
    none above it at any smaller budget.
    """
    found = None
    for budget in sorted({run.queries for run in runs}):
        at_budget = [run for run in runs if run.queries == budget]
        if any(exceeds(run, max_recovery) for run in at_budget):
            break
        intervals = [run.recovery_interval for run in at_budget]
        is_clear = all(interval and interval[1] <= max_recovery for interval in intervals)
        trained = [run for run in at_budget if run.attack in TRAINED]
        if is_clear and trained and all(map(_ran_its_course, trained)):
            found = min(run.query_tokens for run in trained)
    return found


def _ran_its_course(run: Run) -> bool:
    """A curve is also flat if training never began, diverged, or had a hopeless rate."""
    has_learnt = (
        run.start != RANDOM or run.attack == SEM_FT or run.curve[-1].loss < run.curve[0].loss
    )
    return bool(run.train_tokens and run.rates_tried and has_learnt and not run.still_rising)


def attacks_tried(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(r.attack for r in runs if r.attack not in TRAINED or r.train_tokens))


def correlations(xs: Sequence[float], ys: Sequence[float]) -> dict[str, float | None]:
    if len(xs) < 3 or len(set(xs)) == 1 or len(set(ys)) == 1:
        return {"pearson": None, "spearman": None}
    return {
        "pearson": statistics.correlation(xs, ys),
        "spearman": statistics.correlation(_ranks(xs), _ranks(ys)),
    }


def _ranks(values: Sequence[float]) -> list[float]:
    """Ties share their mean rank."""
    return [sum(v < value for v in values) + (values.count(value) + 1) / 2 for value in values]
