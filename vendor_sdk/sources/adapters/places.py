"""Where in a base's checkpoint each tensor that an adapter names is kept."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from transformers import PreTrainedConfig

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES, Skeleton
from semiopen.vendor_sdk.compat.transformers_rules import converted, renaming_of
from semiopen.vendor_sdk.sources.weight_files import Computed, read_tensor, same_bytes


class Places:
    """A place is a name in `tensors`, which starts as the checkpoint and is changed to suit."""

    def __init__(
        self, config: PreTrainedConfig, tensors: Mapping[str, TensorSource], computed: Computed
    ) -> None:
        skeleton = Skeleton(config, torch.float32)
        self.model, self.tensors = skeleton.model, dict(tensors)
        self._keys, self._slots, self._computed = skeleton.keys, skeleton.slots, computed
        self._renamed = renaming_of(self.model)
        self._whole: dict[str, str] = {}  # By the model's name for it.
        self._parts: dict[str, str] = {}  # Tensors that the loader joins or splits.
        self._groups: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for source in tensors:
            target, pattern = self._keys.rule(source)
            if target and pattern:
                self._parts[self._renamed(source)] = source
                self._groups[target].append((source, pattern))
            elif target:
                self._whole[target] = source
        self.twins = self._part_the_tied()

    def find(self, name: str) -> str | None:
        target, pattern = self._keys.rule(name)
        if pattern:
            # An adapter from before transformers fused its experts has a pair for each of them.
            source = None if name in self._slots else self._parts.get(self._renamed(name))
            return source if source in self.tensors else None
        if target and target not in self._whole:
            self._convert_for(target)
        return self._whole.get(target or "")

    def module(self, name: str) -> torch.nn.Module | None:
        """The model's module for an adapter's name of one, if it has the same."""
        spellings = (self._renamed(f"{name}.")[:-1], name)
        return next((self._modules[each] for each in spellings if each in self._modules), None)

    def of_module(self, module: torch.nn.Module) -> str | None:
        return self.find(
            next(f"{name}.weight" for name, each in self._modules.items() if each is module)
        )

    @functools.cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        return dict(self.model.named_modules())

    def _part_the_tied(self) -> list[tuple[str, str]]:
        """Give each of a tied pair a place of its own. Returns (head, embedding) and the like."""
        twins = []
        for pair in self.model.all_tied_weights_keys.items():
            for empty, full in (pair, pair[::-1]):
                if full in self._whole and empty not in self._whole:
                    self.tensors[empty] = self.tensors[self._whole[full]].renamed(empty)
                    self._whole[empty] = empty
            follower, leader = (self._whole.get(name) for name in pair)
            if follower and leader and same_bytes(self.tensors[follower], self.tensors[leader]):
                twins.append((follower, leader))
        return twins

    def _convert_for(self, target: str) -> None:
        """Store `target` as the model holds it, in place of the tensors that it is made from."""
        for first in [target] if target in self._groups else list(self._groups):
            sources = {name: self.tensors[name] for name, _ in self._groups[first]}
            convert = functools.partial(self._convert, first, self._groups[first], sources)
            results = convert(_without_values)
            if target not in results or any(self._keys.rule(name)[1] for name in results):
                continue
            like = next(iter(sources.values())).spec
            del self._groups[first]
            for name in sources:
                del self.tensors[name]
            for name, result in results.items():
                spec = like.model_copy(update={"name": name, "shape": list(result.shape)})
                self.tensors[name] = self._computed.source(
                    spec, functools.partial(_one_result, convert, name)
                )
                self._whole[name] = name
            return

    def _convert(
        self,
        first: str,
        group: list[tuple[str, str]],
        sources: dict[str, TensorSource],
        read: Callable[[TensorSource], torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        parts = {name: (rule, functools.partial(read, sources[name])) for name, rule in group}
        return converted(self.model, self._keys.new_converter(group[0][1]), first, parts)


def _without_values(tensor: TensorSource) -> torch.Tensor:
    return torch.empty(tensor.spec.shape, dtype=TORCH_DTYPES[tensor.spec.dtype], device="meta")


def _one_result(convert: Callable[..., dict[str, torch.Tensor]], name: str) -> torch.Tensor:
    return convert(read_tensor)[name]
