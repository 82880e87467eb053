"""From a long prompt to its first token."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.speed import models
from benchmarks.speed.harness import Bench, Trial, require_same_answers
from benchmarks.speed.table import Result


def measure(bench: Bench, layers: int = 1, target: float = 1.05) -> Iterator[Result]:
    length = 32 if bench.quick else 512
    with models.loaded(bench, prefilling, layers) as workers:
        contenders = {name: partial(worker, length) for name, worker in workers.items()}
        stock, *engines = bench.alternate(contenders, seconds=25)
    require_same_answers([stock, *engines])
    for ours in engines:
        work = f"Prefill {length} tokens, {models.sealed_words(layers)}{ours.name}"
        yield Result(work, ours, stock, "ms", "the time", target)


def prefilling(path: str, is_stock: bool) -> Callable[[int], Trial]:
    model = models.loader(is_stock)(path)

    def run(length: int) -> Trial:
        began = time.perf_counter()
        tokens = models.generate(model, 1, length, 1)
        return Trial(time.perf_counter() - began, tokens)

    return run
