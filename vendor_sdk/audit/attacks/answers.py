"""The victim's answers to the queries: computed once, then read from disk."""

from pathlib import Path

import torch

from semiopen.formats.files import require_room
from semiopen.vendor_sdk.audit.attacks.deployments import Deployment
from semiopen.vendor_sdk.audit.attacks.models import Tap, Victim
from semiopen.vendor_sdk.audit.attacks.stored import Stored


class Answers:
    """All that training learns from the victim. It gets nothing from it by any other way."""

    def __init__(self, victim: Victim, queries: torch.Tensor, folder: Path) -> None:
        self._victim, self._queries, self._folder = victim, queries, folder
        self._last = victim.layer_path(victim.depth - 1)
        self._stored: dict[str, Stored] = {}

    def ids(self, rows: list[int]) -> torch.Tensor:
        return self._queries[rows].to(self._victim.device)

    def prepare(self, deployment: Deployment, rows: int) -> None:
        """Drop what this deployment's attacks will not read, and check that the rest will fit."""
        wanted = {self._last, *deployment.exits, *self._entry_path(deployment)}
        for path in self._stored.keys() - wanted:
            self._stored.pop(path).close()
        row_bytes = 4 * self._queries.shape[1] * self._victim.width
        held = sum(len(stored.slots) for stored in self._stored.values())
        hint = "Lower --queries, or move the output (-o) to another disk."
        require_room(self._folder, (len(wanted) * rows - held) * row_bytes, hint)

    def states(
        self, deployment: Deployment, rows: list[int]
    ) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
        """The first sealed layer's input, unless that is layer 0, and each exit's output."""
        below = self._entry_path(deployment)
        outputs = self._outputs([*below, *deployment.exits], rows)
        return outputs[0] if below else None, outputs[len(below) :]

    def logits(
        self, deployment: Deployment, rows: list[int]
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """That same input, and the logits. These are many times the size of the last states, from
        which the head gives them exactly, so it is the states that are stored.
        """
        *entry, last = self._outputs([*self._entry_path(deployment), self._last], rows)
        with torch.no_grad():
            logits = self._victim.logits(self.ids(rows), self._victim.depth, last).float()
        if deployment.logit_noise:
            for row, values in zip(rows, logits, strict=True):
                # By row, so that reading a stored answer again does not average the noise away.
                generator = torch.Generator(values.device).manual_seed(row)
                uniform = torch.empty_like(values).uniform_(-1, 1, generator=generator)
                laplace = uniform.sign() * (1 - uniform.abs()).clamp_min(1e-7).log()
                values.add_(laplace, alpha=deployment.logit_noise)
        return entry[0] if entry else None, logits

    def close(self) -> None:
        for stored in self._stored.values():
            stored.close()

    def _entry_path(self, deployment: Deployment) -> list[str]:
        first = deployment.first_layer
        return [self._victim.layer_path(first - 1)] if first else []

    def _outputs(self, paths: list[str], rows: list[int]) -> list[torch.Tensor]:
        for path in set(paths) - self._stored.keys():
            self._stored[path] = Stored(self._folder)
        stored = [self._stored[path] for path in paths]
        if missing := [row for row in rows if any(row not in each.slots for each in stored)]:

            def writer(path: str) -> Tap:
                return lambda output: self._stored[path].write(missing, output)

            with torch.no_grad():
                self._victim.run(self.ids(missing), {path: writer(path) for path in paths})
        return [each.read(rows).to(self._victim.device) for each in stored]
