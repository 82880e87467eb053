"""What a replica computes in place of sealed layers, in every kind of call to its model."""

import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from semiopen.runtime.architecture.spans import as_output, intercepting
from semiopen.runtime.architecture.stack import Stack, find_stack, layer_input
from semiopen.vendor_sdk.audit.attacks.models import Network

Addition = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From ids and padding bits [batch, length], what to add to layer 0's input [..., width]."""

GATE = "stand_in_gate"
# A gate must open within a few steps, at a rate that suits weights of a tenth of its size.
_GATE_SCALE = 10


def add_gate(replica: Network, index: int, values: torch.Tensor, *, trains: bool) -> None:
    """Scale what this layer adds to each channel, so that at zero it is the identity."""
    gate = nn.Parameter(values.to(replica.model.device, copy=True), requires_grad=trains)
    replica.stack.layers[index].register_parameter(GATE, gate)


class StandIn:
    """Leaves out `skipped` layers, applies any gates, and adds `addition` below layer 0.

    It holds no module, since a cycle would keep a finished replica's weights in memory.
    """

    def __init__(self, skipped: Collection[int], addition: Addition | None = None) -> None:
        self._skipped, self._addition = skipped, addition
        self._call = ExitStack()
        self._ids = torch.empty(0)  # Those of the last call, after all that its cache held.

    def install(self, replica: Network) -> Network:
        replica.model.register_forward_pre_hook(self._begin, with_kwargs=True)
        replica.model.register_forward_hook(lambda *_: self._call.close(), always_call=True)
        return replica

    def _begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids, cache = args[0] if args else kwargs["input_ids"], kwargs.get("cache")
        past = 0 if cache is None else int(cache.get_seq_length())
        self._ids = torch.hstack([self._ids[:, :past], ids]) if past else ids
        added = None
        if self._addition:
            mask = kwargs.get("attention_mask")
            attended = torch.ones_like(self._ids) if mask is None else mask
            added = self._addition(self._ids, attended.bool())[:, past:]
        stack = find_stack(model)
        run = functools.partial(self._run, stack, added, kwargs.get("use_cache") is not False)
        self._call.enter_context(intercepting(stack, range(len(stack.layers)), run))

    def _run(
        self,
        stack: Stack,
        added: torch.Tensor | None,
        may_cache: bool,
        index: int,
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden = layer_input(args, kwargs)
        kwargs.pop("hidden_states", None)
        if index == 0 and added is not None:
            hidden = hidden + added.reshape(hidden.shape)
        if index in self._skipped:
            if may_cache:  # Only so that its cache has the length by which masks are built.
                forward(hidden, *args[1:], **kwargs)
            return as_output(stack, hidden)
        output = forward(hidden, *args[1:], **kwargs)
        if (gate := getattr(stack.layers[index], GATE, None)) is None:
            return output
        states = output[0] if isinstance(output, tuple | list) else output
        return as_output(
            stack, hidden + _GATE_SCALE * gate.view(hidden.shape[2:]) * (states - hidden)
        )
