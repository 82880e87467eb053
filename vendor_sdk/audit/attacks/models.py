"""The victim and its replicas: stock models, of which any span of layers can be run alone."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from semiopen.runtime.architecture.layer_output import token_shape
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.spans import skipping
from semiopen.runtime.architecture.stack import find_stack
from semiopen.vendor_sdk.solid.random_weights import draw, reset_norms
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.streaming.inventory import Part
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel

Tap = Callable[[torch.Tensor], torch.Tensor]
"""Sees a module's output, and returns what the rest of the model gets in its place."""

Fetch = Callable[[Collection[str]], Mapping[str, torch.Tensor]]
"""Gives the parameters with these names."""

_SMALL_PARAMETERS = 1 << 28  # 1 GiB in fp32, which is not worth streaming.


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.stack = find_stack(model)
        self.depth = len(self.stack.layers)

    @functools.cached_property
    def width(self) -> int:
        """The number of values in a token's states, over all its residual streams."""
        return math.prod(token_shape(self.model.config))

    def layer_path(self, index: int) -> str:
        return f"{self.stack.path}.{index}"

    def logits(
        self, ids: torch.Tensor, first: int = 0, entry: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[batch, length, vocabulary]. `entry` is layer `first`'s input, if that is not layer 0."""
        with skipping(self.stack, range(first), entry):
            logits: torch.Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits

    def run(
        self,
        ids: torch.Tensor,
        taps: Mapping[str, Tap],
        first: int = 0,
        entry: torch.Tensor | None = None,
        **caching: Any,
    ) -> Any:
        """Run from layer `first` as far as the last of these modules, which are named by path.

        Returns the cache, if `caching` asks the model for one.
        """
        last = max(self.stack.layer_of(path) or 0 for path in taps)
        with ExitStack() as stack:
            stack.enter_context(skipping(self.stack, range(first), entry))
            stack.enter_context(skipping(self.stack, range(last + 1, self.depth)))
            for path, tap in taps.items():
                hook = functools.partial(_apply_tap, tap)
                stack.enter_context(self.model.get_submodule(path).register_forward_hook(hook))
            options = {"use_cache": False, "logits_to_keep": ids.new_empty(0)} | caching
            return self.model(input_ids=ids, **options).cache


def _apply_tap(tap: Tap, _: nn.Module, args: Any, output: Any) -> Any:
    return (tap(output[0]), *output[1:]) if isinstance(output, tuple) else tap(output)


class Victim(Network):
    """The vendor's model in fp32. Until `hold`, a layer is in memory only while it runs.

    Stored states stand for the layers below them only in a model that `check_streaming` accepts.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._streamed = StreamedModel(checkpoint, device)
        self.checkpoint, self.device = checkpoint, device
        self.inventory, self.is_held = self._streamed.inventory, False
        self.is_small = self.inventory.total_parameters <= _SMALL_PARAMETERS
        skeleton = self._streamed.skeleton
        skeleton.load(self.inventory.sources[None], checkpoint.read)
        super().__init__(skeleton.model)
        self._stream(skeleton, lambda _: {})

    def hold(self) -> None:
        """Load every layer for good, as training needs."""
        if not self.is_held:
            for index, layer in enumerate(self.stack.layers):
                self._streamed.skeleton.load(self.inventory.sources[index], self.checkpoint.read)
                del layer.forward
            self.is_held = True
            vars(self).pop("parameters", None)

    @functools.cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """By name, with a tied matrix once. A layer that is not held has only shapes."""
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: each for name, each in named if name not in self.model.all_tied_weights_keys}

    @functools.cached_property
    def stem(self) -> set[str]:
        """The parameters that run before layer 0."""
        watched, tied = StreamedModel(self.checkpoint), self.model.all_tied_weights_keys
        names = (str(watched.skeleton.keys.target(name)) for name in watched.stem_sources())
        return {tied.get(name, name) for name in names} & self.parameters.keys()

    def names_in(self, layers: Collection[int]) -> set[str]:
        return {name for name in self.parameters if self.stack.layer_of(name) in layers}

    def random(self, names: Collection[str], seed: int) -> dict[str, torch.Tensor]:
        """The same draws as SOLID's."""
        drawn = {name: draw(name, self.parameters[name].shape, seed) for name in names}
        scratch = Skeleton(self.checkpoint.config, torch.float32)
        reset_norms(scratch, scratch.put(drawn))
        return {name: scratch.model.get_parameter(name).detach() for name in names}

    def replica(
        self, replaced: Mapping[str, torch.Tensor], trainable: Collection[str] = ()
    ) -> Network:
        """This model with some tensors replaced. It shares the rest, unless they are to train."""
        self.hold()
        skeleton = Skeleton(self.checkpoint.config, torch.float32, self.device)
        tensors = {**self.model.state_dict(), **replaced}
        skeleton.put({n: t.clone() if n in trainable else t for n, t in tensors.items()})
        skeleton.model.tie_weights()
        for name in trainable:
            skeleton.model.get_parameter(name).requires_grad_(True)
        return Network(skeleton.model)

    def copy(self, replaced: Collection[str] = (), fetch: Fetch = lambda _: {}) -> Network:
        """A replica that will not train, and so is streamed if this model is."""
        if self.is_held:
            return self.replica(fetch(replaced))

        def replacements(part: Part) -> Mapping[str, torch.Tensor]:
            return fetch([name for name in replaced if self.stack.layer_of(name) == part])

        skeleton = Skeleton(self.checkpoint.config, torch.float32, self.device)
        skeleton.put({**self.model.state_dict(), **replacements(None)})
        skeleton.model.tie_weights()
        self._stream(skeleton, replacements)
        return Network(skeleton.model)

    def _stream(
        self, skeleton: Skeleton, replacements: Callable[[int], Mapping[str, torch.Tensor]]
    ) -> None:
        def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            filled = skeleton.load(self.inventory.sources[index], self.checkpoint.read)
            try:
                skeleton.put(replacements(index))
                return forward(*args, **kwargs)
            finally:
                skeleton.unload(filled)

        for index, layer in enumerate(skeleton.stack.layers):
            layer.forward = functools.partial(run, index, layer.forward)
