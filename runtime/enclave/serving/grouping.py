"""Choosing the jobs that share a pass: those that the engine can join, with little padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from semiopen.formats.wire.frames import Dtype, Past, Step, Tokens
from semiopen.runtime.enclave.engines.interface import Batching, Engine, Result, State
from semiopen.runtime.enclave.engines.joining import SPARE_TOKENS

_MOST_ROWS = 64
_MOST_TOKENS = 2048  # Past this, reading the weights once more is a small part of a pass.
_MOST_PADDING = 32  # Tokens in a group. About what a pass of its own would cost.
_SHORT_PAST = 256


@dataclass(eq=False, repr=False, slots=True)
class Job:
    """A rectangular step, or one sequence of a ragged one."""

    tokens: Tokens
    dtype: Dtype
    past_length: int
    # Called only in its turn, so that a waiting job neither copies a state nor keeps one alive.
    past: Callable[[], State | None]
    keep: bool
    piece: int
    may_join: bool
    has_run: bool = False  # Whether the engine was given it, even if that failed.
    outcome: Result | Exception | None = None


def step_of_size(dtype: Dtype, batch: int, length: int, past: int, is_padded: bool = False) -> Step:
    """For estimates of memory."""
    return Step.model_construct(
        dtype=dtype,
        batch=batch,
        length=length,
        has_positions=is_padded,
        has_padding=is_padded,
        past=Past.model_construct(state="", rows=[], length=past) if past else None,
        keep=True,
        release=[],
    )


def grouped(jobs: Sequence[Job], engine: Engine, max_bytes: int) -> list[list[Job]]:
    """Every job in one group, each of which fits `max_bytes`."""
    groups = [[job] for job in jobs if not job.may_join]
    joinable = [job for job in jobs if job.may_join]
    if len(joinable) == 1:
        return [joinable, *groups]
    kinds: dict[object, list[Job]] = {}
    for job in sorted(joinable, key=lambda job: (job.tokens.ids.shape[1], job.past_length)):
        kinds.setdefault(_kind(job, engine.batching(job.dtype)), []).append(job)
    return [
        group
        for alike in kinds.values()
        for near in _with_little_padding(alike)
        for group in _fitting(near, engine, max_bytes)
    ] + groups


def _kind(job: Job, batching: Batching | None) -> object:
    if batching is None:
        return job
    # A recurrence can neither skip padding nor mix rows that start with rows that continue.
    length = None if batching.pads_tokens else (job.tokens.ids.shape[1], job.past_length > 0)
    return job.dtype, length, None if batching.pads_pasts else job.past_length


def _with_little_padding(ascending: list[Job]) -> list[list[Job]]:
    groups: list[list[Job]] = []
    rows = tokens = keys = longest = 0
    for job in ascending:
        batch, length = job.tokens.ids.shape
        own_keys = batch * max(job.past_length, _SHORT_PAST)
        rows, tokens, keys = rows + batch, tokens + batch * length, keys + own_keys
        longest = max(longest, job.past_length)
        if (
            groups
            and rows * length <= min(tokens + _MOST_PADDING, _MOST_TOKENS)
            and rows * longest <= 2 * keys
        ):
            groups[-1].append(job)
        else:
            groups.append([job])
            rows, tokens, keys, longest = batch, batch * length, own_keys, job.past_length
    return groups


def _fitting(jobs: list[Job], engine: Engine, max_bytes: int) -> list[list[Job]]:
    if len(jobs) == 1:
        return [jobs]
    length, past = jobs[-1].tokens.ids.shape[1], max(job.past_length for job in jobs)
    # A new state has spare room, but a recurrence may need more where it has no past at all.
    row_bytes = max(
        engine.memory_needed(step_of_size(jobs[0].dtype, 1, length, held, is_padded=True), length)
        for held in (past, past + SPARE_TOKENS)
    )
    # Twice, since the rows may be copied into the batch and out again.
    most = min(_MOST_ROWS, max_bytes // (2 * row_bytes))
    groups: list[list[Job]] = []
    room = 0
    for job in jobs:
        if len(job.tokens.ids) > room:
            groups.append([])
            room = most
        groups[-1].append(job)
        room -= len(job.tokens.ids)
    return groups
