"""Accounting for every tensor of a checkpoint: in which layer, outside them all, or unused."""

import math
import re
from dataclasses import dataclass

import torch

from semiopen.formats.errors import SourceError
from semiopen.runtime.enclave.torch_engine.anatomy import unsupported
from semiopen.runtime.enclave.torch_engine.skeleton import TORCH_DTYPES, Skeleton
from semiopen.vendor_sdk.checkpoint import Checkpoint

Part = int | None
"""A layer's index, or None for the ends: all that lies below the first layer or above the last."""

_STALE_BUFFER = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias|position_ids)$")


@dataclass(frozen=True)
class Inventory:
    sources: dict[Part, list[str]]  # Names in the checkpoint.
    parameters: dict[Part, int]
    dropped: list[str]

    @property
    def total_layers(self) -> int:
        return len(self.sources) - 1

    @property
    def total_parameters(self) -> int:
        return sum(self.parameters.values())

    @property
    def unexplained(self) -> list[str]:
        """Dropped tensors other than the buffers that old checkpoints are known to carry."""
        return [name for name in self.dropped if not _STALE_BUFFER.search(name)]

    def sealed_parameters(self, depth: int) -> int:
        return sum(self.parameters[index] for index in range(depth))


def take_inventory(checkpoint: Checkpoint, skeleton: Skeleton) -> Inventory:
    """Also proves, from the headers alone, that the checkpoint fills the whole model."""
    stack = skeleton.stack
    if len(stack.layers) < 2:
        raise unsupported(checkpoint.config.model_type, "it has too few layers to leave one open")
    sources: dict[Part, list[str]] = {part: [] for part in (None, *range(len(stack.layers)))}
    dropped: list[str] = []
    for source in checkpoint.tensors:
        target = skeleton.keys.target(source)
        (dropped if target is None else sources[stack.layer_of(target)]).append(source)

    def shape_only(name: str) -> torch.Tensor:
        spec = checkpoint.tensors[name].spec
        return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")

    parameters = dict.fromkeys(sources, 0)
    for name, parameter in skeleton.model.named_parameters():
        parameters[stack.layer_of(name)] += math.prod(parameter.shape)
    filled = skeleton.load((name for names in sources.values() for name in names), shape_only)
    if missing := sorted(skeleton.slots.keys() - filled):
        raise SourceError(
            f"{checkpoint.source.name} lacks {len(missing)} of its model's tensors, "
            f"such as {missing[0]}.",
            "Give a whole causal language model, with its output head.",
        )
    return Inventory(sources, parameters, dropped)
