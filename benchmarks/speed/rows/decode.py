"""The time of one decoding step in `generate`, at batch 1 and 8."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.speed import models
from benchmarks.speed.harness import Bench, Trial, require_same_answers
from benchmarks.speed.table import Result

_PROMPT_TOKENS = 16


def measure(bench: Bench, layers: int = 1, target: float = 1.05) -> Iterator[Result]:
    steps = 2 if bench.quick else 16
    with models.loaded(bench, decoding, layers) as workers:
        for batch in (1, 8):
            contenders = {name: partial(worker, batch, steps) for name, worker in workers.items()}
            stock, *engines = bench.alternate(contenders, seconds=30)
            require_same_answers([stock, *engines])
            for ours in engines:
                work = f"Decode a step at batch {batch}, {models.sealed_words(layers)}{ours.name}"
                yield Result(work, ours, stock, "ms", "the time", target)


def decoding(path: str, is_stock: bool) -> Callable[[int, int], Trial]:
    import torch

    model = models.loader(is_stock)(path)

    def run(batch: int, steps: int) -> Trial:
        times = []

        def note_the_time(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.zeros(len(ids), dtype=torch.bool)

        tokens = models.generate(
            model, batch, _PROMPT_TOKENS, steps + 1, stopping_criteria=[note_the_time]
        )
        return Trial((times[steps] - times[0]) / steps, tokens)

    return run
