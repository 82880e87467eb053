"""The cache for one pass of the stock code over several calls, each with its own past."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from semiopen.runtime.architecture.kept_state import KeptState, empty_layer
from semiopen.runtime.architecture.slots import Slot
from semiopen.runtime.compat.transformers import set_slot_length
from semiopen.runtime.enclave.engines.joining import Joined, appended
from semiopen.runtime.enclave.engines.torch_rows import PaddedRows, Part


class JoinedCache(DynamicCache):
    """Looks like the cache of a left-padded batch, but each call keeps its own keys and values."""

    def __init__(
        self, slots: Sequence[Slot], depth: int, joined: Joined, pasts: Sequence[KeptState | None]
    ) -> None:
        super().__init__()
        self.layer_class_to_replicate = None
        self._sealed, self._joined, self._pasts = slots[:depth], joined, pasts
        # With no mask, code that read the padding would get NaN, and so fail the probe.
        self._filler = torch.nan if joined.tokens.attended is None else 0.0
        # For each call, by layer: its keys and values, and the rooms that hold them.
        self._kept: list[dict[int, tuple[torch.Tensor, ...]]] = [{} for _ in pasts]
        self._rooms: list[dict[int, tuple[torch.Tensor, ...]]] = [{} for _ in pasts]
        self.layers = [self._joined_layer(index) for index in range(depth)]
        self.layers += [slot.empty() for slot in slots[depth:]]

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = key_states, value_states
        if not self._sealed[layer_idx].has_keys:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        layer: Any = self.layers[layer_idx]
        seen = layer.get_mask_sizes(keys.shape[2])[0]
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        _stand_for(layer, self._joined.past + keys.shape[2])
        for number, (rows, _, length) in enumerate(self._joined.places):
            own, rooms = (None, None), (None, None)
            if past := self._pasts[number]:
                own = past.layers[layer_idx].keys, past.layers[layer_idx].values
                rooms = past.rooms.pop(layer_idx, rooms)
            self._kept[number][layer_idx], self._rooms[number][layer_idx] = zip(
                appended(own[0], keys[rows, :, :length], rooms[0], keys.new_empty),
                appended(own[1], values[rows, :, :length], rooms[1], values.new_empty),
                strict=True,
            )
        return self._padded(layer_idx, 0, keys, seen), self._padded(layer_idx, 1, values, seen)

    def states(self) -> list[KeptState]:
        """What the pass left of each call."""
        states = []
        for place, kept, rooms in zip(self._joined.places, self._kept, self._rooms, strict=True):
            layers, shape = [], place.state_shape
            for index, slot in enumerate(self._sealed):
                if slot.is_recurrent:
                    layer = _with_states([self.layers[index]], functools.partial(_rows, place.rows))
                else:
                    layer = copy.copy(self.layers[index])
                if index in kept:
                    layer.keys, layer.values = kept[index]
                    if slot.window and slot.is_recurrent:  # This kind holds only its window.
                        layer.keys, layer.values = (t[:, :, 1 - slot.window :] for t in kept[index])
                        del rooms[index]
                set_slot_length(layer, shape[1])
                layers.append(layer)
            states.append(KeptState(self._sealed, layers, shape, rooms))
        return states

    def _joined_layer(self, index: int) -> Any:
        slot, layers = self._sealed[index], [past.layers[index] for past in self._pasts if past]
        if not layers:
            return empty_layer(slot)
        layer = _with_states(layers, torch.cat) if slot.is_recurrent else copy.copy(layers[0])
        _stand_for(layer, self._joined.past)
        return layer

    def _padded(self, index: int, part: int, new: torch.Tensor, seen: int) -> torch.Tensor:
        """The last `seen` columns of the batch's keys or values."""
        if not self._joined.past:
            return new
        batch, heads, longest, width = new.shape
        parts = []
        for (rows, past, length), kept in zip(self._joined.places, self._kept, strict=True):
            end, own = seen - longest + length, kept[index][part]
            if past + length > end:  # It begins before the window.
                own = own[:, :, -end:]
            parts.append(Part(rows, slice(max(0, end - past - length), end), own))
        return PaddedRows.of(parts, self._filler, (batch, heads, seen, width))


def _stand_for(layer: Any, length: int) -> None:
    """Give a slot the batch's length. Code that read its keys would get NaN, and fail the probe."""
    set_slot_length(layer, length)
    if getattr(layer, "keys", None) is not None:
        layer.keys = layer.values = torch.tensor(torch.nan).expand(1, 1, length, 1)


def _with_states(layers: list[Any], make: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    """A recurrent slot like the first, each of whose states is made from those of all."""
    layer = copy.copy(layers[0])
    for name, held in vars(layers[0]).items():
        if isinstance(held, dict):
            alike = list(map(operator.attrgetter(name), layers))
            made = {
                key: make([each[key] for each in alike]) if torch.is_tensor(value) else value
                for key, value in held.items()
            }
            setattr(layer, name, made)
    return layer


def _rows(rows: slice, states: list[torch.Tensor]) -> torch.Tensor:
    return states[0][rows].clone()
