"""Running the sealed layers with the stock model's own code."""

import dataclasses
import functools
import gc
import itertools
import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch

from semiopen.formats.errors import FormatError
from semiopen.formats.package.shard import CONFIG_ENTRY, RESERVED_PREFIX, STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.formats.wire.frames import MAX_LENGTH, Dtype, Step, Tokens
from semiopen.runtime.architecture.kept_state import KeptState, cache_for_pass
from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.runtime.architecture.recurrence import Recurrence, try_recurrence
from semiopen.runtime.architecture.skeleton import Skeleton, view_as_tensor
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.architecture.spans import run_to_stop, stop_above
from semiopen.runtime.architecture.stack import build_config, rotary_depends_on_length
from semiopen.runtime.architecture.step_sizes import StepSizes
from semiopen.runtime.enclave.engines.interface import Batching, Call, Result, State, with_slack
from semiopen.runtime.enclave.engines.joining import join
from semiopen.runtime.enclave.engines.torch_batches import JoinedCache
from semiopen.runtime.enclave.engines.torch_probe import Probe

# Below this many multiplications a layer, waking a second thread costs more than it saves, and
# that thread then holds up a client on the same cores.
_ONE_THREAD_PRODUCTS = 32_000_000


class Entry(Protocol):
    """One of a shard's tensors, in the clear."""

    @property
    def spec(self) -> TensorSpec: ...

    @property
    def data(self) -> memoryview: ...


