"""The one training loop, which every attack and the fine-tuning study share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.precision import thiefs_precision
from semiopen.vendor_sdk.jobs.ranks import Ranks, gathered, placed_like

Loss = Callable[[Network, list[int]], torch.Tensor]
"""A replica's mean loss on these rows."""

_TOKENS_AT_ONCE = {"cpu": 1024}
_TOKENS_AT_ONCE_ELSEWHERE = 4096
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Plan:
    rows: int  # A multiple of `batch`.
    length: int
    batch: int  # A multiple of the number of ranks.
    steps: int
    warm_up: int
    decay: Literal["linear", "cosine"]
    weight_decay: float

    def rate_share(self, step: int) -> float:
        if step < self.warm_up:
            return (step + 1) / self.warm_up
        done = (step - self.warm_up) / (self.steps - self.warm_up)
        return 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2

    def batch_at(self, step: int, seed: int) -> list[int]:
        """The first epoch goes in order, so that its curve shows the queries spent so far.

        Later ones shuffle each place in the batch on its own. A row thus stays with one rank, which
        holds its answer, and the batches are the same for any number of ranks.
        """
        per_epoch = self.rows // self.batch
        epoch, place = divmod(step, per_epoch)
        picks = [place] * self.batch
        if epoch:
            generator = torch.Generator().manual_seed(seed * 100_003 + epoch)
            picks = [int(torch.randperm(per_epoch, generator=generator)[place]) for _ in picks]
        return [pick * self.batch + column for column, pick in enumerate(picks)]


class _Lesson(nn.Module):
    def __init__(self, replica: Network, loss: Loss) -> None:
        super().__init__()
        self.model, self._replica, self._loss = replica.model, replica, loss

    def forward(self, rows: list[int]) -> torch.Tensor:
        return self._loss(self._replica, rows)


class Training:
    def __init__(
        self,
        replica: Network,
        rates: Mapping[str, float],
        loss: Loss,
        plan: Plan,
        seed: int,
        ranks: Ranks,
    ) -> None:
        """`rates` has the peak learning rate of each parameter that trains."""
        self.replica, self.steps_done = replica, 0
        self._plan, self._seed, self._ranks = plan, seed, ranks
        self._lesson = ranks.spread(_Lesson(replica, loss), replica.model, replica.stack.layers)
        self._parameters = {name: replica.model.get_parameter(name) for name in rates}
        groups = [
            {"params": [self._parameters[n] for n in rates if rates[n] == peak], "peak": peak}
            for peak in sorted(set(rates.values()))
        ]
        self._optimizer = torch.optim.AdamW(
            groups, weight_decay=plan.weight_decay, fused=ranks.device.type in ("cpu", "cuda")
        )

    def step(self) -> float:
        """The loss before the update. If that is not finite, nothing is updated."""
        ranks, plan = self._ranks, self._plan
        mine = plan.batch_at(self.steps_done, self._seed)[ranks.index :: ranks.count]
        tokens = _TOKENS_AT_ONCE.get(ranks.device.type, _TOKENS_AT_ONCE_ELSEWHERE)
        at_once, total = max(1, tokens // plan.length), 0.0
        for start in range(0, len(mine), at_once):
            rows = mine[start : start + at_once]
            with thiefs_precision(self.replica):
                loss = self._lesson(rows) * len(rows) / len(mine)
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        (total,) = ranks.mean([total if gathered(norm).isfinite() else math.nan])
        if math.isfinite(total):
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak"] * plan.rate_share(self.steps_done)
            self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps_done += 1
        return total

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: gathered(parameter) for name, parameter in self._parameters.items()}

    def state(self) -> dict[str, torch.Tensor]:
        tensors = self.weights()
        for name, parameter in self._parameters.items():
            held = self._optimizer.state.get(parameter, {})
            tensors |= {f"{name}/{key}": gathered(value) for key, value in held.items()}
        return tensors

    def restore(self, tensors: Mapping[str, torch.Tensor], steps_done: int) -> None:
        self.steps_done = steps_done
        for name, parameter in self._parameters.items():
            with torch.no_grad():
                parameter.copy_(placed_like(tensors[name], parameter))
            if f"{name}/step" in tensors:
                self._optimizer.state[parameter] = {
                    "step": tensors[f"{name}/step"].to(parameter.device),
                    **{key: placed_like(tensors[f"{name}/{key}"], parameter) for key in _MOMENTS},
                }
