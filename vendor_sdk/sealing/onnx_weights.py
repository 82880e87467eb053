"""Where a graph finds each of the model's weights among the shard's entries."""

from collections import defaultdict
from collections.abc import Mapping

import onnx

from semiopen.formats.errors import UnsupportedModelError
from semiopen.formats.package.shard import STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.compat.transformers import in_loading_order
from semiopen.vendor_sdk.compat.transformers import stacked_patterns
from semiopen.vendor_sdk.sealing.onnx_experts import Experts
from semiopen.vendor_sdk.sealing.onnx_extra import WITHOUT_ONNX

_TYPES = {
    "F32": onnx.TensorProto.FLOAT,
    "F16": onnx.TensorProto.FLOAT16,
    "F64": onnx.TensorProto.DOUBLE,
    "BF16": onnx.TensorProto.BFLOAT16,
}


def find_weights(skeleton: Skeleton, entries: Mapping[str, TensorSpec]) -> dict[str, str | Experts]:
    """By the model's name for each weight: its entry, or those that the loader would stack."""
    found: dict[str, str | Experts] = {}
    parts: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for entry, spec in entries.items():
        name, pattern = skeleton.keys.rule(entry.removeprefix(STEM_PREFIX))
        if name is None or spec.dtype not in _TYPES:
            raise not_as_stored(skeleton, entry)
        if pattern is None:
            found[skeleton.model.all_tied_weights_keys.get(name, name)] = entry
            continue
        if name not in parts:
            parts[name] = {p: [] for p in stacked_patterns(skeleton.keys.new_converter(pattern))}
        if pattern not in parts[name] or len(spec.shape) != 2:
            raise not_as_stored(skeleton, entry)
        parts[name][pattern].append(entry)
    for name, by_pattern in parts.items():
        columns = map(in_loading_order, by_pattern.values())
        found[name] = [list(expert) for expert in zip(*columns, strict=True)]
    return found


def not_as_stored(skeleton: Skeleton, entry: str) -> UnsupportedModelError:
    reason = f"a graph could not use {entry} as it is stored"
    return unsupported(skeleton.model.config.model_type, reason, WITHOUT_ONNX)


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