class TorchEngine:
    """Calls the stock forward pass, which builds every mask, and leaves above the seal."""

    name = "torch"

    def __init__(
        self, unsealed: Mapping[str, Entry], depth: int, *, sets_threads: bool = False
    ) -> None:
        """`sets_threads` is for a process that does nothing else with torch."""
        self._config = build_config(json.loads(bytes(unsealed[CONFIG_ENTRY].data)))
        self._slots = bottom_slots(self._config, self._config.num_hidden_layers)
        self._sealed = self._slots[:depth]
        self._weights = {
            name.removeprefix(STEM_PREFIX): tensor
            for name, tensor in unsealed.items()
            if name.startswith(STEM_PREFIX) or not name.startswith(RESERVED_PREFIX)
        }
        widest = max(
            max(tensor.spec.shape, default=1)
            for name, tensor in unsealed.items()
            if not name.startswith(RESERVED_PREFIX)
        )
        self.width = math.prod(token_shape(self._config))
        self._sizes = StepSizes(self._config, self._sealed, self.width, widest)
        in_layers = (t for name, t in self._weights.items() if STEM_PREFIX + name not in unsealed)
        self._layer_values = sum(math.prod(tensor.spec.shape) for tensor in in_layers) // depth
        self._most_threads = torch.get_num_threads() if sets_threads else None
        self._recurrences: dict[Dtype, Recurrence] = {}
        self._batchings: dict[Dtype, Batching | None] = {}
        self._unmasked: set[Dtype] = set()  # In these, attention by rows needs no mask to decode.
        self._computing = threading.RLock()  # Probes run outside the scheduler's turns.
        self._skeletons: dict[str, Skeleton] = {}
        self.vocabulary: int = self._config.vocab_size

    def memory_needed(self, step: Step, piece: int) -> int:
        recurrence = self._recurrence(step.dtype)
        return with_slack(step.batch * self._sizes.row_bytes(step, piece, recurrence))

    def can_split(self, step: Step, tokens: Tokens) -> bool:
        # Pieces need a cache, and with one transformers does not keep packed sequences apart.
        is_packed = tokens.is_restarting and not (step.has_padding or step.past or step.keep)
        return self._recurrence(step.dtype).can_be_split and not (
            is_packed or rotary_depends_on_length(self._config)
        )

    def forgets_past(self, dtype: Dtype) -> bool:
        return not self._recurrence(dtype).can_be_split

    def batching(self, dtype: Dtype) -> Batching | None:
        if dtype not in self._batchings:
            with self._computing:
                if dtype not in self._batchings:
                    self._batchings[dtype] = self._find_batching(dtype)
        return self._batchings[dtype]

    def run(
        self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool, piece: int = MAX_LENGTH
    ) -> Result:
        batch, length = tokens.ids.shape
        cache = None
        if keep or past or piece < length:
            cache = cache_for_pass(self._slots, len(self._sealed), cast(KeptState | None, past))
        if piece >= length:
            hidden = self._forward(tokens, dtype, cache)
        else:
            held = getattr(torch, dtype.partition("/")[0])
            hidden = torch.empty(batch, length, self.width, dtype=held)
            # No piece is a single token unasked, since a recurrence is not given its padding bit.
            for start, end in itertools.pairwise([*range(0, length - (piece > 1), piece), length]):
                hidden[:, start:end] = self._forward(tokens.between(start, end), dtype, cache)
        output = hidden.view(torch.uint8).flatten().numpy().data
        if cache is None or not keep:
            return output, None
        shape = batch, length + (past.shape[1] if past else 0)
        return output, KeptState.left_by(self._sealed, cache, shape)

    def run_together(self, calls: Sequence[Call]) -> list[Result]:
        joined, pasts = join(calls), [cast(KeptState | None, call.past) for call in calls]
        is_unpadded = all(call.tokens.attended is None for call in calls)
        if is_unpadded and joined.tokens.ids.shape[1] == 1 and calls[0].dtype in self._unmasked:
            unmasked = dataclasses.replace(joined.tokens, attended=None)
            joined = dataclasses.replace(joined, tokens=unmasked)
        with torch.inference_mode():
            cache = JoinedCache(self._slots, len(self._sealed), joined, pasts)
            hidden = self._forward(joined.tokens, calls[0].dtype, cache)
            outputs = joined.outputs(hidden.view(torch.uint8).numpy())
            return list(zip(outputs, cache.states(), strict=True))

    def close(self) -> None:
        with self._computing:
            self._weights.clear()
            self._skeletons.clear()
        gc.collect()

    def _find_batching(self, dtype: Dtype) -> Batching | None:
        """Rules cover what would show only on long sequences, and a probe covers the rest."""
        # Where attention picks its best keys, as an indexer does, padding would settle the ties.
        picks_keys = hasattr(self._config, "keep_window_size") or not all(
            slot.is_ordinary for slot in self._sealed
        )
        if picks_keys or rotary_depends_on_length(self._config):
            return None
        probe = Probe(self, dtype)
        found = probe.batching(all(slot.is_croppable for slot in self._sealed))
        if found and self._counts_past(dtype):
            return dataclasses.replace(found, pads_pasts=False)
        if found and found.pads_pasts and not any(slot.window for slot in self._sealed):
            self._unmasked.add(dtype)
            if not probe.decodes_together():
                self._unmasked.remove(dtype)
        return found

    def _counts_past(self, dtype: Dtype) -> bool:
        """Whether a sealed layer asks how long the cache is, and so would count any padding."""
        cache: Any = cache_for_pass(self._slots, len(self._sealed), None)
        measure, lengths = cache.get_seq_length, []

        def watched(*args: Any, **kwargs: Any) -> Any:
            lengths.append(measure(*args, **kwargs))
            return lengths[-1]

        cache.get_seq_length = watched
        # Below the layers, the length only makes masks and positions, which the probe has tried.
        first = self._skeleton(dtype.partition("/")[0]).stack.layers[0]
        with first.register_forward_pre_hook(lambda *_: lengths.clear()):
            self._forward(Tokens(np.zeros((1, 2), np.int32), None, None), dtype, cache)
        return bool(lengths)

    def _recurrence(self, dtype: Dtype) -> Recurrence:
        if not any(slot.is_recurrent for slot in self._sealed):
            return Recurrence()
        if dtype not in self._recurrences:
            tokens = Tokens(np.zeros((1, 2), np.int32), None, None)
            cache = cache_for_pass(self._slots, len(self._sealed), None)
            run = functools.partial(self._forward, tokens, dtype, cache)
            self._recurrences[dtype] = try_recurrence(run, cache)
        return self._recurrences[dtype]

    def _forward(self, tokens: Tokens, dtype: Dtype, cache: Any) -> torch.Tensor:
        held, _, lowered = dtype.partition("/")
        autocast = torch.autocast("cpu", getattr(torch, lowered, None), enabled=bool(lowered))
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
        if "attention_mask" in inputs and not any(slot.has_keys for slot in self._slots):
            inputs["attention_mask"] = inputs["attention_mask"][:, -tokens.ids.shape[1] :]
        with self._computing:
            self._fit_threads(tokens)
            owner = self._skeleton(held).stack.owner
            with torch.inference_mode(), autocast:
                hidden = run_to_stop(owner, **inputs, cache=cache, use_cache=cache is not None)
        return hidden.flatten(2).to(getattr(torch, held)).contiguous()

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
        depth = len(self._sealed)
        for name in skeleton.slots.keys() - filled:
            if skeleton.stack.layer_of(name) in range(depth):
                raise FormatError(f"The sealed shard lacks {name}.")
        stop_above(skeleton.stack, depth)
        return skeleton

    def _load(self, skeleton: Skeleton) -> set[str]:
        return skeleton.load(self._weights, self._read)

    def _read(self, name: str) -> torch.Tensor:
        return view_as_tensor(self._weights[name].spec, self._weights[name].data)
