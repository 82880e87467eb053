"""What a server asks for, and how far the answer has come."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.wire.frames import MAX_LENGTH, Ints

Rows = npt.NDArray[np.uint8]  # [tokens, the bytes of one token's output]

# Tokens are kept as bytes, which compare, sort and hash at the speed of memory.
TOKEN_BYTES = 4


@dataclass(frozen=True, repr=False)
class Span:
    key: Hashable  # Names a live sequence. It is only a hint for finding its state fast.
    tokens: Ints  # [length]: the whole sequence so far. The caller may reuse the buffer afterwards.
    start: int  # The output is wanted for `tokens[start:]`, which is not empty.
    scope: Hashable = None  # Prefixes are shared only within one scope.


class Want:
    """A span, while it is being answered."""

    __slots__ = ("done", "error", "key", "length", "parts", "scope", "tokens")

    def __init__(self, span: Span) -> None:
        self.key, self.scope = span.key, span.scope
        self.tokens = _as_bytes(span.tokens)
        self.length = len(span.tokens)
        self.done = int(span.start)  # `parts` are the outputs from the span's start up to here.
        self.parts: list[Rows] = []
        self.error: SemiOpenError | None = None
        if not 0 <= self.done < self.length <= MAX_LENGTH or span.tokens.ndim != 1:
            self.error = SemiOpenError(
                f"A span must start within one row of at most {MAX_LENGTH:,} tokens."
            )

    @property
    def is_open(self) -> bool:
        return self.done < self.length and self.error is None

    def take(self, rows: Rows) -> None:
        self.parts.append(rows)
        self.done += len(rows)

    def result(self) -> Rows | SemiOpenError:
        if self.error is not None:
            return self.error
        return self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts)


def _as_bytes(tokens: Ints) -> bytes:
    if tokens.dtype != np.int32:
        # Clipped to values that the enclave refuses, so that none wraps around into a valid one.
        tokens = tokens.astype(np.int64).clip(-1, 2**31 - 1).astype(np.int32)
    return tokens.tobytes()


def common_length(one: bytes, other: bytes) -> int:
    """How many tokens the two start with in common."""
    if len(one) > len(other):
        one, other = other, one
    count = len(one) // TOKEN_BYTES
    if other.startswith(one):
        return count
    differs = np.frombuffer(one, np.int32) != np.frombuffer(other, np.int32, count)
    return int(differs.argmax())
