"""What a client and an enclave say to each other. docs/spec/protocol.md specifies it."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import numpy.typing as npt
from pydantic import Field

from semiopen.formats.documents import Count, Label, OpenRecord, RandomId, Record, parse_json_object
from semiopen.formats.errors import FormatError
from semiopen.formats.licensing.key_release import UNLIMITED, SignedGrant
from semiopen.formats.protocols import RAGGED_PROTOCOL, Choice, Offer
from semiopen.formats.wire.problems import Problem

MAX_HEADER_BYTES = 256 << 10
MAX_BATCH = 4096
MAX_LENGTH = 1 << 20  # Tokens in one row, cached ones included. Also bounds the positions.
MAX_CALL_TOKENS = 1 << 20
MAX_STEP_BODY_BYTES = 16 << 20
MAX_RELEASES = 1024
MAX_SEQUENCES = 512  # In a ragged step. With a problem for each, the reply's header still fits.

# After a slash comes the dtype of autocast. Weights and output have the one before it.
Dtype = Literal["float32", "bfloat16", "float16", "float32/bfloat16", "float32/float16"]
DTYPE_BYTES: dict[Dtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float32/bfloat16": 4,
    "float32/float16": 4,
}

Ints = npt.NDArray[np.int32]
Bits = npt.NDArray[np.bool_]

_Row = Annotated[int, Field(ge=0, lt=MAX_BATCH)]


@dataclass(frozen=True, repr=False)
class Tokens:
    """All that crosses into the seal."""

    ids: Ints  # [batch, length]
    positions: Ints | None  # [batch, length]; None for the architecture's default.
    attended: Bits | None  # [batch, past + length], False at padding; None for no padding.

    @property
    def is_restarting(self) -> bool:
        """Whether the positions ever fail to go up by one, as between packed sequences."""
        return self.positions is not None and bool((np.diff(self.positions) != 1).any())

    def between(self, start: int, end: int) -> "Tokens":
        """These columns, as the call that follows those before them."""
        positions, attended = self.positions, self.attended
        return Tokens(
            self.ids[:, start:end],
            None if positions is None else positions[:, start:end],
            None
            if attended is None
            else attended[:, : attended.shape[1] - self.ids.shape[1] + end],
        )


class Hello(Offer):
    """The enclave speaks first, so that a client can check it before revealing anything."""

    granted: SignedGrant


class Login(Choice):
    access_token: Annotated[str, Field(max_length=256, repr=False)]


class Past(Record):
    """The first `length` tokens of these `rows` of a state that the enclave holds."""

    state: RandomId
    rows: Annotated[list[_Row], Field(max_length=MAX_BATCH)]
    length: Annotated[int, Field(ge=1, le=MAX_LENGTH)]


class Step(Record):
    """Run the sealed layers on `batch` x `length` new tokens, which follow in the body."""

    dtype: Dtype
    batch: Annotated[int, Field(ge=1, le=MAX_BATCH)]
    length: Annotated[int, Field(ge=1, le=MAX_LENGTH)]
    has_positions: bool
    has_padding: bool
    past: Past | None
    keep: bool
    release: Annotated[list[RandomId], Field(max_length=MAX_RELEASES)]

    @property
    def total_length(self) -> int:
        return self.length + (self.past.length if self.past else 0)


class StepSequence(Record):
    """`length` new tokens with no padding, at the positions that follow one row of a state."""

    length: Annotated[int, Field(ge=1, le=MAX_LENGTH)]
    past: Past | None


class RaggedStep(Record):
    """Run the sealed layers on each sequence and keep its state. The body has their ids in turn."""

    dtype: Dtype
    sequences: Annotated[list[StepSequence], Field(min_length=1, max_length=MAX_SEQUENCES)]
    release: Annotated[list[RandomId], Field(max_length=MAX_RELEASES)]


class Outcome(OpenRecord):
    """What became of one sequence of a ragged step. It has one field or the other."""

    problem: Problem | None = None
    state: RandomId | None = None


class Status(OpenRecord):
    """An enclave's state. The figures of its lease and licence are None if it has no licence."""

    name: Label
    version: Label
    package_id: RandomId
    seal_id: RandomId
    tee: str
    engine: str
    clients: Count
    cache_bytes: Count
    tokens_used: Count
    replays: Count | None = None  # Steps whose cache had gone. None before 0.2, as is the next.
    replayed_tokens: Count | None = None  # Those that the caches had held.
    license_id: RandomId | None = None
    lease: Count | None = None
    tokens_left: Count | None = None
    seconds_left: Count | None = None
    license_tokens_left: Count | None = None  # Beyond `tokens_left`, as of the last grant.
    license_expires: Count | None = None
    renewal: str | None = None  # Why a renewal that is due has not come.
    notices: dict[str, str] = Field(default_factory=dict)

    @property
    def is_unlimited(self) -> bool:
        """Its licence never runs out of tokens, so `license_tokens_left` means nothing."""
        return self.license_tokens_left == UNLIMITED

    @property
    def is_out_of_tokens(self) -> bool:
        """Its lease is empty, and no more is on the way. A small lease is often just empty."""
        return self.tokens_left == 0 and bool(self.renewal or not self.license_tokens_left)


class Reply(OpenRecord):
    """Answers a login or a step. After a step, the body holds [batch, length, width] values.

    After a ragged step it holds [length, width] for each of the `sequences` that has a state.
    """

    problem: Problem | None = None
    state: RandomId | None = None
    sequences: list[Outcome] | None = Field(default=None, exclude_if=lambda value: value is None)
    status: Status | None = None  # After a login.
    notices: dict[str, str] = Field(default_factory=dict)  # Of what is running out, by kind.


def parse_step(header: bytes, protocol: int) -> Step | RaggedStep:
    fields = parse_json_object(header, "The step")
    is_ragged = protocol >= RAGGED_PROTOCOL and "sequences" in fields
    return (RaggedStep if is_ragged else Step).from_fields(fields, "The step")


def decode_ragged_ids(step: RaggedStep, body: bytearray) -> Ints:
    """[tokens], the sequences end to end."""
    if len(body) != 4 * sum(each.length for each in step.sequences):
        raise FormatError("The body of a step does not fit its header.")
    return np.frombuffer(body, "<i4")


def encode_tokens(ids: Ints, positions: Ints | None, attended: Bits | None) -> bytes:
    """A step's body: ids and positions [batch, length], then padding bits [batch, total]."""
    parts = [array.astype("<i4").tobytes() for array in (ids, positions) if array is not None]
    if attended is not None:
        parts.append(np.packbits(attended).tobytes())
    return b"".join(parts)


def decode_tokens(step: Step, body: bytearray) -> tuple[Ints, Ints | None, Bits | None]:
    tokens = step.batch * step.length
    bits = step.batch * step.total_length if step.has_padding else 0
    int_bytes = 4 * tokens * (1 + step.has_positions)
    if len(body) != int_bytes + -(-bits // 8):
        raise FormatError("The body of a step does not fit its header.")
    view = memoryview(body)
    ints = np.frombuffer(view[:int_bytes], "<i4").reshape(-1, step.batch, step.length)
    attended = None
    if step.has_padding:
        unpacked = np.unpackbits(np.frombuffer(view[int_bytes:], np.uint8), count=bits)
        attended = unpacked.view(np.bool_).reshape(step.batch, step.total_length)
    return ints[0], ints[1] if step.has_positions else None, attended
