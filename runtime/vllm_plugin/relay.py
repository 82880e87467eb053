"""Taking a step's failures from a pipeline's first stage to its last, which alone reports."""

import json
from collections import deque
from typing import Any

import torch
from torch import distributed

from semiopen.runtime.vllm_plugin.messages import Failures

_TAG = 0x5EA1  # Keeps these apart from vLLM's own messages between the same two workers.


class Relay:
    def __init__(self, pipeline: Any) -> None:
        self._group, self._ranks = pipeline.cpu_group, pipeline.ranks
        self._sending: deque[tuple[Any, torch.Tensor]] = deque()
        self._depth = 4 * len(self._ranks)  # More messages than a pipeline has under way.

    def send(self, failures: Failures) -> None:
        """Without waiting, since the last stage is still at work on earlier steps."""
        text = torch.frombuffer(bytearray(json.dumps(failures).encode()), dtype=torch.uint8)
        for message in (torch.tensor([len(text)]), text):
            work = distributed.isend(message, self._ranks[-1], self._group, _TAG)
            self._sending.append((work, message))
        while len(self._sending) > self._depth:
            self._sending.popleft()[0].wait()

    def receive(self) -> Failures:
        length = self._receive(torch.empty(1, dtype=torch.int64))
        text = self._receive(torch.empty(int(length), dtype=torch.uint8))
        failures: Failures = json.loads(text.numpy().tobytes())
        return failures

    def _receive(self, message: torch.Tensor) -> torch.Tensor:
        distributed.recv(message, self._ranks[0], self._group, _TAG)
        return message
