"""Tracing the stock model's code into a graph that holds no weights.

The weights are inputs while it is traced and optimised, so nothing can be folded from them, and
their values are never even read. Only then do they become references to the shard's entries.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from onnxscript import opset23
from torch import nn
from transformers import PreTrainedConfig

from semiopen.formats.package.onnx_layout import GraphLayout
from semiopen.formats.package.shard import STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.spans import bottom_cache, run_to_stop, stop_above
from semiopen.runtime.architecture.stack import (
    attention_windows,
    rotary_depends_on_length,
    unsupported,
)
from semiopen.runtime.compat.torch import shapes_only
from semiopen.runtime.compat.transformers import attention_implementation, layer_kinds
from semiopen.vendor_sdk.compat.transformers import unrepeated_heads
from semiopen.vendor_sdk.sealing.onnx_extra import WITHOUT_ONNX

_OPSET = 23  # The first with attention as one operator.
_TYPES = {
    "F32": onnx.TensorProto.FLOAT,
    "F16": onnx.TensorProto.FLOAT16,
    "F64": onnx.TensorProto.DOUBLE,
    "BF16": onnx.TensorProto.BFLOAT16,
}


class _Bottom(nn.Module):
    def __init__(self, skeleton: Skeleton, names: list[str], windows: list[int | None]) -> None:
        super().__init__()
        self._skeleton = skeleton  # No module, so the open layers' parameters are not traced.
        self._names, self._windows = names, windows
        stop_above(skeleton.stack, len(windows))

    def forward(
        self,
        ids: torch.Tensor,
        positions: torch.Tensor,
        masks: list[torch.Tensor],
        past: list[torch.Tensor],
        weights: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        """`masks` has one for each distinct window, and `past` each layer's keys and values."""
        pairs = list(zip(past[::2], past[1::2], strict=True))
        cache = bottom_cache([None] * len(self._windows), pairs)  # The masks alone make windows.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": self._mask(masks)}
        hidden = run_to_stop(
            torch.func.functional_call,
            self._skeleton.model,
            dict(zip(self._names, weights, strict=True)),
            kwargs=inputs | {"cache": cache, "use_cache": True},
            tie_weights=False,
        )
        return hidden, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def _mask(self, masks: list[torch.Tensor]) -> Any:
        config = self._skeleton.model.config
        if attention_implementation(config) == "eager":
            masks = [torch.where(mask, 0.0, torch.finfo(torch.float32).min) for mask in masks]
        if len(masks) == 1:
            return masks[0]
        by_window = dict(zip(dict.fromkeys(self._windows), masks, strict=True))
        kinds = (kind for kind, _ in layer_kinds(config))
        return {kind: by_window[window] for kind, window in zip(kinds, self._windows, strict=False)}


def export_graph(
    config: PreTrainedConfig, entries: Mapping[str, TensorSpec], depth: int
) -> tuple[bytes, GraphLayout]:
    """`entries` are the shard's tensors, by their names in it."""
    if rotary_depends_on_length(config):
        raise unsupported(
            config.model_type, "its rotary scaling changes with the length", WITHOUT_ONNX
        )
    skeleton, windows = Skeleton(config, torch.float32), attention_windows(config, depth)
    names = _model_names(skeleton, entries)
    bottom = _Bottom(skeleton, list(names.values()), windows).eval()
    # Pages that are never written take no memory.
    weights = [torch.empty(entries[entry].shape) for entry in names]

    def example(past_shapes: list[list[int]], past: int) -> tuple[Any, ...]:
        ids, positions = (torch.zeros(2, 3, dtype=torch.long) for _ in range(2))
        masks = [torch.ones(2, 1, 3, past + 3, dtype=torch.bool) for _ in set(windows)]
        cached = [torch.zeros(2, heads, past, width) for heads, width in past_shapes]
        return ids, positions, masks, cached, weights

    with shapes_only():
        _, *cached = bottom(*example([], 0))
    layout = GraphLayout(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        widest=max(
            max(s.shape, default=1) for n, s in entries.items() if not n.startswith(STEM_PREFIX)
        ),
        windows=windows,
        cache_shapes=[[tensor.shape[1], tensor.shape[3]] for tensor in cached],
        weights=list(names),
    )
    free = torch.export.Dim.DYNAMIC
    with _quiet(), unrepeated_heads():
        program = torch.onnx.export(
            bottom,
            example(layout.cache_shapes, 5),
            input_names=[
                "ids",
                "positions",
                *layout.mask_inputs.values(),
                *layout.past_inputs,
                *names,
            ],
            dynamic_shapes=(
                {0: free, 1: free},
                {0: free, 1: free},
                [{0: free, 2: free, 3: free} for _ in set(windows)],
                [{0: free, 2: free} for _ in cached],
                [{} for _ in weights],
            ),
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.linear.default: _linear},
            verbose=False,
        )
    if program is None:
        raise ValueError("the exporter gave no graph")
    model = program.model_proto
    used = _refer_to_shard(model.graph, {name: entries[name] for name in names})
    _strip_notes(model)
    return model.SerializeToString(), layout.model_copy(update={"weights": used})


def _linear(states: Any, weight: Any, bias: Any = None) -> Any:
    """Gemm reads the weight as it is stored, where the exporter would transpose a copy of it."""
    op: Any = opset23
    outputs, inputs = weight.shape
    rows = op.Reshape(states, op.Constant(value_ints=[-1, inputs]))
    shape = op.Concat(op.Shape(states, end=-1), op.Constant(value_ints=[outputs]), axis=0)
    return op.Reshape(op.Gemm(rows, weight, bias, transB=1), shape)


def _model_names(skeleton: Skeleton, entries: Mapping[str, TensorSpec]) -> dict[str, str]:
    names, tied = {}, skeleton.model.all_tied_weights_keys
    for entry, spec in entries.items():
        name, converter = skeleton.keys.rule(entry.removeprefix(STEM_PREFIX))
        if name is None or converter or spec.dtype not in _TYPES:
            reason = f"a graph could not use {entry} as it is stored"
            raise unsupported(skeleton.model.config.model_type, reason, WITHOUT_ONNX)
        names[tied.get(name, name)] = entry
    return {entry: name for name, entry in names.items()}


def _refer_to_shard(graph: onnx.GraphProto, entries: Mapping[str, TensorSpec]) -> list[str]:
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


def _strip_notes(model: onnx.ModelProto) -> None:
    """The exporter notes each node's stack trace, with the vendor's paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, about which a vendor can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
