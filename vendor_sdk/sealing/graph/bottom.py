"""The sealed layers as a function of tensors alone, which is what the exporter traces."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache

from semiopen.formats.package.onnx_layout import mask_input
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.slots import Slot, bottom_slots
from semiopen.runtime.architecture.spans import run_to_stop, stop_above
from semiopen.runtime.compat.transformers import attention_implementation
from semiopen.vendor_sdk.compat.transformers import (
    StateKey,
    recurrent_states,
    set_recurrent_states,
    unwindowed_cache_layer,
)
from semiopen.vendor_sdk.sealing.graph.experts import GroupedProducts
from semiopen.vendor_sdk.sealing.graph.scans import scanning
from semiopen.vendor_sdk.sealing.graph.weights import StoredWeights

_RECURRENT_MASKS = ("linear_attention", "conv")


class _WatchedCache(DynamicCache):
    was_measured = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_measured = True
        return super().get_seq_length(layer_idx)


class _ComplexAsPairs(TorchFunctionMode):
    """The exporter cannot add an axis to complex numbers, as some families' rotations do."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.unsqueeze, torch.Tensor.__getitem__) and args[0].is_complex():
            shape = func(*args, **kwargs or {}).shape
            if math.prod(shape) == args[0].numel():
                return torch.view_as_complex(torch.view_as_real(args[0]).reshape(*shape, 2))
        return func(*args, **kwargs or {})


class Bottom(nn.Module):
    """A first pass, with no past, finds out which states there are. Later ones take them."""

    def __init__(self, skeleton: Skeleton, stored: StoredWeights, layers: list[Slot]) -> None:
        super().__init__()
        self._skeleton = skeleton  # No module, so the open layers' parameters are not traced.
        self._stored, self._layers = stored, layers
        self._state_keys: list[tuple[int, StateKey]] = []
        self.counts_past = False  # Whether a layer asks how long the cache is.
        self.widest_routed = 0  # The most values that one token has in a product with experts.
        stop_above(skeleton.stack, len(layers))

    def forward(
        self,
        ids: torch.Tensor,
        positions: torch.Tensor,
        masks: dict[str, torch.Tensor],
        past: list[torch.Tensor],
        states: list[torch.Tensor],
        weights: list[torch.Tensor],
    ) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
        """The hidden states, and what `past` and `states` become. `masks` has the graph's names."""
        stack, cache = self._skeleton.stack, self._cache(past, states)
        named = self._stored.as_loaded(weights)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": self._mask(masks)}
        recurrent = sorted({index for index, _ in self._state_keys})
        # Below the layers, the length only makes masks and positions, and those are given.
        forgetting = stack.layers[0].register_forward_pre_hook(
            lambda *_: setattr(cache, "was_measured", False)
        )
        products = GroupedProducts(named)
        with forgetting, scanning(stack, recurrent, cache), products, _ComplexAsPairs():
            hidden = run_to_stop(
                torch.func.functional_call,
                self._skeleton.model,
                named,
                kwargs=inputs | {"cache": cache, "use_cache": True},
                tie_weights=False,
            )
        slots: list[tuple[Slot, Any]] = list(zip(self._layers, cache.layers, strict=True))
        after = {
            (index, key): state
            for index, (layer, slot) in enumerate(slots)
            if layer.states
            for key, state in recurrent_states(slot).items()
        }
        if not (past or states):
            self._state_keys, self.counts_past = list(after), cache.was_measured
            self.widest_routed = products.most_values // ids.numel()
        present = [t for layer, slot in slots if layer.mask for t in (slot.keys, slot.values)]
        return hidden, present, [after[key] for key in self._state_keys]

    def _cache(self, past: list[torch.Tensor], states: list[torch.Tensor]) -> _WatchedCache:
        """It keeps every token's keys and values, and the masks alone make windows."""
        cache, pairs = _WatchedCache(), zip(past[::2], past[1::2], strict=True)
        cache.layer_class_to_replicate = None
        for layer in self._layers:
            slot = unwindowed_cache_layer(bool(layer.mask), layer.states)
            if past and layer.mask:
                keys, values = next(pairs)
                slot.lazy_initialization(keys, values)
                slot.keys, slot.values = keys, values
            cache.layers.append(slot)
        for (index, key), state in zip(self._state_keys, states, strict=True):
            set_recurrent_states(cache.layers[index], {key: state})
        return cache

    def _mask(self, masks: dict[str, torch.Tensor]) -> Any:
        """One mask, or one for each kind of layer, as the family's own code would make them."""
        config, unpadded = self._skeleton.model.config, masks.get("unpadded")
        if not any(slot.has_keys for slot in bottom_slots(config, config.num_hidden_layers)):
            return unpadded
        visible = {name: mask for name, mask in masks.items() if mask is not unpadded}
        if attention_implementation(config) == "eager":
            least = torch.finfo(torch.float32).min
            visible = {name: torch.where(mask, 0.0, least) for name, mask in visible.items()}
        if len(visible) == 1 and unpadded is None:
            return next(iter(visible.values()))
        by_kind = defaultdict(lambda: None, dict.fromkeys(_RECURRENT_MASKS, unpadded))
        for layer in self._layers:
            if layer.mask:
                name = mask_input(layer.window, layer.is_chunked)
                by_kind[layer.kind] = by_kind[layer.mask] = visible[name]
        return by_kind
