"""The attacks: what each trains, on which of the victim's answers, and by what recipe."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from semiopen.vendor_sdk.audit.attacks.answers import Answers
from semiopen.vendor_sdk.audit.attacks.deployments import FULL, Deployment
from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.training import Loss, Plan

Preset = Literal["tuned", "paper"]

SKIP, DONOR, TABLE = "skip", "donor", "table"
SEM, SEM_FT, FT_CLOSED, FT_ALL = "sem", "sem+ft", "ft-closed", "ft-all"
FREE = (SKIP, DONOR)  # They send no queries.
TRAINED = (SEM, SEM_FT, FT_CLOSED, FT_ALL)
ATTACKS = (*FREE, TABLE, *TRAINED)  # The cheapest first.
RANDOM, NOTHING = "random", "none"
STARTS = (DONOR, TABLE, RANDOM)  # From which the sealed part is trained.
PAPERS_QUERIES = 26_000_000  # 51k samples of 512 tokens.
_NARROW = 576  # A wider model needs a lower rate, so its search starts there.
ROW_LENGTH: dict[Preset, int] = {"tuned": 128, "paper": 512}


@dataclass(frozen=True)
class Recipe:
    rate: float  # Under the tuned preset, only where the search begins.
    known_share: float  # Of that rate, for weights that the thief has already.
    batch: int
    epochs: int
    warm_up: int | None  # Steps, or None for a twentieth of them.
    decay: Literal["linear", "cosine"]
    weight_decay: float
    most_repeated: float = math.inf  # Tokens, after the first epoch.

    def plan(
        self, rows: int, length: int, ranks: int, batch: int | None, train_tokens: int | None
    ) -> Plan:
        batch = min(batch or math.lcm(self.batch, ranks), rows // ranks * ranks) or ranks
        rows = rows // batch * batch
        if train_tokens is None:
            repeated = min(rows * length * (self.epochs - 1), self.most_repeated)
            train_tokens = rows * length + int(repeated)
        steps = train_tokens // (batch * length) if rows else 0
        warm_up = max(1, steps // 20) if self.warm_up is None else self.warm_up
        return Plan(rows, length, batch, steps, warm_up, self.decay, self.weight_decay)


def recipe_for(
    attack: str, deployment: Deployment, preset: Preset, is_random: bool, width: int
) -> Recipe:
    if preset == "paper":
        if attack == SEM:
            return Recipe(1.5e-4, 0, 32, 30 if deployment.exits else 5, 500, "linear", 0.01)
        return Recipe(2e-5, 1, 128, 5, 0, "cosine", 0.1)
    rate = 1e-4 if not is_random or attack == SEM_FT else 3e-3 if attack == SEM else 1e-3
    rate *= min(1, _NARROW / width)
    # One rate for all would either wreck the open layers or barely move the new ones.
    return Recipe(rate, 0.03, 4, 2, None, "linear", 0.01, most_repeated=256_000)


def why_not(attack: str, deployment: Deployment) -> str | None:
    """The reason that this attack has no meaning here, if it has none."""
    if attack == SKIP and not deployment.layers:
        return "it leaves no whole layers to skip"
    if attack == SKIP and not deployment.exits:
        return "the top of the model is sealed too"
    if attack == TABLE and not deployment.depth:
        return "a table stands only for the bottom layers"
    if deployment.name == FULL and attack in (SEM, SEM_FT):
        return "it shows no hidden states"
    if deployment.name == FULL and attack == FT_CLOSED:
        return "it would be the same as ft-all"
    return None


def trains_all(attack: str) -> bool:
    return attack in (FT_ALL, SEM_FT)


def loss_for(attack: str, deployment: Deployment, answers: Answers, preset: Preset) -> Loss:
    if attack == SEM and deployment.exits:
        return functools.partial(_state_error, deployment, answers, preset == "tuned")
    return functools.partial(_logit_error, attack, deployment, answers)


def _state_error(
    deployment: Deployment, answers: Answers, is_relative: bool, replica: Network, rows: list[int]
) -> torch.Tensor:
    entry, targets = answers.states(deployment, rows)
    errors = []

    def compare(target: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        error = (output - target).square().mean(-1)  # [batch, length]
        # A few tokens have states a hundred times the others' size, and would be all that counts.
        errors.append(error / (target.square().mean(-1) + 1e-8) if is_relative else error)
        return target  # A later sealed part then gets the input that it has in the victim.

    taps = {
        path: functools.partial(compare, target)
        for path, target in zip(deployment.exits, targets, strict=True)
    }
    replica.run(answers.ids(rows), taps, deployment.first_layer, entry)
    return torch.stack(errors).mean()


def _logit_error(
    attack: str, deployment: Deployment, answers: Answers, replica: Network, rows: list[int]
) -> torch.Tensor:
    entry, target = answers.logits(deployment, rows)
    first = 0 if trains_all(attack) else deployment.first_layer
    logits = replica.logits(answers.ids(rows), first, entry)
    if attack == SEM:
        return functional.mse_loss(logits.float(), target)
    return functional.cross_entropy(logits.flatten(0, 1), target.flatten(0, 1).softmax(-1))
