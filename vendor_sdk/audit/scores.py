"""Scoring a replica against the victim."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from semiopen.formats.documents import OpenRecord
from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.benchmarks.ratios import is_above_chance, ratio_interval
from semiopen.vendor_sdk.audit.results import BenchmarkScore
from semiopen.vendor_sdk.jobs.ranks import Ranks

_TOKENS_AT_ONCE = 1024
_WORST_LOSS = 100.0  # Nats. Stands for a loss that is not finite, which JSON cannot hold.
LEAST_GAIN = 0.005  # Nats. A share of less than this would be noise.


class TextScore(OpenRecord):
    benchmark: BenchmarkScore
    agreement: float
    loss: float
    gain: float | None = None
    gain_interval: list[float] | None = None

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss)


class HeldOut:
    def __init__(self, rows: torch.Tensor, victim: Network, ranks: Ranks) -> None:
        self.rows, self._ranks = rows, ranks
        self._targets = rows[:, 1:]
        self._predicted, self._losses = self._predict(victim)
        self.loss = float(self._losses.mean())
        self.whole_gain: float | None = None  # In nats, if the victim clearly beats its base.
        self._base_losses: NDArray[np.float64] | None = None
        self._right = (self._predicted == self._targets).sum(1).numpy()
        self.tokens = self._targets.numel()
        self.accuracy = int(self._right.sum()) / self.tokens
        # Always guessing the commonest token, which needs no model.
        self._chance = int(self._targets.flatten().bincount().max()) / self.tokens

    def measure_gain_over(self, bases: Iterable[Network]) -> None:
        """A thief has all of these for nothing, so the gain is counted from the best of them."""
        losses = min((self._predict(base)[1] for base in bases), key=np.mean)
        gains = losses - self._losses
        if gains.mean() > LEAST_GAIN and (len(gains) == 1 or ratio_interval(gains, gains)):
            self._base_losses, self.whole_gain = losses, float(gains.mean())

    def score(self, replica: Network) -> TextScore:
        predicted, losses = self._predict(replica)
        right = (predicted == self._targets).sum(1).numpy()
        accuracy, above_chance = int(right.sum()) / self.tokens, self.accuracy - self._chance
        is_clear = is_above_chance(self.accuracy, self._chance, self.tokens)
        benchmark = BenchmarkScore(
            name="held-out text",
            kind="text",
            group=None,
            items=self.tokens,
            victim=self.accuracy,
            replica=accuracy,
            chance=self._chance,
            ratio=accuracy / self.accuracy if self.accuracy else None,
            corrected=(accuracy - self._chance) / above_chance if is_clear else None,
            interval=ratio_interval(right, self._right),
        )
        agreement = int((predicted == self._predicted).sum()) / self.tokens
        score = TextScore(benchmark=benchmark, agreement=agreement, loss=float(losses.mean()))
        if self._base_losses is None:
            return score
        stolen, whole = self._base_losses - losses, self._base_losses - self._losses
        # Never under zero, since a thief whose replica is worse than the base keeps the base.
        interval = [max(0.0, end) for end in ratio_interval(stolen, whole) or ()]
        gain = max(0.0, float(stolen.sum() / whole.sum()))
        return score.model_copy(update={"gain": gain, "gain_interval": interval or None})

    def _predict(self, network: Network) -> tuple[torch.Tensor, NDArray[np.float64]]:
        """The likeliest next tokens [rows, length - 1], and each row's mean loss."""
        predicted, losses = [], list[torch.Tensor]()
        for rows in self.rows.split(max(1, _TOKENS_AT_ONCE // self.rows.shape[1])):
            rows = rows.to(self._ranks.device)
            with torch.no_grad():
                logits = network.logits(rows[:, :-1])
            predicted.append(logits.argmax(-1).cpu())
            losses += map(functional.cross_entropy, logits, rows[:, 1:])
        bounded = torch.stack(losses).cpu().double().nan_to_num(_WORST_LOSS).clamp_max(_WORST_LOSS)
        as_on_main = self._ranks.as_on_main
        return as_on_main(torch.vstack(predicted)), as_on_main(bounded).numpy()


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def group_ratios(scores: Sequence[BenchmarkScore]) -> dict[str, float]:
    ratios = defaultdict(list)
    for score in scores:
        if score.group and score.ratio is not None:
            ratios[score.group].append(score.ratio)
    return {group: sum(values) / len(values) for group, values in ratios.items()}
