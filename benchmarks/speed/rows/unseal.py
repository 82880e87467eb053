"""An encrypted file in the page cache into tensors in memory."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import peers
from benchmarks.speed.harness import Bench, Trial
from benchmarks.speed.table import Result


def measure(bench: Bench) -> Iterator[Result]:
    # Other processes write the files, so that the peak memory is that of reading alone.
    with peers.workers(bench, writing) as writers:
        written = {name: each(peers.tensor_count(bench)).answer for name, each in writers.items()}
        os.sync()
        with peers.workers(bench, unsealing) as workers:
            contenders = {name: partial(each, *written[name]) for name, each in workers.items()}
            series = bench.alternate(contenders, seconds=15)
    yield peers.against_the_faster("Unseal", bench, series, 1.2)


def writing(name: str, file: str) -> Callable[[int], Trial]:
    from benchmarks.speed import sealers

    def write(count: int) -> Trial:
        tensors = sealers.weights(count)
        checksums = sealers.checksums(tensors)
        sealer = sealers.SEALERS[name]()
        secret = sealers.signed(sealer, Path(file), sealer.seal(Path(file), tensors))
        return Trial(0, [secret, checksums])

    return write


def unsealing(name: str, file: str) -> Callable[[Any, dict[str, str]], Trial]:
    from benchmarks.speed import sealers

    sealer = sealers.SEALERS[name]()

    def run(secret: Any, checksums: dict[str, str]) -> Trial:
        began = time.perf_counter()
        tensors = sealer.unseal(Path(file), secret)
        seconds = time.perf_counter() - began
        if sealers.checksums(tensors) != checksums:
            raise RuntimeError(f"{name} did not give back what it sealed.")
        return Trial(seconds)

    return run
