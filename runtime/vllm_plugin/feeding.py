"""Asking the enclave for the tokens of each of vLLM's steps.

A request is known here by its tokens alone. No block or slot of vLLM's cache is ever read.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.wire.frames import Ints
from semiopen.runtime.client.sequences import Sequences, Span
from semiopen.runtime.vllm_plugin.messages import SALTS, Failures
from semiopen.runtime.vllm_plugin.replies import as_reason


@dataclass(frozen=True, repr=False)
class Batch:
    requests: Sequence[str]
    starts: torch.Tensor  # [requests + 1], where each one's tokens begin. It may be padded.
    ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]


class _History:
    """A request's tokens: its prompt, and then those that each step has been given."""

    def __init__(self, tokens: list[int], salt: str | None) -> None:
        self._tokens, self._length, self.salt = np.array(tokens, np.int32), len(tokens), salt

    def through(self, start: int, new: Ints) -> Ints:
        """Writing from `start` also replaces any draft tokens that were rejected."""
        if start > self._length:
            raise RuntimeError("vLLM has skipped some of a request's tokens.")
        end = start + len(new)
        if end > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * end)
        self._tokens[start:end], self._length = new, max(end, self._length)
        return self._tokens[:end]


class Feeder:
    def __init__(self, sequences: Sequences, buffer: torch.Tensor) -> None:
        self._sequences, self._buffer = sequences, buffer
        self._histories: dict[str, _History] = {}

    def follow(self, step: Any) -> None:
        """Note which requests the scheduler's step has ended, set aside and begun."""
        self._sequences.finish(step.finished_req_ids | (step.preempted_req_ids or set()))
        for request in step.finished_req_ids:
            self._histories.pop(request, None)
        for new in step.scheduled_new_reqs:
            tokens = new.prefill_token_ids or new.prompt_token_ids
            self._histories[new.req_id] = _History(tokens, getattr(step, SALTS)[new.req_id])

    def feed(self, batch: Batch) -> Failures:
        """Fill the buffer. The rows of a request that failed are zeros."""
        # The copies on the device, since only those allow for the drafts that were just rejected.
        starts = batch.starts[: len(batch.requests) + 1].tolist()
        ids, positions = (each[: starts[-1]].cpu().numpy() for each in (batch.ids, batch.positions))
        has_gaps = ids.min() < 0
        spans = []
        for request, (begin, end) in zip(batch.requests, itertools.pairwise(starts), strict=True):
            new, start, history = ids[begin:end], int(positions[begin]), self._histories[request]
            if has_gaps:  # -1 fills a slot for which there was no draft, and is always rejected.
                new = new[np.minimum.accumulate(new) >= 0]
            spans.append(Span(request, history.through(start, new), start, history.salt))
        rows, failures = np.zeros((starts[-1], self._buffer[0].nbytes), np.uint8), {}
        outputs = self._sequences.outputs(spans)
        for request, begin, output in zip(batch.requests, starts, outputs, strict=False):
            if isinstance(output, SemiOpenError):
                failures[request] = as_reason(output)
            else:
                rows[begin : begin + len(output)] = output
        self._buffer[: len(rows)].copy_(torch.from_numpy(rows).view(self._buffer.dtype))
        return failures
