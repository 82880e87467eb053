"""Decoding many sequences on one `enclave serve`: all in each step, and one in each step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.speed import models
from benchmarks.speed.enclaves import client_and_width, serving
from benchmarks.speed.harness import Bench, Trial, Worker, peak_bytes
from benchmarks.speed.table import Result

_SHORTEST_PAST, _LONGEST_PAST = 100, 500


def measure(bench: Bench) -> Iterator[Result]:
    count, new_tokens = (3, 4) if bench.quick else (16, 48)
    package, file = models.package(bench, 1), bench.folder / "enclave.json"
    for name, environment in models.ENGINES.items():
        with (
            serving(package, file, environment) as enclave,
            Worker(decoding, package, file, count, new_tokens) as client,
        ):

            def run(per_step: int, client: Worker = client, enclave: int = enclave) -> Trial:
                return replace(client(per_step), peak_bytes=peak_bytes(enclave))

            together, apart = bench.alternate(
                {"together": partial(run, count), "one sequence a step": partial(run, 1)},
                seconds=10,
            )
        work = f"{count} sequences in a step, {name}"
        yield Result(work, together, apart, "tokens/s", "the rate", 5)


def decoding(package: str, file: str, count: int, new_tokens: int) -> Callable[[int], Trial]:
    import numpy as np

    from semiopen.formats.wire.frames import Past
    from semiopen.runtime.client.steps import Continuation

    client, width = client_and_width(package, file)
    starts = np.linspace(_SHORTEST_PAST, _LONGEST_PAST, count).astype(int).tolist()
    ids = np.random.default_rng(0).integers(100, 40_000, (count, starts[-1] + new_tokens), np.int32)

    def decode(per_step: int) -> tuple[float, np.ndarray]:
        """Each sequence gains a token in turn, as in a server. Its prompt is not timed."""
        prompts = [Continuation(ids[row, :start], None) for row, start in enumerate(starts)]
        states = [each.state for each in client.continue_each(prompts, "float32", width)]
        outputs, began = [], time.perf_counter()
        for done in range(new_tokens):
            for first in range(0, count, per_step):
                rows, sequences = range(count)[first : first + per_step], []
                for row in rows:
                    past = Past(state=states[row], rows=[0], length=starts[row] + done)
                    sequences.append(Continuation(ids[row, past.length : past.length + 1], past))
                results = client.continue_each(sequences, "float32", width)
                for row, result in zip(rows, results, strict=True):
                    client.release(states[row])
                    states[row] = result.state
                    outputs.append(result.output)
        seconds = time.perf_counter() - began
        for state in states:
            client.release(state)
        return seconds, np.frombuffer(b"".join(outputs), np.float32)

    _, expected = decode(1)

    def run(per_step: int) -> Trial:
        seconds, found = decode(per_step)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
        return Trial(count * new_tokens / seconds)

    return run
