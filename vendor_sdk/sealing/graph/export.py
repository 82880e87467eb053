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
from transformers import PreTrainedConfig

from semiopen.formats.package.onnx_layout import GraphLayout
from semiopen.formats.package.shard import STEM_PREFIX
from semiopen.formats.package.tensor_files import TensorSpec
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.compat.torch import shapes_only
from semiopen.vendor_sdk.compat.transformers import run_experts_by, unrepeated_heads
from semiopen.vendor_sdk.sealing.graph.bottom import Bottom
from semiopen.vendor_sdk.sealing.graph.experts import spread_over_experts
from semiopen.vendor_sdk.sealing.graph.layers import graph_layers
from semiopen.vendor_sdk.sealing.graph.scans import fold_scans
from semiopen.vendor_sdk.sealing.graph.weights import StoredWeights, refer_to_shard

_OPSET = 23  # The first with attention as one operator.
_FREE = torch.export.Dim.DYNAMIC
_ROWS, _LENGTH, _PAST = 2, 3, 5  # Of the example on which the model is traced.


def export_graph(
    config: PreTrainedConfig, entries: Mapping[str, TensorSpec], depth: int
) -> tuple[bytes, GraphLayout]:
    """`entries` are the shard's tensors, by their names in it."""
    layers, skeleton = graph_layers(config, depth), Skeleton(config, torch.float32)
    run_experts_by(skeleton.model, "grouped_mm")
    stored = StoredWeights(skeleton, entries)
    bottom = Bottom(skeleton, stored, layers).eval()
    # Pages that are never written take no memory.
    weights = [torch.empty(tuple(shape)) for shape in stored.inputs.values()]
    layout = GraphLayout(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        heads=0,
        widest=max(
            max(s.shape, default=1) for n, s in entries.items() if not n.startswith(STEM_PREFIX)
        ),
        windows=[layer.window for layer in layers if layer.mask and not layer.is_chunked],
        chunks=[layer.window for layer in layers if layer.window and layer.is_chunked],
        cache_shapes=[],
        weights=[],
    )
    with shapes_only():
        _, cached, states = bottom(*_example(layout, any(x.states for x in layers), 0), weights)
    found = {
        "heads": config.num_attention_heads if cached else 0,
        "widest": max(layout.widest, bottom.widest_routed),
        "cache_shapes": [[tensor.shape[1], tensor.shape[3]] for tensor in cached],
        "state_shapes": [list(state.shape[1:]) for state in states],
        "counts_past": bottom.counts_past,
    }
    layout = layout.model_copy(update=found)
    model = _trace(bottom, layout, dict(zip(stored.inputs, weights, strict=True)))
    graph = model.graph
    spread_over_experts(graph, stored.by_name)
    stored.drop_stacks(graph)
    used = refer_to_shard(graph, entries)
    _strip_notes(model)
    fold_scans(graph)
    standard = [opset for opset in model.opset_import if opset.domain != "semiopen"]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    return model.SerializeToString(), layout.model_copy(update={"weights": used})


def _example(layout: GraphLayout, is_recurrent: bool, past: int) -> tuple[Any, ...]:
    """The graph's inputs, but for the weights."""
    ids, positions = (torch.zeros(_ROWS, _LENGTH, dtype=torch.long) for _ in range(2))
    shapes: dict[str, tuple[int, ...]]
    shapes = dict.fromkeys(layout.mask_inputs, (_ROWS, 1, _LENGTH, past + _LENGTH))
    if is_recurrent:
        shapes["unpadded"] = (_ROWS, _LENGTH)
    masks = {name: torch.ones(shape, dtype=torch.bool) for name, shape in shapes.items()}
    cached = [torch.zeros(_ROWS, heads, past, width) for heads, width in layout.cache_shapes]
    states = [torch.zeros(_ROWS, *shape) for shape in layout.state_shapes]
    return ids, positions, masks, cached, states


def _trace(
    bottom: Bottom, layout: GraphLayout, weights: dict[str, torch.Tensor]
) -> onnx.ModelProto:
    example = _example(layout, bool(layout.state_shapes), _PAST)
    _, _, masks, cached, states = example
    by_token, by_pair = {0: _FREE, 1: _FREE}, {0: _FREE, 2: _FREE, 3: _FREE}
    with _quiet(), _first_cause(), unrepeated_heads():
        program = torch.onnx.export(
            bottom,
            (*example, list(weights.values())),
            input_names=[
                "ids",
                "positions",
                *masks,
                *layout.past_inputs,
                *layout.state_inputs,
                *weights,
            ],
            dynamic_shapes=(
                by_token,
                by_token,
                {name: by_token if mask.ndim == 2 else by_pair for name, mask in masks.items()},
                [{0: _FREE, 2: _FREE} for _ in cached],
                [{0: _FREE} for _ in states],
                [{} for _ in weights],
            ),
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.linear.default: _linear},
            verbose=False,
        )
    if program is None:
        raise ValueError("the exporter gave no graph")
    model: onnx.ModelProto = program.model_proto
    return model


def _linear(states: Any, weight: Any, bias: Any = None) -> Any:
    """Gemm reads the weight as it is stored, where the exporter would transpose a copy of it."""
    op: Any = opset23
    outputs, inputs = weight.shape
    rows = op.Reshape(states, op.Constant(value_ints=[-1, inputs]))
    shape = op.Concat(op.Shape(states, end=-1), op.Constant(value_ints=[outputs]), axis=0)
    return op.Reshape(op.Gemm(rows, weight, bias, transB=1), shape)


def _strip_notes(model: onnx.ModelProto) -> None:
    """The exporter notes each node's stack trace, with the vendor's paths."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


@contextlib.contextmanager
def _first_cause() -> Iterator[None]:
    """The exporter's own error says only which of its steps failed."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise cause from None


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
