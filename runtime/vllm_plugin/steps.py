"""Calling the enclave in each step of a model runner, once its tokens are known."""

from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput

from semiopen.runtime.vllm_plugin.feeding import Batch, Feeder
from semiopen.runtime.vllm_plugin.messages import SALTS, Failures, SealedOutput
from semiopen.runtime.vllm_plugin.relay import Relay


class Steps:
    """Every worker of the first stage has a `buffer`, and the first of them the `feeder`."""

    def __init__(self, runner: Any, buffer: torch.Tensor | None, feeder: Feeder | None) -> None:
        self._runner, self._buffer, self._feeder = runner, buffer, feeder
        self._stage, pipeline = get_tp_group(), get_pp_group()
        is_relayed = self._stage.is_first_rank and pipeline.world_size > 1
        self._relay = Relay(pipeline) if is_relayed else None
        self._is_last = pipeline.is_last_rank
        self._tokens_to_feed = 0
        self._failures: Failures | None = None  # None until the enclave has answered this step.
        if buffer is not None:  # NCCL takes its memory at first use, and the cache takes the rest.
            self._stage.broadcast(buffer)
        self._execute, self._sample = runner.execute_model, runner.sample_tokens
        runner.execute_model, runner.sample_tokens = self._execute_model, self._sample_tokens
        if hasattr(runner, "prepare_inputs"):
            self._prepare, runner.prepare_inputs = runner.prepare_inputs, self._prepare_in_v2
        else:
            self._prepare, runner._preprocess = runner._preprocess, self._prepare_in_v1

    def _execute_model(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(step, SALTS):
            return self._execute(step, *args, **kwargs)
        if self._feeder:
            self._feeder.follow(step)
        self._tokens_to_feed, self._failures = step.total_num_scheduled_tokens, None
        output = self._execute(step, *args, **kwargs)
        if self._tokens_to_feed:
            raise RuntimeError("vLLM ran the open layers without the sealed ones.")
        return output

    def _prepare_in_v2(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._prepare(*args, **kwargs)
        self._feed(
            Batch(inputs.req_ids, inputs.query_start_loc, inputs.input_ids, inputs.positions)
        )
        return inputs

    def _prepare_in_v1(self, *args: Any, **kwargs: Any) -> Any:
        inputs, runner = self._prepare(*args, **kwargs), self._runner
        starts, ids = runner.query_start_loc.gpu, runner.input_ids.gpu
        self._feed(Batch(runner.input_batch.req_ids, starts, ids, runner.positions))
        return inputs

    def _feed(self, batch: Batch) -> None:
        count, self._tokens_to_feed = self._tokens_to_feed, 0
        if not count:
            return
        if self._feeder:
            self._failures = self._feeder.feed(batch)
            if self._relay:
                self._relay.send(self._failures)
        elif self._relay and self._is_last:
            self._failures = self._relay.receive()
        if self._buffer is not None:
            self._stage.broadcast(self._buffer[:count])

    def _sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = self._sample(*args, **kwargs)
        failures, self._failures = self._failures, None
        if failures is None or output is None or not self._is_last:
            return output
        if not isinstance(output, AsyncModelRunnerOutput):
            return SealedOutput.of(output, failures)
        return _PendingOutput(output, failures)


class _PendingOutput:
    def __init__(self, stock: Any, failures: Failures) -> None:
        self._stock, self._failures = stock, failures

    def get_output(self) -> SealedOutput:
        return SealedOutput.of(self._stock.get_output(), self._failures)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


AsyncModelRunnerOutput.register(_PendingOutput)  # Its other methods vary between releases.
