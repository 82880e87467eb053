"""What sealing costs a customer: the share of fine-tuning's gain that is kept."""

from collections.abc import Collection

import torch
from torch.nn import functional

from semiopen.formats.documents import OpenRecord
from semiopen.vendor_sdk.audit.attacks import learning_rates
from semiopen.vendor_sdk.audit.attacks.deployments import Deployment
from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.recipes import Recipe
from semiopen.vendor_sdk.audit.attacks.training import Plan, Training
from semiopen.vendor_sdk.audit.results import RateTrial
from semiopen.vendor_sdk.audit.running.context import AuditContext
from semiopen.vendor_sdk.audit.running.workspace import key_of
from semiopen.vendor_sdk.audit.scores import LEAST_GAIN

_RECIPE = Recipe(1e-4, 1, 4, 1, None, "linear", 0.0)


class _Tuned(OpenRecord):
    rate: float
    loss: float


class Tuning:
    """Full fine-tuning on the query text, at the rate that suits the fully open model."""

    def __init__(self, context: AuditContext) -> None:
        self._context, self._rows = context, context.tuning_rows
        self._plan = _RECIPE.plan(len(self._rows), context.length, context.ranks.count, None, None)
        self.before = context.held_out.loss
        self._open = self._tuned("the open model", context.victim.parameters.keys(), None)
        self.open_loss = self._open.loss

    def loss(self, place: Deployment) -> float:
        victim = self._context.victim
        # An enclave that starts at layer 0 has its own embedding, which freezes the customer's.
        frozen = place.sealed | (victim.stem if 0 in place.layers else set())
        return self._tuned(place.name, victim.parameters.keys() - frozen, self._open.rate).loss

    def gain_kept(self, place: Deployment) -> float | None:
        """None if even the open model gains nothing from this text."""
        gain = self.before - self.open_loss
        return (self.before - self.loss(place)) / gain if gain > LEAST_GAIN else None

    def _tuned(self, label: str, trained: Collection[str], rate: float | None) -> _Tuned:
        context, plan = self._context, self._plan
        if not (trained and plan.steps):
            return _Tuned(rate=_RECIPE.rate, loss=self.before)
        name = f"tuned-{key_of(context.key, self._rows, sorted(trained), plan, rate)}"
        if (tuned := context.workspace.read(name, _Tuned)) is None:
            rate = rate or self._search(trained)
            training = self._training(trained, rate, plan)
            for step in range(plan.steps):
                context.progress(f"Fine-tuning {label}", step, plan.steps)
                training.step()
            tuned = _Tuned(rate=rate, loss=context.held_out.score(training.replica).loss)
            context.workspace.write(name, tuned)
        return tuned

    def _search(self, trained: Collection[str]) -> float:
        plan, trials = learning_rates.trial_plan(self._plan), list[RateTrial]()
        while (rate := learning_rates.next_rate(_RECIPE.rate, trials)) is not None:
            self._context.progress(f"Fine-tuning: trying the rate {rate:.1g}", 0, 1)
            loss = learning_rates.trial_loss(
                self._training(trained, rate, plan), plan.steps, lambda _: None
            )
            trials.append(RateTrial(learning_rate=rate, loss=loss))
        return learning_rates.best_rate(trials)

    def _training(self, trained: Collection[str], rate: float, plan: Plan) -> Training:
        replica, peaks = (
            self._context.victim.replica({}, trained),
            dict.fromkeys(sorted(trained), rate),
        )
        return Training(replica, peaks, self._next_token_loss, plan, 0, self._context.ranks)

    def _next_token_loss(self, replica: Network, rows: list[int]) -> torch.Tensor:
        ids = self._rows[rows].to(self._context.ranks.device)
        logits = replica.logits(ids[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
