"""Joining a stock model's forward pass to the enclave, through proxies for its sealed layers."""

import inspect
import math
import threading
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache

from semiopen.formats.errors import SealedError
from semiopen.formats.wire.frames import MAX_LENGTH, Tokens
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.architecture.stack import (
    find_stack,
    layer_input,
    make_rotary_stateless,
    rotary_depends_on_length,
    unscaled_length,
)
from semiopen.runtime.client.calls import Boundary, EnclaveClient
from semiopen.runtime.client.sequences.boundary import ReusingBoundary
from semiopen.runtime.compat.transformers import attention_implementation
from semiopen.runtime.guards.config_watch import ConfigWatch
from semiopen.runtime.guards.hooks import intercept, same_values
from semiopen.runtime.guards.stem import Stem, is_at_hand
from semiopen.runtime.output_cache.cache import OutputCache
from semiopen.runtime.stitching.crossing import as_ints, refuse_what_cannot_cross, wire_dtype
from semiopen.runtime.stitching.handles import as_digits, new_handles, newest_handles, write_handles
from semiopen.runtime.stitching.hidden_states import without_inner_states
from semiopen.runtime.stitching.packed_sequences import (
    document_bounds,
    refuse_bounds,
    run_documents,
)
from semiopen.runtime.stitching.padding import padding_bits
from semiopen.runtime.stitching.proxies import SealedLayer, holds_proxy, put_proxies
from semiopen.runtime.stitching.replay import History
from semiopen.runtime.stitching.rewinding import extend_uncroppable

_HISTORY = "_semiopen_history"  # Kept on slot 0 of a cache, so it is copied and freed with it.


@dataclass
class _Pass:
    """One forward pass: what the layers' owner was given, and what the enclave answered."""

    owner: Any
    inputs: dict[str, Any]
    uses_flash: bool
    is_answered_early: bool = False
    next_layer: int = 0
    answer: torch.Tensor | None = None  # [batch, length, width]. Layers are given only copies.
    handles: torch.Tensor | None = None  # [batch, length, digits]
    first_output: torch.Tensor | None = None  # The copy that layer 0 gave.
    cache: Any = None
    history: History | None = None


class _PerThread(threading.local):
    current: _Pass | None = None


_per_thread = _PerThread()


@dataclass(frozen=True, kw_only=True)
class Link:
    """What stands in for a model's bottom `depth` layers."""

    boundary: Boundary
    depth: int
    returns_tuples: bool  # As `expects_tuple` says of the model.
    token_shape: tuple[int, ...] | None = None  # As `token_shape` does, if not the hidden size.
    package_id: str = ""
    outputs: OutputCache | None = None


