"""From `from_pretrained` to the first token, in a new process each time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed import models
from benchmarks.speed.harness import Bench, Series, Trial, Worker, require_same_answers
from benchmarks.speed.table import Result

_PROMPT_TOKENS = 16


def measure(bench: Bench) -> Iterator[Result]:
    contenders = {
        "semiopen": partial(_in_a_new_process, models.package(bench, 1), False),
        models.STOCK: partial(_in_a_new_process, models.source(bench), True),
    }
    # The median of three or more drops a first run that found the files cold.
    series = bench.alternate(contenders, seconds=55, warm_up=False)
    without = [
        Series(each.name, [replace(trial, **trial.answer) for trial in each.trials])
        for each in series
    ]
    require_same_answers(without)
    yield Result("First token, with imports", *series, "s", "the time", 1.5)
    yield Result("First token, after imports", *without, "s", "the time", 1.5)


def _in_a_new_process(path: Path, is_stock: bool) -> Trial:
    began = time.monotonic()  # One clock for all processes.
    with Worker(starting, path, is_stock) as worker:
        trial = worker()
    return replace(trial, value=trial.value - began)


def starting(path: str, is_stock: bool) -> Callable[[], Trial]:
    load = models.loader(is_stock)
    began = time.monotonic()
    model = load(path)
    tokens = models.generate(model, 1, _PROMPT_TOKENS, 1)
    ended = time.monotonic()

    # Holding the model keeps its enclave alive until the memory has been read.
    def report(_held: object = model) -> Trial:
        return Trial(ended, {"value": ended - began, "answer": tokens})

    return report
