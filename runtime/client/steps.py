"""Making the steps that a client sends, and reading their replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from semiopen.formats.errors import (
    EnclaveError,
    SemiOpenError,
)
from semiopen.formats.wire.frames import (
    MAX_CALL_TOKENS,
    MAX_SEQUENCES,
    Dtype,
    Ints,
    Outcome,
    Past,
    RaggedStep,
    Reply,
    Step,
    Tokens,
    encode_tokens,
)


@dataclass(frozen=True, repr=False)
class Continuation:
    """New tokens of one sequence, with no padding and at the positions that follow its past."""

    ids: Ints  # [length]
    past: Past | None  # Of a state with one row.


@dataclass(frozen=True, repr=False)
class Continued:
    output: memoryview  # The bytes of [length, width].
    state: str


def make_step(
    tokens: Tokens, dtype: Dtype, past: Past | None, keep: bool, release: list[str]
) -> tuple[Step, bytes]:
    fields = {
        "dtype": dtype,
        "batch": tokens.ids.shape[0],
        "length": tokens.ids.shape[1],
        "has_positions": tokens.positions is not None,
        "has_padding": tokens.attended is not None,
        "past": past,
        "keep": keep,
        "release": release,
    }
    step = Step.from_fields(fields, "This call to the enclave")
    return step, encode_tokens(tokens.ids, tokens.positions, tokens.attended)


def make_ragged_step(
    sequences: Sequence[Continuation], dtype: Dtype, release: list[str]
) -> tuple[RaggedStep, bytes]:
    sizes = [{"length": len(each.ids), "past": each.past} for each in sequences]
    fields = {"dtype": dtype, "sequences": sizes, "release": release}
    step = RaggedStep.from_fields(fields, "This call to the enclave")
    return step, encode_tokens(np.concatenate([each.ids for each in sequences]), None, None)


def within_limits(sequences: Sequence[Continuation]) -> Iterator[list[Continuation]]:
    """In order, as many as one step holds. A sequence that no step would hold comes alone."""
    part: list[Continuation] = []
    tokens = 0
    for each in sequences:
        length = len(each.ids) or MAX_CALL_TOKENS + 1
        if part and (tokens + length > MAX_CALL_TOKENS or len(part) == MAX_SEQUENCES):
            yield part
            part, tokens = [], 0
        part.append(each)
        tokens += length
    if part:
        yield part


def read_continued(
    reply: Reply, output: bytearray, sizes: list[int]
) -> list[Continued | SemiOpenError]:
    """From the reply to either kind of step. `sizes` are the bytes of each sequence's output."""
    if reply.problem:
        return [reply.problem.to_error() for _ in sizes]
    outcomes = reply.sequences or [Outcome(state=reply.state)]
    results: list[Continued | SemiOpenError] = []
    rest, start = memoryview(output), 0
    for outcome, size in zip(outcomes, sizes, strict=False):
        if outcome.problem:
            results.append(outcome.problem.to_error())
        elif outcome.state:
            results.append(Continued(rest[start : start + size], outcome.state))
            start += size
    if not len(results) == len(outcomes) == len(sizes) or start != len(output):
        raise EnclaveError("The enclave's reply does not fit the call.")
    return results
