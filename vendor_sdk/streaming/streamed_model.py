"""Running a checkpoint with one part of it in memory at a time."""

import copy
import functools
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.quantisation import READABLE_METHODS, quantisation_method
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.spans import as_output, intercepting, skipping
from semiopen.runtime.architecture.stack import BoundaryReached, layer_input, unsupported
from semiopen.vendor_sdk.sources.checkpoint import UNQUANTISE, Checkpoint
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.streaming.inventory import Part, digest_weights, take_inventory


@dataclass(frozen=True)
class LayerCall:
    """What the stock model passes a layer beside the hidden states: masks, rotations and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def apart(calls: list[LayerCall]) -> list[LayerCall]:
    """One pass's calls for another. Layers may leave keys for higher ones in a shared mapping."""
    copies: dict[int, Any] = {}

    def own(value: Any) -> Any:
        if not isinstance(value, MutableMapping):
            return value
        return copies.setdefault(id(value), copy.copy(value))

    return [
        LayerCall(tuple(map(own, call.args)), {k: own(v) for k, v in call.kwargs.items()})
        for call in calls
    ]


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, device: torch.device | str
) -> Skeleton:
    if (method := quantisation_method(config)) not in (None, *READABLE_METHODS):
        reason = f"its weights are quantised by {method}, and the enclave reads only FP8 and MXFP4"
        raise unsupported(config.model_type, reason, UNQUANTISE)
    with refusing_failures(config, "it cannot be built"):
        skeleton = Skeleton(config, dtype, device)
    if len(skeleton.stack.layers) < 2:
        raise unsupported(config.model_type, "it has fewer than two layers")
    for pair in skeleton.model.all_tied_weights_keys.items():
        if len(set(map(skeleton.stack.layer_of, pair))) > 1:
            reason = f"its layers share weights, such as {pair[1]}, so none stands apart"
            raise unsupported(config.model_type, reason)
    return skeleton


class StreamedModel:
    """Computes with the stock model's own code."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device | str = "cpu", dtype: Any = torch.float32
    ) -> None:
        self.checkpoint = checkpoint
        self.skeleton = build_skeleton(checkpoint.config, dtype, device)
        self.inventory = take_inventory(checkpoint, self.skeleton)
        self._stack = self.skeleton.stack
        self.layers = self._stack.layers

    def tensors_of(self, parts: Iterable[Part]) -> list[TensorSource]:
        return [self.checkpoint.tensors[n] for part in parts for n in self.inventory.sources[part]]

    @contextmanager
    def loaded(self, part: Part) -> Iterator[None]:
        filled = self.skeleton.load(self.inventory.sources[part], self.checkpoint.read)
        try:
            yield
        finally:
            self.skeleton.unload(filled)

    @contextmanager
    def layers_on_demand(
        self,
        first_layer: int = 0,
        skipped: Container[int] = (),
        on_skip: Callable[[Any], None] = lambda _: None,
    ) -> Iterator[None]:
        """Load each layer from `first_layer` up just while the stock forward pass runs it.

        A skipped layer passes its input on, and shows `on_skip` its other arguments.
        """

        def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if index in skipped:
                on_skip((args[1:], kwargs))
                return as_output(self._stack, layer_input(args, kwargs))
            with self.loaded(index):
                return forward(*args, **kwargs)

        with intercepting(self._stack, range(first_layer, len(self.layers)), run), torch.no_grad():
            yield

    def embed(self, ids: torch.Tensor) -> tuple[torch.Tensor, list[LayerCall]]:
        """Layer 0's input [batch, length, width], and each layer's call. Needs the ends loaded."""
        calls: list[LayerCall] = []
        inputs: list[torch.Tensor] = []

        def record(index: int, _: Any, *args: Any, **kwargs: Any) -> Any:
            inputs.append(layer_input(args, kwargs))
            calls.append(
                LayerCall(args[1:], {k: v for k, v in kwargs.items() if k != "hidden_states"})
            )
            if index == len(self.layers) - 1:
                raise BoundaryReached(inputs[0])
            return as_output(self._stack, inputs[0])

        with intercepting(self._stack, range(len(self.layers)), record), suppress(BoundaryReached):
            self.skeleton.model(input_ids=ids.to(self.skeleton.device), use_cache=False)
        return inputs[0], calls

    def run_layer(self, index: int, hidden: torch.Tensor, call: LayerCall) -> torch.Tensor:
        output = self.layers[index](hidden, *call.args, **call.kwargs)
        result: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
        return result

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[tokens, vocabulary] from the last layer's [tokens, width]. Needs the ends loaded."""
        # Through the stock forward pass, which knows the final norm and any scaling or capping.
        ids = torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
        with skipping(self._stack, range(len(self.layers)), hidden[:, None]):
            output = self.skeleton.model(
                input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False
            )
        logits: torch.Tensor = output.logits[:, 0]
        return logits

    def stem_sources(self) -> list[str]:
        """The checkpoint's names for what runs before layer 0, found by watching a pass."""
        model, keys = self.skeleton.model, self.skeleton.keys
        used: set[str] = set()

        def note(path: str, module: nn.Module, _: Any) -> None:
            for named in (module.named_parameters, module.named_buffers):
                used.update(dict(named(path, recurse=False, remove_duplicate=False)))

        with ExitStack() as hooks, self.loaded(None), torch.no_grad():
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, path)))
            self.embed(torch.zeros(1, 2, dtype=torch.long))
        stored = {keys.target(source) for source in self.inventory.sources[None]}
        for pair in model.all_tied_weights_keys.items():
            used.update(twin for name, twin in (pair, pair[::-1]) if name in used - stored)
        return [source for source in self.inventory.sources[None] if keys.target(source) in used]


def base_sha256(checkpoint: Checkpoint) -> str | None:
    """If the source is an adapter: the digest by which a package of its base would be known."""
    base = checkpoint.base
    return digest_weights(base, StreamedModel(base).inventory).whole if base else None
