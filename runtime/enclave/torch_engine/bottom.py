"""Running the sealed layers with the stock model's own code."""

import gc
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from semiopen.formats.errors import FormatError
from semiopen.formats.frames import DTYPE_BYTES, Dtype, Step
from semiopen.formats.shard import CONFIG_ENTRY, RESERVED_PREFIX, STEM_PREFIX, PlainTensor
from semiopen.runtime.enclave.engine import Call, Result, State, Tokens
from semiopen.runtime.enclave.torch_engine.anatomy import (
    attention_windows,
    build_config,
    causal_lm_class,
    layer_input,
)
from semiopen.runtime.enclave.torch_engine.skeleton import Skeleton, view_as_tensor

# Below this many multiplications a layer, waking a second thread costs more than it saves, and
# that thread then holds up a client on the same cores.
_ONE_THREAD_PRODUCTS = 32_000_000


@dataclass(frozen=True, repr=False)
class _KeysAndValues:
    layers: list[tuple[torch.Tensor, torch.Tensor]]  # Each [batch, heads, length, head width].

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.layers for tensor in pair)

    @property
    def shape(self) -> tuple[int, int]:
        keys = self.layers[0][0]
        return keys.shape[0], keys.shape[-2]

    def select(self, rows: list[int], length: int) -> "_KeysAndValues":
        index = slice(None) if rows == list(range(self.shape[0])) else rows
        return _KeysAndValues(
            [(keys[index, :, :length], values[index, :, :length]) for keys, values in self.layers]
        )


class BoundaryReached(Exception):
    def __init__(self, hidden: torch.Tensor) -> None:
        super().__init__()
        self.hidden = hidden


def stop_at_boundary(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    raise BoundaryReached(layer_input(args, kwargs))


class TorchEngine:
    """Calls the stock forward pass, which builds every mask, and leaves at the first open layer."""

    name = "torch"
    merges_calls = False  # In some families padding would change the positions or their scaling.

    def __init__(
        self, unsealed: Mapping[str, PlainTensor], depth: int, *, sets_threads: bool = False
    ) -> None:
        """`sets_threads` is for a process that does nothing else with torch."""
        self._config = build_config(json.loads(bytes(unsealed[CONFIG_ENTRY].data)))
        self._windows = attention_windows(self._config, depth)
        self._weights = {
            name.removeprefix(STEM_PREFIX): view_as_tensor(tensor.spec, tensor.data)
            for name, tensor in unsealed.items()
            if name.startswith(STEM_PREFIX) or not name.startswith(RESERVED_PREFIX)
        }
        self._widest = max(
            max(tensor.spec.shape, default=1)
            for name, tensor in unsealed.items()
            if not name.startswith(RESERVED_PREFIX)
        )
        in_layers = (t for name, t in self._weights.items() if STEM_PREFIX + name not in unsealed)
        self._layer_values = sum(tensor.numel() for tensor in in_layers) // depth
        self._most_threads = torch.get_num_threads() if sets_threads else None
        self._has_fused_attention = causal_lm_class(self._config)._supports_sdpa
        self._skeletons: dict[str, Skeleton] = {}
        self.width: int = self._config.hidden_size
        self.vocabulary: int = self._config.vocab_size

    def memory_needed(self, step: Step) -> int:
        config, value_bytes = self._config, DTYPE_BYTES[step.dtype]
        experts = getattr(config, "num_experts_per_tok", None) or 1
        activations = step.length * (4 * self._widest * experts + 8 * config.hidden_size) * 4
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        kept_heads = getattr(config, "num_key_value_heads", None) or heads
        # Keys and values are selected and then joined, and one layer's are spread over the heads.
        cache = (
            step.total_length
            * 2
            * head_width
            * value_bytes
            * (2 * len(self._windows) * kept_heads + heads)
        )
        per_pair = 0
        if not self._has_fused_attention:
            per_pair = 12 * heads
        elif (
            step.has_padding
            or step.past
            or any(self._windows)
            or (step.has_positions and not step.keep)
        ):
            per_pair = 8  # A mask is built in full.
        return int(step.batch * (activations + cache + per_pair * step.length * step.total_length))

    def run(self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool) -> Result:
        self._fit_threads(tokens)
        held, _, lowered = dtype.partition("/")
        autocast = torch.autocast("cpu", getattr(torch, lowered, None), enabled=bool(lowered))
        owner = self._skeleton(held).stack.owner
        cache = self._cache(cast(_KeysAndValues | None, past)) if keep or past else None
        arrays = {
            "input_ids": tokens.ids,
            "position_ids": tokens.positions,
            "attention_mask": tokens.attended,
        }
        inputs = {
            name: torch.from_numpy(array.astype(np.int64))
            for name, array in arrays.items()
            if array is not None
        }
        try:
            with torch.inference_mode(), autocast:
                owner(**inputs, cache=cache, use_cache=cache is not None)
        except BoundaryReached as boundary:
            hidden = boundary.hidden.to(getattr(torch, held)).contiguous()
        else:
            raise FormatError("The model never reached its first open layer.")
        output = hidden.view(torch.uint8).flatten().numpy().data
        if cache is None or not keep:
            return output, None
        return output, _KeysAndValues([(layer.keys, layer.values) for layer in cache.layers])

    def run_together(self, calls: Sequence[Call]) -> list[Result]:
        return [self.run(call.tokens, call.dtype, call.past, keep=True) for call in calls]

    def close(self) -> None:
        self._weights.clear()
        self._skeletons.clear()
        gc.collect()

    def _fit_threads(self, tokens: Tokens) -> None:
        if self._most_threads is not None:
            is_small = tokens.ids.size * self._layer_values < _ONE_THREAD_PRODUCTS
            if (threads := 1 if is_small else self._most_threads) != torch.get_num_threads():
                torch.set_num_threads(threads)

    def _skeleton(self, dtype: str) -> Skeleton:
        if dtype not in self._skeletons:
            self._skeletons[dtype] = self._build(dtype)
        return self._skeletons[dtype]

    def _build(self, dtype: str) -> Skeleton:
        skeleton = Skeleton(self._config, getattr(torch, dtype))
        filled = skeleton.load(self._weights, self._weights.__getitem__)
        depth = len(self._windows)
        for name in skeleton.slots.keys() - filled:
            if skeleton.stack.layer_of(name) in range(depth):
                raise FormatError(f"The sealed shard lacks {name}.")
        skeleton.stack.layers[depth].register_forward_pre_hook(stop_at_boundary, with_kwargs=True)
        return skeleton

    def _cache(self, past: _KeysAndValues | None) -> Any:
        cache = DynamicCache()
        cache.layer_class_to_replicate = None
        for index, window in enumerate(self._windows):
            layer: Any = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
            if past is not None:
                keys, values = past.layers[index]
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
            if window is not None:
                # Attends to the same slice as the stock cache, so rounding matches, but keeps
                # every token, so that a client can crop to any length.
                layer.activate_past_recording()
                layer.cumulative_length = past.shape[1] if past else 0
            cache.layers.append(layer)
        return cache
