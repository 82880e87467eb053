"""The engine that runs a shard's own graph. It computes in fp32, and rounds only its output."""

import functools
import gc
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import onnxruntime as ort  # type: ignore[import-untyped]

from semiopen.formats.errors import FormatError
from semiopen.formats.package.onnx_layout import GRAPH_ENTRY, LAYOUT_ENTRY, GraphLayout
from semiopen.formats.package.shard import PlainTensor
from semiopen.formats.wire.frames import DTYPE_BYTES, MAX_LENGTH, Bits, Dtype, Ints, Step, Tokens
from semiopen.runtime.enclave.engines.interface import Batching, Call, Result, State, with_slack
from semiopen.runtime.enclave.engines.joining import Joined, Place, appended, join
from semiopen.runtime.enclave.engines.onnx_masks import chunk_numbers, sequence_numbers, visible

_Floats = npt.NDArray[np.float32]

# The graph holds every attention score at once, so a long prompt goes in pieces.
_TOKENS_AT_ONCE = 256
# By safetensors' name: a numpy type of that size, and ONNX's number for the real type.
_TYPES = {"F32": ("<f4", 1), "F16": ("<f2", 10), "F64": ("<f8", 11), "BF16": ("<u2", 16)}
_empty = functools.partial(np.empty, dtype=np.float32)
_FATAL_ONLY = 4  # Its other messages can quote an index, and so a token.


@dataclass(frozen=True, repr=False)
class _Memory:
    shape: tuple[int, int]
    cached: list[_Floats]  # Keys and values, each [batch, heads, length, head width].
    states: list[_Floats]  # Of recurrent layers, each [batch, ...].
    rooms: dict[int, _Floats] = field(default_factory=dict)  # By index in `cached`: see `appended`.
    spare_bytes: int = 0  # Of those rooms, which stay in memory after they are taken.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.cached + self.states) + self.spare_bytes

    @property
    def is_croppable(self) -> bool:
        return not self.states

    def select(self, rows: list[int], length: int) -> "_Memory":
        if self.states and length != self.shape[1]:
            raise ValueError("A recurrent state cannot be cut back.")
        index = slice(None) if rows == list(range(self.shape[0])) else rows
        if index is not rows and length == self.shape[1]:
            return self
        cached = [array[index, :, :length] for array in self.cached]
        return _Memory((len(rows), length), cached, [state[index] for state in self.states])

    def shortened(self, length: int) -> "_Memory":
        part = self.select(list(range(self.shape[0])), length)
        return _Memory(part.shape, [array.copy() for array in part.cached], part.states)


class _LastBatch:
    """What the last pass over several calls left, for as long as all of their states live.

    In decoding, the next pass mostly continues just those, and then need not copy them together.
    """

    def __init__(self) -> None:
        self._held: tuple[_Memory, list[weakref.ref[_Memory]]] | None = None

    def keep(self, batch: _Memory, states: list[_Memory]) -> None:
        self._held = batch, [weakref.ref(state, self.drop) for state in states]

    def take(self, pasts: list[_Memory | None]) -> _Memory | None:
        held, self._held = self._held, None
        is_same = held and list(map(id, pasts)) == [id(state() or self) for state in held[1]]
        return held[0] if held and is_same else None

    def drop(self, *_: object) -> None:
        self._held = None


