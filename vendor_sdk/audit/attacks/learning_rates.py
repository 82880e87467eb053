"""Choosing a learning rate by a short search, as any attacker would."""

import dataclasses
import math
from collections.abc import Callable

from semiopen.vendor_sdk.audit.attacks.training import Plan, Training
from semiopen.vendor_sdk.audit.results import RateTrial

_FACTOR = 10**0.5
_MAX_TRIALS = 7
_MIN_STEPS, _MAX_STEPS = 8, 60


def trial_plan(plan: Plan) -> Plan:
    steps = min(plan.steps, max(_MIN_STEPS, min(_MAX_STEPS, plan.steps // 10)))
    return dataclasses.replace(plan, steps=steps, warm_up=max(1, steps // 10))


def trial_loss(training: Training, steps: int, tick: Callable[[int], None]) -> float | None:
    """The mean over the last third. Every rate meets the same batches, and no held-out text."""
    losses = []
    for step in range(steps):
        losses.append(training.step())
        tick(step + 1)
        if not math.isfinite(losses[-1]):
            return None
    last = losses[-max(1, steps // 3) :]
    return sum(last) / len(last)


def next_rate(first_guess: float, trials: list[RateTrial]) -> float | None:
    """A neighbour of the best so far that is yet to be tried, or None when the search is over."""
    if not trials:
        return first_guess
    best = best_rate(trials)
    for rate in (best * _FACTOR, best / _FACTOR):
        is_new = not any(math.isclose(rate, trial.learning_rate) for trial in trials)
        if is_new and len(trials) < _MAX_TRIALS:
            return rate
    return None


def best_rate(trials: list[RateTrial]) -> float:
    def rank(trial: RateTrial) -> tuple[float, float]:
        return math.inf if trial.loss is None else trial.loss, trial.learning_rate

    return min(trials, key=rank).learning_rate
