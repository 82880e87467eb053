"""Accounting for every tensor of a checkpoint: in which layer, outside them all, or unused."""

import hashlib
import re
from dataclasses import dataclass

import torch

from semiopen.formats.errors import SourceError
from semiopen.runtime.architecture.quantisation import quantisation_method
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES, Skeleton
from semiopen.runtime.architecture.stack import unsupported
from semiopen.vendor_sdk.sources.checkpoint import UNQUANTISE, Checkpoint

Part = int | None
"""A layer's index, or None for the ends: all that lies below the first layer or above the last."""

_SCALES = re.compile(r"(?<!activation_)scale[^.]*$")
_STALE_BUFFER = re.compile(
    r"\.(inv_freq|freqs|masked_bias|attn\.bias|attention\.bias|position_ids)$"
)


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


def count_parameters(skeleton: Skeleton) -> dict[Part, int]:
    counts: dict[Part, int] = dict.fromkeys((None, *range(len(skeleton.stack.layers))), 0)
    for name, parameter in skeleton.model.named_parameters():
        counts[skeleton.stack.layer_of(name)] += parameter.numel()
    return counts


def take_inventory(checkpoint: Checkpoint, skeleton: Skeleton) -> Inventory:
    """Also proves, from the headers alone, that the checkpoint fills the whole model."""
    stack = skeleton.stack
    sources: dict[Part, list[str]] = {part: [] for part in (None, *range(len(stack.layers)))}
    dropped: list[str] = []
    is_quantised = quantisation_method(checkpoint.config) is not None
    for source in checkpoint.tensors:
        target = skeleton.keys.target(source)
        (dropped if target is None else sources[stack.layer_of(target)]).append(source)

    scales = set(filter(_SCALES.search, checkpoint.tensors)) - set(dropped)
    scaled = {name.rpartition(".")[0] for name in scales}

    def has_scales(name: str) -> bool:
        """transformers would take the values of a weight that lacks them as they are."""
        return is_quantised and name.rpartition(".")[0] in scaled

    def shape_only(name: str) -> torch.Tensor:
        spec = checkpoint.tensors[name].spec
        target = str(skeleton.keys.target(name))
        is_narrow = spec.dtype not in ("F16", "BF16", "F32", "F64")
        if is_narrow and skeleton.slots[target].is_floating_point() and not has_scales(name):
            reason = (
                f"{name} is quantised to {spec.dtype}"
                + ", with no scales that transformers reads" * is_quantised
            )
            raise unsupported(checkpoint.config.model_type, reason, UNQUANTISE)
        return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")

    parameters = count_parameters(skeleton)
    filled = skeleton.load((name for names in sources.values() for name in names), shape_only)
    if missing := sorted(skeleton.slots.keys() - filled):
        hint = "Give a whole causal language model, with its output head."
        if unused := Inventory(sources, parameters, dropped).unexplained:
            hint = f"It has {len(unused)} that the model has no place for, such as {unused[0]}."
        raise SourceError(
            f"{checkpoint.source.name} lacks {len(missing)} of its model's tensors, "
            f"such as {missing[0]}.",
            hint,
        )
    return Inventory(sources, parameters, dropped)


@dataclass(frozen=True)
class WeightDigests:
    """The same for the same tensors, however the source was sharded or is split."""

    whole: str
    layers: list[str]  # Of the bytes alone, so a layer is known under any name or index.


def digest_weights(checkpoint: Checkpoint, inventory: Inventory) -> WeightDigests:
    whole, each = hashlib.sha256(), {}
    for name in sorted(name for names in inventory.sources.values() for name in names):
        each[name] = bytes.fromhex(checkpoint.sha256(name))
        whole.update(checkpoint.tensors[name].spec.to_bytes() + each[name])
    layers = [
        hashlib.sha256(b"".join(sorted(each[name] for name in inventory.sources[index])))
        for index in range(inventory.total_layers)
    ]
    return WeightDigests(whole.hexdigest(), [layer.hexdigest() for layer in layers])
