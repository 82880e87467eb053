"""What stands for the sealed part before training, and which of it is trained."""

from collections.abc import Collection, Mapping

import torch

from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.recipes import TABLE
from semiopen.vendor_sdk.audit.attacks.stand_ins import GATE, StandIn, add_gate
from semiopen.vendor_sdk.audit.running.context import AuditContext
from semiopen.vendor_sdk.audit.running.jobs import Job

_NEW_LAYERS = 4


class Start:
    """Every unknown parameter is new, and comes from a donor or from a random draw."""

    row_tokens = text_tokens = 0  # Queries that the start itself costs.
    parts: tuple[object, ...] = ()  # What else it depends on, beside the job.

    def __init__(self, context: AuditContext, job: Job) -> None:
        self._context, self._job = context, job
        self.new = job.deployment.unknown
        self.known = sorted(context.victim.parameters.keys() - {*self.new})

    def weights(self) -> dict[str, torch.Tensor]:
        if self._job.donor:
            return self._job.donor.tensors(self.new)
        return self._context.victim.random(self.new, self._job.seed)

    def replica(self, weights: Mapping[str, torch.Tensor], trained: Collection[str]) -> Network:
        return self._context.victim.replica(weights, trained)


class TableStart(Start):
    """The table, under a few new layers that begin as the identity and learn what it misses."""

    def __init__(self, context: AuditContext, job: Job) -> None:
        super().__init__(context, job)
        victim, self._depth = context.victim, len(job.deployment.unknown_layers)
        self._layers = range(self._depth)[-_NEW_LAYERS:]
        self._gates = {f"{victim.layer_path(index)}.{GATE}": index for index in self._layers}
        self.new = [*sorted(victim.names_in(self._layers)), *self._gates]
        questions = context.tables.questions(job.budget, for_training=True)
        self.row_tokens, self.text_tokens = questions.row_tokens, questions.text.numel()
        self.parts = (*questions.parts, self.new)

    def weights(self) -> dict[str, torch.Tensor]:
        """Copies of the first open layers, which already read such states, as far as they fit."""
        victim = self._context.victim
        victim.hold()
        weights = victim.random(victim.names_in(self._layers), self._job.seed)
        for above, index in enumerate(self._layers, self._depth):
            for name in victim.names_in([index]):
                twin = name.replace(victim.layer_path(index), victim.layer_path(above), 1)
                if (
                    twin in victim.parameters
                    and victim.parameters[twin].shape == weights[name].shape
                ):
                    weights[name] = victim.parameters[twin].detach().clone()
        return weights | {name: torch.zeros(victim.width) for name in self._gates}

    def replica(self, weights: Mapping[str, torch.Tensor], trained: Collection[str]) -> Network:
        plain = {name: tensor for name, tensor in weights.items() if name not in self._gates}
        replica = super().replica(plain, {*trained} - self._gates.keys())
        for name, index in self._gates.items():
            add_gate(replica, index, weights[name], trains=name in trained)
        context = self._context
        table = context.tables.for_training(self._depth, self._job.budget, context.queries)
        return StandIn(range(self._layers.start), table).install(replica)


def start_of(context: AuditContext, job: Job) -> Start:
    return (TableStart if job.origin == TABLE else Start)(context, job)