class OnnxEngine:
    name = "onnx"

    def __init__(self, unsealed: Mapping[str, PlainTensor]) -> None:
        layout = GraphLayout.parse(bytes(unsealed[LAYOUT_ENTRY].data), "The graph's layout")
        self._layout, self.vocabulary, self.width = layout, layout.vocabulary, layout.width
        # A layer that counts its past would count padding, and show one row's length in another.
        self._batching = Batching(not layout.counts_past, not layout.state_shapes)
        self._masks, self._held = layout.mask_inputs, layout.past_inputs + layout.state_inputs
        self._last = _LastBatch()
        self._session: Any = _open_session(unsealed, layout.weights)

    def memory_needed(self, step: Step, piece: int) -> int:
        """benchmarks/step_memory.py compares this with what is measured."""
        layout, piece = self._layout, min(piece, _TOKENS_AT_ONCE)
        activations = piece * (4 * layout.widest + 8 * layout.width)
        output = step.length * layout.width * (1 if DTYPE_BYTES[step.dtype] == 4 else 3)
        # Each piece's past and present are both held, and so are the rows that were selected.
        cached = (3 if step.past else 2) * sum(
            heads * width for heads, width in layout.cache_shapes
        )
        # So it is with the recurrent states, of which one at a time has several working copies.
        sizes = [math.prod(shape) for shape in layout.state_shapes]
        states = 3 * sum(sizes) + 8 * max(sizes, default=0)
        # One layer's keys and values are spread over all the heads, beside copies of its scores.
        head_width = max((width for _, width in layout.cache_shapes), default=0)
        per_key = cached + layout.heads * (4 * head_width + 6 * piece)
        per_row = activations + output + states + per_key * step.total_length
        return with_slack(4 * step.batch * per_row)

    def can_split(self, step: Step, tokens: Tokens) -> bool:
        return True

    def forgets_past(self, dtype: Dtype) -> bool:
        return False

    def batching(self, dtype: Dtype) -> Batching:
        return self._batching

    def run(
        self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool, piece: int = MAX_LENGTH
    ) -> Result:
        self._last.drop()  # It counts against the memory for calls.
        memory = cast(_Memory | None, past) or self._zeros(len(tokens.ids), 0)
        positions, attended = _filled_in(tokens, memory.shape[1])
        # As in transformers, only a call with no mask and no cache can be packed.
        is_packed = tokens.attended is None and not (past or keep)
        sequences = sequence_numbers(positions) if is_packed else None
        hidden, memory = self._forward(tokens.ids, positions, attended, sequences, memory, piece)
        return _rounded(hidden, dtype).reshape(-1).data, memory if keep else None

    def run_together(self, calls: Sequence[Call]) -> list[Result]:
        joined, pasts = join(calls), [cast(_Memory | None, call.past) for call in calls]
        ids, longest = joined.tokens.ids, joined.past
        memory = self._last.take(pasts) or self._side_by_side(joined, pasts)
        positions, attended = _filled_in(joined.tokens, longest)
        hidden, memory = self._forward(ids, positions, attended, None, memory, MAX_LENGTH)
        states = [
            _part_of(memory, longest, *each) for each in zip(joined.places, pasts, strict=True)
        ]
        if all(place.length == ids.shape[1] for place in joined.places):
            self._last.keep(memory, states)
        return list(zip(joined.outputs(_rounded(hidden, calls[0].dtype)), states, strict=True))

    def close(self) -> None:
        self._session = None
        self._last.drop()
        gc.collect()

    def _side_by_side(self, joined: Joined, pasts: list[_Memory | None]) -> _Memory:
        memory = self._zeros(len(joined.tokens.ids), joined.past)
        for (rows, length, _), past in zip(joined.places, pasts, strict=True):
            if past:
                for merged, own in zip(memory.cached, past.cached, strict=True):
                    merged[rows, :, joined.past - length :] = own
                for merged, own in zip(memory.states, past.states, strict=True):
                    merged[rows] = own
        return memory

    def _zeros(self, batch: int, length: int) -> _Memory:
        shapes, states = self._layout.cache_shapes, self._layout.state_shapes
        return _Memory(
            (batch, length),
            [np.zeros((batch, heads, length, width), np.float32) for heads, width in shapes],
            [np.zeros((batch, *shape), np.float32) for shape in states],
        )

    def _forward(
        self,
        ids: Ints,
        positions: Ints,
        attended: Bits,
        sequences: Ints | None,
        memory: _Memory,
        most_at_once: int,
    ) -> tuple[_Floats, _Memory]:
        output, length = np.empty((*ids.shape, self.width), np.float32), ids.shape[1]
        size, past_length = min(most_at_once, _TOKENS_AT_ONCE), memory.shape[1]
        masks = {
            name: (chunk_numbers(attended, positions, sequences, window), None)
            if window and is_chunked
            else (sequences, window)
            for name, (window, is_chunked) in self._masks.items()
        }
        arrays, count = memory.cached + memory.states, len(memory.cached)
        for first in range(0, length, size):
            piece = slice(first, min(first + size, length))
            start, end = past_length + piece.start, past_length + piece.stop
            inputs: dict[str, Any] = {
                "ids": ids[:, piece].astype(np.int64),
                "positions": positions[:, piece].astype(np.int64),
            }
            for name, (groups, window) in masks.items():
                inputs[name] = visible(attended, groups, start, end, window)
            if memory.states:  # As in transformers, a recurrence takes a lone token as it comes.
                inputs["unpadded"] = attended[:, start:end] | (length == 1)
            inputs.update(zip(self._held, map(np.ascontiguousarray, arrays), strict=True))
            try:
                output[:, piece], *arrays = self._session.run(None, inputs)
            except Exception as error:  # onnxruntime's errors have no base class of their own.
                raise RuntimeError(type(error).__name__) from None
        return output, _Memory((len(ids), past_length + length), arrays[:count], arrays[count:])


