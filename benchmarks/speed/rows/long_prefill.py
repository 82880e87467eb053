"""The two engines on a long prompt. The open layers do not run, as they would hide a difference."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from benchmarks.speed import models
from benchmarks.speed.harness import Bench, Trial
from benchmarks.speed.table import Result


class _Answered(Exception):
    pass


def measure(bench: Bench) -> Iterator[Result]:
    length, layers = 300 if bench.quick else 4096, models.half_of_the_layers(bench)
    with models.loaded(bench, prefilling_the_bottom, layers) as workers:
        expected = workers[models.STOCK](length, layers).answer
        contenders = {name: partial(workers[name], length, layers) for name in models.ENGINES}
        onnx, torch = bench.alternate(contenders, seconds=60)
    for each in (onnx, torch):
        gap = max(math.dist(trial.answer, expected) for trial in each.trials)
        if not gap <= 1e-3 * math.hypot(*expected):
            raise RuntimeError(f"{each.name} did not compute what {models.STOCK} did.")
    work = f"Prefill {length:,} tokens through {layers} sealed layers, {onnx.name}"
    yield Result(work, onnx, torch, "s", "the time", 1.3)


def prefilling_the_bottom(path: str, is_stock: bool) -> Callable[[int, int], Trial]:
    model = models.loader(is_stock)(path)

    def run(length: int, layers: int) -> Trial:
        last_state = []

        def stop(_: Any, __: Any, output: Any) -> None:
            last_state.extend(output[0, -1].tolist())
            raise _Answered

        began = time.perf_counter()
        with model.model.layers[layers - 1].register_forward_hook(stop), suppress(_Answered):
            models.generate(model, 1, length, 1)
        return Trial(time.perf_counter() - began, last_state)

    return run
