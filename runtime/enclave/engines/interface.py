"""What the server needs from whatever computes the sealed layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from semiopen.formats.wire.frames import MAX_LENGTH, Dtype, Step, Tokens


class State(Protocol):
    """The sealed layers' keys, values and other state for a batch. Never changed once made."""

    @property
    def nbytes(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and tokens in each."""

    @property
    def is_croppable(self) -> bool:
        """If not, as with a recurrence, it is only ever selected at its whole length."""

    def select(self, rows: list[int], length: int) -> "State":
        """The first `length` tokens of these rows."""

    def shortened(self, length: int) -> "State":
        """The first `length` tokens of every row, in memory of their own."""


@dataclass(frozen=True, repr=False)
class Call:
    tokens: Tokens
    dtype: Dtype
    past: State | None


@dataclass(frozen=True)
class Batching:
    """What may differ between calls of one dtype that share a pass, and change only rounding."""

    pads_pasts: bool
    pads_tokens: bool  # If not, they have as many new tokens, and all or none have a past.


Result = tuple[memoryview, State | None]
"""The last sealed layer's output [batch, length, width], and the new state if it is kept."""


def with_slack(live_bytes: int) -> int:
    """The C allocator keeps freed buffers of up to 32 MiB, which can double a small call's peak."""
    return live_bytes + min(live_bytes, 256 << 20)


class Engine(Protocol):
    name: str
    vocabulary: int
    width: int

    def memory_needed(self, step: Step, piece: int) -> int:
        """A generous estimate of the bytes that `run` will take, beyond the weights."""

    def can_split(self, step: Step, tokens: Tokens) -> bool:
        """Whether pieces would give the same result as one pass, but for rounding."""

    def forgets_past(self, dtype: Dtype) -> bool:
        """Whether a layer ignores its state unless it is given one token at a time."""

    def batching(self, dtype: Dtype) -> Batching | None:
        """None if no calls can share a pass."""

    def run(
        self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool, piece: int = MAX_LENGTH
    ) -> Result:
        """Computes at most `piece` tokens of each row at a time."""

    def run_together(self, calls: Sequence[Call]) -> list[Result]:
        """One pass over calls that `batching` allows together. Each keeps its state."""

    def close(self) -> None:
        """Drop the weights. Any later `run` raises."""
