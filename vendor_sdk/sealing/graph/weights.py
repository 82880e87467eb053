"""Where a graph finds each of the model's weights among the shard's entries."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from semiopen.formats.errors import UnsupportedModelError
from semiopen.formats.package.shard import STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.compat.transformers import in_loading_order
from semiopen.vendor_sdk.compat.transformers import stacked_patterns
from semiopen.vendor_sdk.sealing.graph.experts import Experts
from semiopen.vendor_sdk.sealing.graph.extra import WITHOUT_ONNX

_TYPES = {
    "F32": onnx.TensorProto.FLOAT,
    "F16": onnx.TensorProto.FLOAT16,
    "F64": onnx.TensorProto.DOUBLE,
    "BF16": onnx.TensorProto.BFLOAT16,
}
_STACK = "stack:"
# onnxruntime keeps what it rearranges in fp32, for which `pack` has only so much memory.
_MOST_REARRANGED_BYTES = 64 << 20


class StoredWeights:
    """The entries of a shard, sorted by what the stock loader would do with each."""

    def __init__(self, skeleton: Skeleton, entries: Mapping[str, TensorSpec]) -> None:
        self._skeleton, self._entries = skeleton, entries
        # By the model's name for each weight: its entry, or those that the loader would stack.
        self.by_name: dict[str, str | Experts] = {}
        self._rearranged: list[str] = []
        parts: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for entry, spec in entries.items():
            name, pattern = skeleton.keys.rule(entry.removeprefix(STEM_PREFIX))
            if name is None or spec.dtype not in _TYPES:
                raise self._refusal(entry)
            if pattern is None:
                self.by_name[skeleton.model.all_tied_weights_keys.get(name, name)] = entry
                continue
            if name not in parts:
                patterns = stacked_patterns(skeleton.keys.new_converter(pattern))
                parts[name] = {each: [] for each in patterns}
            parts[name].get(pattern, self._rearranged).append(entry)
        for name, by_pattern in parts.items():
            if columns := list(map(in_loading_order, by_pattern.values())):
                self.by_name[name] = [list(expert) for expert in zip(*columns, strict=True)]
        if sum(entries[entry].nbytes for entry in self._rearranged) > _MOST_REARRANGED_BYTES:
            raise self._refusal(self._rearranged[0])

    @property
    def inputs(self) -> dict[str, Sequence[int]]:
        """The shape of each of the trace's inputs: an entry, or a stack that stands for many."""
        shapes: dict[str, Sequence[int]] = {
            stored if isinstance(stored, str) else _STACK + name: self._skeleton.slots[name].shape
            for name, stored in self.by_name.items()
        }
        return shapes | {entry: self._entries[entry].shape for entry in self._rearranged}

    def as_loaded(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's weights. The loader's own code rearranges them, and so is traced too."""
        keys, model = self._skeleton.keys, self._skeleton.model
        weights = dict(zip(self.by_name, inputs, strict=False))
        given = dict(zip(self._rearranged, inputs[len(weights) :], strict=True))
        converters: dict[Any, Any] = {}
        for entry in in_loading_order(given):
            source = entry.removeprefix(STEM_PREFIX)
            name, pattern = keys.rule(source)
            converter = converters.setdefault(name, keys.new_converter(str(pattern)))
            converter.add_tensor(name, source, pattern, functools.partial(given.get, entry))
        for name, converter in converters.items():
            converted = converter.convert(name, model=model, config=model.config)
            weights |= {n: t[0] if isinstance(t, list) else t for n, t in converted.items()}
        return weights

    def drop_stacks(self, graph: onnx.GraphProto) -> None:
        """Only products with each expert may have read a stack, since the shard has none."""
        read = {name for node in graph.node for name in node.input}
        for value in [each for each in graph.input if each.name.startswith(_STACK)]:
            if value.name in read:
                raise self._refusal(self.by_name[value.name.removeprefix(_STACK)][0][0])
            graph.input.remove(value)

    def _refusal(self, entry: str) -> UnsupportedModelError:
        reason = f"a graph could not use {entry} as it is stored"
        return unsupported(self._skeleton.model.config.model_type, reason, WITHOUT_ONNX)


def refer_to_shard(graph: onnx.GraphProto, entries: Mapping[str, TensorSpec]) -> list[str]:
    """Turn the weights from inputs into external data of the stored type. Returns those in use."""
    read = {name for node in graph.node for name in node.input}
    used = [name for name in entries if name in read]
    inputs = [value for value in graph.input if value.name not in entries]
    del graph.input[:]
    graph.input.extend(inputs)
    for name in used:
        spec = entries[name]
        tensor = graph.initializer.add(name=name, data_type=_TYPES[spec.dtype], dims=spec.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="sealed")

    def widening(source: str, target: str) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [target], to=onnx.TensorProto.FLOAT)

    narrow = {name for name in used if entries[name].dtype != "F32"}
    nodes, widened = [], set()
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in narrow:
            # Only the rows that are looked up, so that an embedding keeps its stored size.
            output, node.output[0] = node.output[0], f"{node.output[0]}.stored"
            nodes += [node, widening(node.output[0], output)]
            continue
        for index, name in enumerate(node.input):
            if name in narrow:
                node.input[index] = f"{name}.wide"
                nodes += [] if name in widened else [widening(name, f"{name}.wide")]
                widened.add(name)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return used