class Stitch:
    """Joins one model's proxies to the enclave. `before` and `after` are the owner's hooks."""

    def __init__(self, model: Any, link: Link, stem: Stem | None = None) -> None:
        """Replace the bottom layers of a stock model with proxies."""
        stack = find_stack(model)
        owner: Any = stack.owner
        self.boundary = link.boundary
        self._package_id, self._outputs = link.package_id, link.outputs
        self._returns_tuples = link.returns_tuples
        self._token_shape = link.token_shape or (owner.config.hidden_size,)
        self._stem = stem
        self._config_watch = ConfigWatch(owner.config, link.depth)
        self._slots = slots = bottom_slots(owner.config, link.depth)
        self._uncroppable = next((i for i, slot in enumerate(slots) if not slot.is_croppable), None)
        self._layers_name = stack.path.rpartition(".")[2]
        self._parameters = list(inspect.signature(owner.forward).parameters)
        self._scales_by_length = rotary_depends_on_length(owner.config)
        self._listening: RemovableHandle | None = None
        put_proxies(stack, link.depth, self.run_layer)
        make_rotary_stateless(owner)
        self.listen_last(owner, nn.Module.register_forward_pre_hook)
        intercept(owner, "register_forward_pre_hook", self.listen_last)
        owner.register_forward_hook(self.after, always_call=True)

    def reuse_prefixes(self, config: Any) -> ReusingBoundary:
        """From now on, a generation is not charged for a prefix that an earlier one has sent."""
        client, width = cast(EnclaveClient, self.boundary), math.prod(self._token_shape)
        self.boundary = ReusingBoundary(
            client, width, self._uncroppable is None, unscaled_length(config) or MAX_LENGTH
        )
        return self.boundary

    def listen_last(self, owner: nn.Module, register: Any, *args: Any, **options: Any) -> Any:
        """Add any other hook, then `before` behind it, to see the inputs as that leaves them."""
        handle = register(owner, *args, **options) if args or options else None
        # In this order, so that a pass in another thread never goes without it.
        earlier, self._listening = self._listening, register(owner, self.before, with_kwargs=True)
        if earlier is not None:
            earlier.remove()
        return handle

    def before(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._begin(owner, args, kwargs, torch.compiler.is_compiling())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(
        self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool
    ) -> None:
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        refuse_what_cannot_cross(owner.config, self._parameters, inputs)
        self._config_watch.check(owner.config)
        current = _Pass(owner, inputs, "flash" in attention_implementation(owner.config))
        ids, cache = inputs.get("input_ids"), inputs.get("cache")
        # A call from within the loop over the layers would split the graph at every one of them.
        if is_compiled and ids is not None and self._can_answer_early(current, cache):
            shape = (*ids.reshape(-1, ids.shape[-1]).shape, *self._token_shape)
            like = owner.get_input_embeddings().weight.new_empty(()).expand(shape)
            self._ask_enclave(current, like, cache, {})
            setattr(current.cache.layers[0], _HISTORY, current.history)
            current.is_answered_early = True
        _per_thread.current = current

    def _can_answer_early(self, current: _Pass, cache: Any) -> bool:
        """Nothing is checked within the graph, so only if the proxies stand just as they were."""
        owner, depth = current.owner, len(self._slots)
        layers = getattr(owner, self._layers_name)[: owner.config.num_hidden_layers]
        places = [
            layer.index if "forward" not in vars(layer) else None
            for layer in layers
            if isinstance(layer, SealedLayer)
        ]
        return (
            isinstance(cache, Cache)
            and bool(cache.layers)
            and not (torch.is_grad_enabled() or current.uses_flash)
            and is_at_hand(owner.get_input_embeddings().weight)
            and places == list(range(depth))
            and all(isinstance(layer, SealedLayer) for layer in layers[:depth])
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, owner: Any, args: tuple[Any, ...], output: Any) -> Any:
        current, _per_thread.current = _per_thread.current, None
        layers, depth = getattr(owner, self._layers_name), len(self._slots)
        if output is None or not holds_proxy(layers[0]):
            return output  # It failed, or has no sealed layer left.
        # There is no pass if a hook has called another stitched model meanwhile.
        if current and not current.is_answered_early and current.next_layer != depth:
            raise _out_of_order()
        first_output = current.first_output if current else None
        if isinstance(output, tuple):
            count = min(len(layers), owner.config.num_hidden_layers) + 1
            return tuple(
                without_inner_states(item, depth, first_output)
                if isinstance(item, tuple) and len(item) == count
                else item
                for item in output
            )
        if getattr(output, "hidden_states", None) is not None:
            output.hidden_states = without_inner_states(output.hidden_states, depth, first_output)
        return output

    def run_layer(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The first sealed layer gives the enclave's answer, and the others pass that on."""
        current, hidden = _per_thread.current, layer_input(args, kwargs)
        if current is not None and current.is_answered_early:
            hidden = _pass_on(current, index, hidden)
        else:
            hidden = self._run_checked(index, hidden, args, kwargs)
        return (hidden, None) if self._returns_tuples else hidden

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_checked(
        self, index: int, hidden: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        if (current := _per_thread.current) is None:
            raise SealedError("A sealed layer cannot be called on its own.", "Call the model.")
        if index != current.next_layer:
            raise _out_of_order()
        current.next_layer += 1
        if current.answer is not None:
            is_last = current.next_layer == len(self._slots)
            if is_last and not same_values(hidden, current.answer.to(hidden)):
                raise SealedError(
                    "A change to the states between sealed layers cannot reach the enclave.",
                    "Change the last sealed layer's output, or an open layer's.",
                )
            return _pass_on(current, index, hidden)
        if not holds_proxy(getattr(current.owner, self._layers_name)[0]):
            raise _out_of_order()
        if self._stem:
            self._stem.check_entry(current.owner, current.inputs["input_ids"], hidden)
        cache = next((v for v in (*args, *kwargs.values()) if isinstance(v, Cache)), None)
        self._ask_enclave(current, hidden, cache, kwargs)
        answer = _pass_on(current, index, hidden)
        if cache is not None:
            setattr(cache.layers[0], _HISTORY, current.history)
        # Reentrant checkpointing skips a layer's gradients unless its input requires them.
        return answer.requires_grad_(hidden.requires_grad)

    def _ask_enclave(
        self, current: _Pass, like: torch.Tensor, cache: Any, layer_options: dict[str, Any]
    ) -> None:
        """For an answer with the shape and dtype of `like`: [batch, length, width]."""
        boundary = self.boundary
        batch, length, width = *like.shape[:2], like.shape[2:].numel()
        dtype = wire_dtype(like)
        past_length = 0 if cache is None else int(cache.get_seq_length(0))
        history = History(self._package_id)
        rows: list[int] = []
        past_bits = np.empty((batch, 0), np.bool_)
        if past_length:
            history, rows = self._continued_rows(cache.layers[0], past_length, batch)
            past_bits = history.attended(rows, past_length)
        inputs = current.inputs
        if (positions := inputs.get("position_ids")) is not None and positions.ndim > 2:
            raise SealedError(
                "position_ids cannot have an axis for each dimension of an image.",
                "Pass one position for each token, as [batch, length].",
            )
        tokens = Tokens(
            as_ints(inputs["input_ids"].reshape(batch, length)),
            None if positions is None else as_ints(positions.expand(batch, length)),
            padding_bits(inputs.get("attention_mask"), cache, self._slots, past_bits, length),
        )

        def run_alone(tokens: Tokens) -> bytearray:
            if self._outputs:
                return self._outputs.step(boundary, tokens, dtype, width)
            return boundary.step(tokens, dtype, width, None, keep=False)[0]

        if self._uncroppable is not None:
            refuse_bounds(tokens, inputs, current.uses_flash, self._slots[self._uncroppable].kind)
        if current.uses_flash and (bounds := document_bounds(tokens, layer_options)):
            if past_length or getattr(cache, "is_compileable", False):
                raise SealedError(
                    "Packed sequences cannot go into a static cache, or continue any.",
                    "Pass use_cache=False.",
                )
            output = run_documents(run_alone, tokens, bounds, self._scales_by_length)
            handles = new_handles(batch, length)  # With no history, so nothing can continue them.
        elif cache is None:
            if current.uses_flash and tokens.attended is None:  # A mask keeps each row whole.
                tokens = replace(tokens, attended=np.ones((batch, length), np.bool_))
            output = run_alone(tokens)
        elif self._outputs and _is_unused(past_length, tokens):
            output = run_alone(tokens)
            handles, current.history = history.unsent(tokens, dtype)
        else:
            call = boundary, rows, past_length, tokens, dtype, width
            output, handles, current.history = (
                history.extend(*call)
                if self._uncroppable is None
                else extend_uncroppable(history, *call, cache=cache, index=self._uncroppable)
            )
        answer = torch.frombuffer(output, dtype=like.dtype).view(like.shape)
        current.answer, current.cache = answer.to(like.device), cache
        if cache is not None:
            current.handles = as_digits(handles).to(like)

    def _continued_rows(self, slot: Any, length: int, batch: int) -> tuple[History, list[int]]:
        history: History | None = getattr(slot, _HISTORY, None)
        newest = newest_handles(slot, length)
        if history and history.package_id == self._package_id and newest is not None:
            rows = history.find_rows(newest, length)
            if rows is not None and len(rows) == batch:
                return history, rows
        raise SealedError(
            "This cache was filled by another model or batch, or was rebuilt or quantised, "
            "or holds packed sequences.",
            "Use a dynamic or static cache, and copy it with copy.deepcopy. "
            "In place of prefix tuning, use LoRA.",
        )


def _out_of_order() -> SealedError:
    return SealedError(
        "The sealed layers cannot be skipped, repeated or reordered: the enclave runs them as one.",
        "Change only the open layers.",
    )


def _pass_on(current: _Pass, index: int, hidden: torch.Tensor) -> torch.Tensor:
    if current.handles is not None:
        # Mask sizes come from the first slot of each kind, so every slot must keep count.
        write_handles(current.cache, index, current.handles.to(hidden))
    if index > 0 or current.answer is None:
        return hidden
    current.first_output = current.answer.to(hidden, copy=True)  # Also for torch's alignment.
    return current.first_output


def _is_unused(past_length: int, tokens: Tokens) -> bool:
    """Whether a cache is just the one that a training pass makes by default and then drops."""
    # With a cache, transformers does not keep packed sequences apart, so the output would differ.
    return torch.is_grad_enabled() and not past_length and not tokens.is_restarting
