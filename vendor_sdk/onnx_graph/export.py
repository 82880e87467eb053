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
from torch import nn
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, get_layer_types_and_kwargs

from semiopen.formats.graph import GraphLayout
from semiopen.formats.shard import STEM_PREFIX
from semiopen.formats.tensor_files import TensorSpec
from semiopen.runtime.enclave.torch_engine.anatomy import (
    attention_windows,
    rotary_depends_on_length,
    unsupported,
)
from semiopen.runtime.enclave.torch_engine.bottom import BoundaryReached, stop_at_boundary
from semiopen.runtime.enclave.torch_engine.skeleton import Skeleton
from semiopen.vendor_sdk.onnx_graph import WITHOUT_ONNX

_OPSET = 20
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
        skeleton.stack.layers[len(windows)].register_forward_pre_hook(
            stop_at_boundary, with_kwargs=True
        )

    def forward(
        self,
        ids: torch.Tensor,
        positions: torch.Tensor,
        masks: list[torch.Tensor],
        past: list[torch.Tensor],
        weights: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        """`masks` has one for each distinct window, and `past` each layer's keys and values."""
        model, cache = self._skeleton.model, DynamicCache()
        cache.layer_class_to_replicate = None
        for index in range(len(self._windows)):
            cache.layers.append(layer := DynamicLayer())  # The mask alone makes the window.
            if past:
                layer.lazy_initialization(*past[2 * index : 2 * index + 2])
                layer.keys, layer.values = past[2 * index : 2 * index + 2]
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": self._mask(masks)}
        try:
            torch.func.functional_call(
                model,
                dict(zip(self._names, weights, strict=True)),
                kwargs=inputs | {"cache": cache, "use_cache": True},
                tie_weights=False,
            )
        except BoundaryReached as boundary:
            layers: list[Any] = cache.layers
            return boundary.hidden, *(t for layer in layers for t in (layer.keys, layer.values))
        raise ValueError("it never reached its first open layer")

    def _mask(self, masks: list[torch.Tensor]) -> Any:
        config = self._skeleton.model.config
        if config._attn_implementation == "eager":
            masks = [torch.where(mask, 0.0, torch.finfo(torch.float32).min) for mask in masks]
        if len(masks) == 1:
            return masks[0]
        by_window = dict(zip(dict.fromkeys(self._windows), masks, strict=True))
        kinds = get_layer_types_and_kwargs(config)[0]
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

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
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
    with _quiet():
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
            verbose=False,
        )
    if program is None:
        raise ValueError("the exporter gave no graph")
    model = program.model_proto
    used = _refer_to_shard(model.graph, {name: entries[name] for name in names})
    _strip_notes(model)
    return model.SerializeToString(), layout.model_copy(update={"weights": used})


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
