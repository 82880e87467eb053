"""What the sealed layers keep between calls: their slots of a stock cache."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache

from semiopen.runtime.architecture.slots import Slot


@dataclass(frozen=True, repr=False)
class KeptState:
    """Never changed once made, though a pass updates some kinds of slot in place."""

    slots: Sequence[Slot]
    layers: list[Any]
    shape: tuple[int, int]  # Rows, and tokens in each.
    # By layer, any larger tensors that its keys and values begin. One continuation may take them.
    rooms: dict[int, Any] = field(default_factory=dict)

    @classmethod
    @torch.inference_mode()
    def left_by(cls, slots: Sequence[Slot], cache: Cache, shape: tuple[int, int]) -> "KeptState":
        """A window may be a view of a whole call's keys, which would be held but not counted."""
        layers = cache.layers[: len(slots)]
        for slot, layer in zip(slots, layers, strict=True):
            if not slot.is_croppable:
                vars(layer).update(_compact(vars(layer)))
        return cls(slots, layers, shape)

    @functools.cached_property
    def nbytes(self) -> int:
        held: list[Any] = []
        for slot, layer in zip(self.slots, self.layers, strict=True):
            held += (layer.keys, layer.values) if slot.is_croppable else tensors_in(vars(layer))
        return sum(t.untyped_storage().nbytes() for t in held if t is not None and t.ndim)

    @property
    def is_croppable(self) -> bool:
        return all(slot.is_croppable for slot in self.slots)

    def select(self, rows: list[int], length: int) -> "KeptState":
        is_in_order = rows == list(range(self.shape[0]))
        if is_in_order and length == self.shape[1]:
            return self
        layers = self.copied_layers(length)
        with torch.inference_mode():
            for layer in () if is_in_order else layers:
                layer.reorder_cache(torch.tensor(rows))
        return KeptState(self.slots, layers, (len(rows), length))

    @torch.inference_mode()
    def shortened(self, length: int) -> "KeptState":
        layers = self.copied_layers(length)
        for layer in layers:
            if getattr(layer, "keys", None) is not None:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return KeptState(self.slots, layers, (self.shape[0], length))

    @torch.inference_mode()
    def copied_layers(self, length: int) -> list[Any]:
        """Slots that a pass may update. Keys and values are only ever replaced, so are shared."""
        if length != self.shape[1] and not self.is_croppable:
            raise ValueError("this state cannot be cut back")
        copies = []
        for slot, layer in zip(self.slots, self.layers, strict=True):
            own = copy.copy(layer) if slot.is_croppable else copy.deepcopy(layer)
            if slot.is_croppable and own.keys is not None:
                own.keys, own.values = own.keys[:, :, :length], own.values[:, :, :length]
                if slot.window:
                    own.cumulative_length = length
            copies.append(own)
        return copies


def _compact(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes:
        return value.clone(memory_format=torch.contiguous_format)
    return {k: _compact(v) for k, v in value.items()} if type(value) is dict else value


def empty_layer(slot: Slot) -> Any:
    layer = slot.empty()
    if slot.is_croppable and slot.window:
        # Attends to the same slice as the stock cache, so rounding matches, but keeps every
        # token, so that a client can crop to any length.
        layer.activate_past_recording()
    return layer


def cache_for_pass(slots: Sequence[Slot], depth: int, past: KeptState | None) -> Cache:
    """`slots` are the whole model's, as it makes a mask for every kind before any layer runs."""
    layers = past.copied_layers(past.shape[1]) if past else []
    layers += map(empty_layer, slots[len(layers) : depth])
    cache = DynamicCache()
    cache.layer_class_to_replicate = None
    cache.layers = layers + [slot.empty() for slot in slots[depth:]]
    return cache


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(inner)
