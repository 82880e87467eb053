"""Proof on probe inputs that a shard's graph computes what its torch engine does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedConfig

from semiopen.formats.package.shard import PlainTensor
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.architecture.stack import attention_windows, unsupported
from semiopen.runtime.enclave.engines.interface import Call, Engine, State
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine
from semiopen.vendor_sdk.sealing.late_widening import late_onnx_engine
from semiopen.vendor_sdk.sealing.onnx_extra import SMALL_SHARD_BYTES, WITHOUT_ONNX
from semiopen.vendor_sdk.sealing.streamed_engine import StreamedEngine

_LENGTH = 9
_LONG = 300  # More than the engine takes in one piece.
_TOLERANCE = 1e-3  # Of each token's largest value. The two libraries sum in different orders.


def check_graph(
    config: PreTrainedConfig,
    entries: Sequence[TensorSource],
    unseal: Callable[[], dict[str, PlainTensor]],
    depth: int,
) -> None:
    """What `unseal` gives is held only until onnxruntime has made its own copy."""
    context = getattr(config, "max_position_embeddings", None) or 1 << 20
    windows = {w for w in attention_windows(config, depth) if w and w + _LENGTH <= context}
    long_length = min(_LONG, context - 1)
    expected = dict(_probe(StreamedEngine(entries, depth), windows, long_length))
    is_small = sum(each.spec.nbytes for each in entries) <= SMALL_SHARD_BYTES
    engine = (OnnxEngine if is_small else late_onnx_engine)(unseal())
    for case, actual in _probe(engine, windows, long_length):
        gap = (abs(actual - expected[case]).max(-1) / abs(expected[case]).max(-1).clip(1e-9)).max()
        if not gap <= _TOLERANCE:
            reason = f"{case}, its ONNX graph is off by {gap:.2g} of the largest value"
            raise unsupported(config.model_type, reason, WITHOUT_ONNX)


def _probe(
    engine: Engine, windows: set[int], long_length: int
) -> Iterator[tuple[str, npt.NDArray[np.float32]]]:
    generator = np.random.default_rng(0)

    def run(
        batch: int, length: int, past: State | None = None, keep: bool = False, **given: Any
    ) -> tuple[npt.NDArray[np.float32], Any]:
        ids = generator.integers(engine.vocabulary, size=(batch, length), dtype=np.int32)
        tokens = Tokens(ids, given.get("positions"), given.get("attended"))
        output, state = engine.run(tokens, "float32", past, keep)
        return np.frombuffer(output, np.float32).reshape(batch, length, -1), state

    yield "on one token", run(1, 1)[0]
    steps = np.tile(np.arange(_LENGTH, dtype=np.int32), (3, 1))
    yield "on packed sequences", run(3, _LENGTH, positions=steps % 4)[0]
    attended = np.ones((3, _LENGTH + 2), np.bool_)
    attended[0, :3] = attended[2, 5] = False
    bits = attended[:, :_LENGTH]
    yield "with padding", run(3, _LENGTH, attended=bits)[0][bits]
    counted = (attended.cumsum(axis=1, dtype=np.int32) - 1).clip(0)
    output, state = run(3, _LENGTH, keep=True, attended=bits, positions=counted[:, :_LENGTH])
    yield "with padding and positions", output[bits]
    rows, kept = [2, 0, 0, 1], _LENGTH - 1
    given = {"attended": attended[rows, : kept + 2], "positions": counted[rows, kept : kept + 2]}
    yield "with a reordered and cropped cache", run(4, 2, state.select(rows, kept), **given)[0]
    output, long = run(1, long_length, keep=True)
    yield "on a long prompt", output
    ids = generator.integers(engine.vocabulary, size=(2, 1, 1), dtype=np.int32)
    pasts = (long, state.select([1], _LENGTH))
    calls = [
        Call(Tokens(each, None, None), "float32", past)
        for each, past in zip(ids, pasts, strict=True)
    ]
    merged = [np.frombuffer(output, np.float32) for output, _ in engine.run_together(calls)]
    yield "in a merged step", np.stack(merged)
    for window in windows:
        output, state = run(1, window + _LENGTH - 1, keep=True)
        yield f"past its window of {window}", np.hstack([output[:, -_LENGTH:], run(1, 1, state)[0]])
    engine.close()