def _part_of(batch: _Memory, start: int, place: Place, past: _Memory | None) -> _Memory:
    """One call's state, which keeps no other's in memory. The new tokens begin at `start`."""
    cached, rooms, spare_bytes = [], {}, 0
    for index, array in enumerate(batch.cached):
        own, room = (past.cached[index], past.rooms.pop(index, None)) if past else (None, None)
        new = array[place.rows, :, start : start + place.length]
        own, rooms[index] = appended(own, new, room, _empty)
        cached.append(own)
        spare_bytes += rooms[index].nbytes - own.nbytes
    states = [state[place.rows].copy() for state in batch.states]
    return _Memory(place.state_shape, cached, states, rooms, spare_bytes)


def _filled_in(tokens: Tokens, past_length: int) -> tuple[Ints, Bits]:
    batch, length = tokens.ids.shape
    positions, attended = tokens.positions, tokens.attended
    if positions is None:
        positions = np.tile(
            np.arange(past_length, past_length + length, dtype=np.int32), (batch, 1)
        )
    if attended is None:
        attended = np.ones((batch, past_length + length), np.bool_)
    if (positions[attended[:, past_length:]] < 0).any():
        raise IndexError  # In a table of learned positions, it would count from the end.
    return positions, attended


def _rounded(hidden: _Floats, dtype: Dtype) -> npt.NDArray[np.uint8]:
    values: npt.NDArray[Any] = hidden
    if dtype == "float16":
        values = hidden.astype(np.float16)
    elif dtype == "bfloat16":
        bits = hidden.view(np.uint32)  # To the nearest, and ties to even.
        values = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    return values.view(np.uint8)


def _open_session(unsealed: Mapping[str, PlainTensor], names: list[str]) -> Any:
    """The graph names its weights as external data, and they are handed over from memory."""
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(_FATAL_ONLY)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Sizes change with every step, so an arena would only grow.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # The enclave and its client often take turns on the same cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    weights = []
    for tensor in map(unsealed.__getitem__, names):
        numpy_type, onnx_type = _TYPES[tensor.spec.dtype]
        array = np.frombuffer(tensor.data, numpy_type).reshape(tensor.spec.shape)
        weights.append(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx_type))
    options.add_external_initializers(names, weights)
    graph = bytes(unsealed[GRAPH_ENTRY].data)
    try:
        return ort.InferenceSession(
            graph,
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=0,  # It would print the error.
            read_config_from_model=0,
        )
    except Exception as error:
        raise FormatError(
            f"onnxruntime {ort.__version__} cannot load the sealed graph ({type(error).__name__}).",
            "Upgrade onnxruntime, or check that there is enough memory.",
        ) from None
