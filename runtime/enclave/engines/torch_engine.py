"""Running the sealed layers with the stock model's own code."""

import gc
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import torch

from semiopen.formats.errors import FormatError
from semiopen.formats.package.shard import CONFIG_ENTRY, RESERVED_PREFIX, STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.formats.wire.frames import DTYPE_BYTES, MAX_LENGTH, Dtype, Step, Tokens
from semiopen.runtime.architecture.skeleton import Skeleton, view_as_tensor
from semiopen.runtime.architecture.spans import bottom_cache, run_to_stop, stop_above
from semiopen.runtime.architecture.stack import (
    attention_windows,
    build_config,
    causal_lm_class,
    rotary_depends_on_length,
)
from semiopen.runtime.compat.transformers import attention_implementation, supports_sdpa
from semiopen.runtime.enclave.engines.interface import Call, Result, State, with_slack

# Below this many multiplications a layer, waking a second thread costs more than it saves, and
# that thread then holds up a client on the same cores.
_ONE_THREAD_PRODUCTS = 32_000_000


class Entry(Protocol):
    """One of a shard's tensors, in the clear."""

    @property
    def spec(self) -> TensorSpec: ...

    @property
    def data(self) -> memoryview: ...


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

    def shortened(self, length: int) -> "_KeysAndValues":
        return _KeysAndValues(
            [(k[:, :, :length].clone(), v[:, :, :length].clone()) for k, v in self.layers]
        )


class TorchEngine:
    """Calls the stock forward pass, which builds every mask, and leaves above the seal."""

    name = "torch"
    merges_calls = False  # In some families padding would change the positions or their scaling.

    def __init__(
        self, unsealed: Mapping[str, Entry], depth: int, *, sets_threads: bool = False
    ) -> None:
        """`sets_threads` is for a process that does nothing else with torch."""
        self._config = build_config(json.loads(bytes(unsealed[CONFIG_ENTRY].data)))
        self._windows = attention_windows(self._config, depth)
        self._weights = {
            name.removeprefix(STEM_PREFIX): tensor
            for name, tensor in unsealed.items()
            if name.startswith(STEM_PREFIX) or not name.startswith(RESERVED_PREFIX)
        }
        self._widest = max(
            max(tensor.spec.shape, default=1)
            for name, tensor in unsealed.items()
            if not name.startswith(RESERVED_PREFIX)
        )
        in_layers = (t for name, t in self._weights.items() if STEM_PREFIX + name not in unsealed)
        self._layer_values = sum(math.prod(tensor.spec.shape) for tensor in in_layers) // depth
        self._most_threads = torch.get_num_threads() if sets_threads else None
        self._has_fused_attention = (
            supports_sdpa(causal_lm_class(self._config))
            and attention_implementation(self._config) != "eager"
        )
        self._skeletons: dict[str, Skeleton] = {}
        self.width: int = self._config.hidden_size
        self.vocabulary: int = self._config.vocab_size

    def memory_needed(self, step: Step, piece: int) -> int:
        config, value_bytes = self._config, DTYPE_BYTES[step.dtype]
        experts = getattr(config, "num_experts_per_tok", None) or 1
        activations = piece * (4 * self._widest * experts + 8 * config.hidden_size) * 4
        output = step.length * config.hidden_size * value_bytes * (piece < step.length)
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
            or piece < step.length
            or any(self._windows)
            or (step.has_positions and not step.keep)
        ):
            per_pair = 8  # A mask is built in full.
        pairs = piece * step.total_length
        return with_slack(step.batch * (activations + output + cache + per_pair * pairs))

    def can_split(self, step: Step, tokens: Tokens) -> bool:
        # Pieces need a cache, and with one transformers does not keep packed sequences apart.
        is_packed = tokens.is_restarting and not (step.has_padding or step.past or step.keep)
        return not (is_packed or rotary_depends_on_length(self._config))

    def run(
        self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool, piece: int = MAX_LENGTH
    ) -> Result:
        self._fit_threads(tokens)
        batch, length = tokens.ids.shape
        needs_cache = keep or past or piece < length
        earlier = cast(_KeysAndValues, past).layers if past else []
        cache = bottom_cache(self._windows, earlier) if needs_cache else None
        if piece >= length:
            hidden = self._forward(tokens, dtype, cache)
        else:
            held = getattr(torch, dtype.partition("/")[0])
            hidden = torch.empty(batch, length, self.width, dtype=held)
            for start in range(0, length, piece):
                part = tokens.between(start, min(start + piece, length))
                hidden[:, start : start + piece] = self._forward(part, dtype, cache)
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

    def _forward(self, tokens: Tokens, dtype: Dtype, cache: Any) -> torch.Tensor:
        held, _, lowered = dtype.partition("/")
        autocast = torch.autocast("cpu", getattr(torch, lowered, None), enabled=bool(lowered))
        owner = self._skeleton(held).stack.owner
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
        with torch.inference_mode(), autocast:
            hidden = run_to_stop(owner, **inputs, cache=cache, use_cache=cache is not None)
        return hidden.to(getattr(torch, held)).contiguous()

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
        filled = self._load(skeleton)
        depth = len(self._windows)
        for name in skeleton.slots.keys() - filled:
            if skeleton.stack.layer_of(name) in range(depth):
                raise FormatError(f"The sealed shard lacks {name}.")
        stop_above(skeleton.stack, depth)
        return skeleton

    def _load(self, skeleton: Skeleton) -> set[str]:
        return skeleton.load(self._weights, self._read)

    def _read(self, name: str) -> torch.Tensor:
        return view_as_tensor(self._weights[name].spec, self._weights[name].data)
