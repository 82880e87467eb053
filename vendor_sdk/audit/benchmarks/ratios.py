"""A replica's score as a share of its victim's, and how sure that share is."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semiopen.vendor_sdk.audit.benchmarks.benchmark import Benchmark, Marks
from semiopen.vendor_sdk.audit.results import BenchmarkScore

_RESAMPLES = 2000
_CLEARLY = NormalDist().inv_cdf(0.95)


def is_above_chance(score: float, chance: float, items: int) -> bool:
    """Tell whether a one-sided test at 95%, with a continuity correction, rules out guessing."""
    # The score's own variance counts too, or one right answer would do where chance is 0.
    variance = max(share * (1 - share) for share in (chance, score))
    margin = score - chance - 0.5 / items
    return margin > _CLEARLY * math.sqrt(variance / items)


def compare(benchmark: Benchmark, victim: Marks, replica: Marks) -> BenchmarkScore:
    """A share of what may be luck means nothing, so only a victim above chance gives ratios."""
    if victim.items != replica.items:
        raise ValueError(f"The two models were scored on different items of {benchmark.name}.")
    ratio = corrected = interval = None
    if is_above_chance(victim.score, victim.chance, victim.items):
        ratio = replica.score / victim.score
        corrected = (replica.score - victim.chance) / (victim.score - victim.chance)
        if victim.per_item is not None and replica.per_item is not None:
            interval = ratio_interval(np.array(replica.per_item), np.array(victim.per_item))
    return BenchmarkScore(
        name=benchmark.name,
        kind=victim.kind,
        group=victim.group,
        items=victim.items,
        victim=victim.score,
        replica=replica.score,
        chance=victim.chance,
        ratio=ratio,
        corrected=corrected,
        interval=interval,
    )


def ratio_interval(replica: NDArray[Any], victim: NDArray[Any]) -> list[float] | None:
    """Return the 95% bootstrap interval of sum(replica) / sum(victim), resampling pairs.

    It is None for a single pair, and where the victim scores so rarely that it has no upper end.
    """
    replicas, victims = _resampled_means(replica, victim)
    if len(victim) < 2:
        return None
    ratios = np.divide(replicas, victims, out=np.full(_RESAMPLES, np.inf), where=victims > 0)
    low, high = _middle(ratios)
    return [low, high] if math.isfinite(high) else None


def mean_corrected_interval(pairs: Sequence[tuple[Marks, Marks]]) -> list[float] | None:
    """Return the 95% paired bootstrap interval of the mean corrected ratio, each at least 0.

    `pairs` has the victim's and the replica's marks on each benchmark, and those count on which
    the victim is above chance. It is None if none counts, or one that does has no marks per item.
    """
    ratios = []
    for victim, replica in pairs:
        if not is_above_chance(victim.score, victim.chance, victim.items):
            continue
        if victim.per_item is None or replica.per_item is None:
            return None
        means = _resampled_means(np.array(replica.per_item), np.array(victim.per_item))
        replicas, victims = means - victim.chance
        # A resample can put the victim at chance. Half an item keeps its ratio large but finite.
        ratios.append(replicas.clip(0) / np.maximum(victims, 0.5 / victim.items))
    return _middle(np.mean(ratios, axis=0)) if ratios else None


def _resampled_means(replica: NDArray[Any], victim: NDArray[Any]) -> NDArray[np.float64]:
    """Return the replica's means and the victim's, [2, resamples], on the same drawn items."""
    if replica.shape != victim.shape or victim.ndim != 1:
        raise ValueError("The scores must be two vectors of one length.")
    both, count = np.array([replica, victim], dtype=np.float64), len(victim)
    # Always the same draws, so that two metrics of the same items stay paired as well.
    generator = np.random.default_rng(0)
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    return np.stack([both[:, drawn].mean(1) for drawn in draws], axis=1)


def _middle(values: NDArray[Any]) -> list[float]:
    return [float(end) for end in np.quantile(values, [0.025, 0.975], method="nearest")]
