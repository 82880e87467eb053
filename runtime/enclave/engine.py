"""What the server needs from whatever computes the sealed layers."""

from dataclasses import dataclass
from typing import Protocol

from semiopen.formats.frames import Bits, Dtype, Ints, Step


class State(Protocol):
    """The sealed layers' keys and values for a batch. Never changed once made."""

    @property
    def nbytes(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and tokens in each."""

    def select(self, rows: list[int], length: int) -> "State":
        """The first `length` tokens of these rows."""


@dataclass(frozen=True, repr=False)
class Tokens:
    """All that crosses into the seal."""

    ids: Ints  # [batch, length]
    positions: Ints | None  # [batch, length]; None for the architecture's default.
    attended: Bits | None  # [batch, past + length], False at padding; None for no padding.


class Engine(Protocol):
    vocabulary: int
    width: int

    def memory_needed(self, step: Step) -> int:
        """A generous estimate of the bytes that a step will take, beyond the weights."""

    def run(
        self, tokens: Tokens, dtype: Dtype, past: State | None, keep: bool
    ) -> tuple[memoryview, State | None]:
        """The last sealed layer's output [batch, length, width] and, if `keep`, the new state."""

    def close(self) -> None:
        """Drop the weights. Any later `run` raises."""
