"""Proof on probe inputs that a shard's graph computes what its torch engine does."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from transformers import PreTrainedConfig

from semiopen.formats.package.onnx_layout import GRAPH_ENTRY
from semiopen.formats.package.shard import PlainTensor
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.enclave.engines.interface import Call, Engine, Result, State
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine
from semiopen.vendor_sdk.sealing.graph.extra import SMALL_SHARD_BYTES, WITHOUT_ONNX
from semiopen.vendor_sdk.sealing.graph.late_widening import late_onnx_engine
from semiopen.vendor_sdk.sealing.graph.layers import graph_layers
from semiopen.vendor_sdk.sealing.graph.reference import ReferenceEngine

_LENGTH = 9
_LONG = 300  # More than the engine takes in one piece.
_PIECE = 1024  # Of a prompt as long as a window, so that torch too takes little memory.
_TOLERANCE = 1e-3  # Of each token's largest value. The two libraries sum in different orders.


def check_graph(
    config: PreTrainedConfig,
    entries: Sequence[TensorSource],
    unseal: Callable[[], dict[str, PlainTensor]],
    depth: int,
) -> None:
    """What `unseal` gives is held only until onnxruntime has made its own copy."""
    context = getattr(config, "max_position_embeddings", None) or 1 << 20
    layers = graph_layers(config, depth)
    windows = {x.window for x in layers if x.window and x.window + _LENGTH <= context}
    can_crop = not any(layer.states for layer in layers)
    is_small = sum(each.spec.nbytes for each in entries) <= SMALL_SHARD_BYTES

    if not can_crop and ReferenceEngine(entries, depth).forgets_past("float32"):
        cause = "its stock scan forgets the state when given several tokens, and a graph would not"
        raise unsupported(config.model_type, cause, WITHOUT_ONNX)

    def fault(seed: int) -> str | None:
        probe = functools.partial(_probe, windows, min(_LONG, context - 2), can_crop, seed)
        expected = dict(probe(ReferenceEngine(entries, depth)))
        for case, actual in probe((OnnxEngine if is_small else late_onnx_engine)(unseal())):
            largest = abs(expected[case]).max(-1).clip(1e-9)
            if not (gap := (abs(actual - expected[case]).max(-1) / largest).max()) <= _TOLERANCE:
                return f"{case}, its ONNX graph is off by {gap:.2g} of the largest value"
        return None

    # Rounding can tip a near tie between two experts. A true fault shows on other tokens too.
    if (reason := fault(0)) and (not _chooses_experts(entries) or fault(1)):
        raise unsupported(config.model_type, reason, WITHOUT_ONNX)


def _chooses_experts(entries: Sequence[TensorSource]) -> bool:
    graph = next(each for each in entries if each.spec.name == GRAPH_ENTRY).whole()
    return any(node.op_type == "TopK" for node in onnx.load_from_string(bytes(graph)).graph.node)


def _merged(engine: Engine, calls: list[Call]) -> list[Result]:
    """The reference always goes a call at a time."""
    if isinstance(engine, OnnxEngine) and engine.batching("float32").pads_pasts:
        return engine.run_together(calls)
    return [engine.run(call.tokens, call.dtype, call.past, keep=True) for call in calls]


def _probe(
    windows: set[int], long_length: int, can_crop: bool, seed: int, engine: Engine
) -> Iterator[tuple[str, npt.NDArray[np.float32]]]:
    generator = np.random.default_rng(seed)

    def tokens(batch: int, length: int, **given: Any) -> Tokens:
        ids = generator.integers(engine.vocabulary, size=(batch, length), dtype=np.int32)
        return Tokens(ids, given.get("positions"), given.get("attended"))

    def run(
        batch: int, length: int, past: State | None = None, keep: bool = False, **given: Any
    ) -> tuple[npt.NDArray[np.float32], Any]:
        output, state = engine.run(tokens(batch, length, **given), "float32", past, keep, _PIECE)
        return np.frombuffer(output, np.float32).reshape(batch, length, -1), state

    yield "on one token", run(1, 1)[0]
    steps = np.tile(np.arange(_LENGTH, dtype=np.int32), (3, 1))
    yield "on packed sequences", run(3, _LENGTH, positions=(steps + 3) % 8)[0]
    attended = np.ones((3, _LENGTH + 2), np.bool_)
    attended[0, :3] = attended[2, 5] = False
    bits = attended[:, :_LENGTH]
    yield "with padding", run(3, _LENGTH, attended=bits)[0][bits]
    counted = (attended.cumsum(axis=1, dtype=np.int32) - 1).clip(0)
    output, state = run(3, _LENGTH, keep=True, attended=bits, positions=counted[:, :_LENGTH])
    yield "with padding and positions", output[bits]
    rows, kept = [2, 0, 0, 1], _LENGTH - 1 if can_crop else _LENGTH
    given = {"attended": attended[rows, : kept + 2], "positions": counted[rows, kept : kept + 2]}
    yield "with a reordered cache", run(4, 2, state.select(rows, kept), **given)[0]
    output, long = run(1, long_length, keep=True)
    yield "on a long prompt", output
    pasts: Sequence[State | None] = (long, state.select([1], _LENGTH))
    for case in ("in a merged step", "after a merged step"):
        calls = [Call(tokens(1, 1), "float32", past) for past in pasts]
        outputs, pasts = zip(*_merged(engine, calls), strict=True)
        yield case, np.stack([np.frombuffer(each, np.float32) for each in outputs])
    for window in windows:
        output, state = run(1, window + _LENGTH - 1, keep=True)
        yield f"past its window of {window}", np.hstack([output[:, -_LENGTH:], run(1, 1, state)[0]])
    engine.close()
