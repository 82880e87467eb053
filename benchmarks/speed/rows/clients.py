"""Raw decoding steps on one `enclave serve`, from many clients and from one."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.speed import models
from benchmarks.speed.enclaves import client_and_width, serving
from benchmarks.speed.harness import Bench, Trial, Worker, peak_bytes
from benchmarks.speed.table import Result

_PROMPT_TOKENS = 16
_REPLY_TOKENS = 48
_START_SECONDS = 0.1  # For every client to have heard when to start.


def measure(bench: Bench) -> Iterator[Result]:
    count, seconds = (3, 0.3) if bench.quick else (16, 1.5)
    package, file = models.package(bench, 1), bench.folder / "enclave.json"
    with ExitStack() as stack:
        enclave = stack.enter_context(serving(package, file))
        # One at a time, so that the outputs which each later expects were computed for it alone.
        clients = [
            stack.enter_context(Worker(stepping, package, file, seed)).ready()
            for seed in range(count)
        ]
        peak_alone = peak_bytes(enclave)

        def run(active: list[Worker]) -> Trial:
            start = time.monotonic() + _START_SECONDS
            for client in active:
                client.begin(start, start + seconds)
            time.sleep(_START_SECONDS + seconds)
            tokens = sum(client.finish().value for client in active)
            return Trial(tokens / seconds, peak_bytes=peak_bytes(enclave))

        many, one = bench.alternate(
            {"many": partial(run, clients), "one client": partial(run, clients[:1])}, seconds=18
        )
    one.trials = [replace(trial, peak_bytes=peak_alone) for trial in one.trials]
    yield Result(f"{count} clients on one ONNX enclave", many, one, "tokens/s", "the rate", 2)


def stepping(package: str, file: str, seed: int) -> Callable[[float, float], Trial]:
    import numpy as np

    from semiopen.formats.wire.frames import Past, Tokens

    client, width = client_and_width(package, file)
    total = _PROMPT_TOKENS + _REPLY_TOKENS
    ids = np.random.default_rng(seed).integers(100, 40_000, (1, total), np.int32)
    positions = np.arange(total, dtype=np.int32)[None]

    def step(start: int, end: int, state: str | None) -> tuple[bytearray, str | None]:
        past = Past(state=state, rows=[0], length=start) if state else None
        tokens = Tokens(ids[:, start:end], positions[:, start:end], None)
        return client.step(tokens, "float32", width, past, True)

    _, prompt = step(0, _PROMPT_TOKENS, None)

    def reply() -> Iterator[bytearray]:
        state = prompt
        try:
            for position in range(_PROMPT_TOKENS, total):
                before = state
                output, state = step(position, position + 1, before)
                if before != prompt:
                    client.release(before)
                yield output
        finally:
            if state != prompt:
                client.release(state)

    expected = np.frombuffer(b"".join(reply()), np.float32)
    if "torch" in sys.modules:
        raise RuntimeError("The client imported torch.")

    def run(start: float, end: float) -> Trial:
        time.sleep(max(0, start - time.monotonic()))
        outputs = []
        for output in itertools.chain.from_iterable(iter(reply, None)):
            if time.monotonic() > end:
                break
            outputs.append(output)
        time.sleep(_START_SECONDS)  # The others may not have finished.
        found = np.frombuffer(b"".join(outputs), np.float32)
        np.testing.assert_allclose(found, np.resize(expected, found.shape), rtol=1e-3, atol=1e-3)
        return Trial(len(outputs))

    return run
