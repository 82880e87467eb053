"""Tensors in memory into a new encrypted file."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.speed import peers
from benchmarks.speed.harness import Bench, Trial
from benchmarks.speed.table import Result


def measure(bench: Bench) -> Iterator[Result]:
    count = peers.tensor_count(bench)
    with peers.workers(bench, sealing) as workers:
        for worker in workers.values():
            worker(count, True)  # Also the warm-up.
        contenders = {name: partial(worker, count, False) for name, worker in workers.items()}
        series = bench.alternate(contenders, seconds=20, warm_up=False)
    yield peers.against_the_faster("Seal", bench, series, 3)


def sealing(name: str, file: str) -> Callable[[int, bool], Trial]:
    from benchmarks.speed import sealers

    sealer, path, weights = sealers.SEALERS[name](), Path(file), cache(sealers.weights)

    def run(count: int, reads_back: bool) -> Trial:
        tensors = weights(count)
        began = time.perf_counter()
        secret = sealer.seal(path, tensors)
        seconds = time.perf_counter() - began
        if reads_back:
            # Drawn afresh, since tensorizer encrypts its input in place and then restores it.
            expected = sealers.checksums(sealers.weights(count))
            secret = sealers.signed(sealer, path, secret)
            if sealers.checksums(sealer.unseal(path, secret)) != expected:
                raise RuntimeError(f"{name} did not give back what it sealed.")
            Path("/proc/self/clear_refs").write_text("5")  # Takes this check out of the peak.
        # So that no contender's pages are written out in another's time.
        path.unlink()
        os.sync()
        return Trial(seconds)

    return run
