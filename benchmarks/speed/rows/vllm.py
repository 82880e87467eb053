"""Many requests at once to `vllm serve`: on the package, and on the plain model."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from benchmarks.speed import models, vllm_servers
from benchmarks.speed.harness import Bench, Series, Trial, peak_bytes
from benchmarks.speed.table import Result

_STOCK = "stock vLLM"
_SPIN_SECONDS = 1.5  # An idle vLLM goes on polling its queues for a second.


def measure(bench: Bench) -> Iterator[Result]:
    count, prompt_tokens, new_tokens = (3, 8, 4) if bench.quick else (16, 64, 64)
    contenders = {_STOCK: (models.source(bench), {})}
    contenders |= {name: (models.package(bench, 1), each) for name, each in models.ENGINES.items()}
    options = {"enforce_eager": True} if bench.quick else {}
    with ExitStack() as stack:
        runs = {}
        for name, (model, settings) in contenders.items():
            server = stack.enter_context(vllm_servers.starting(bench, model, settings, **options))
            runs[name] = _requesting(server.ready(), count, prompt_tokens, new_tokens)
        stock, *sealed = bench.alternate(runs, seconds=240)
    for ours in sealed:
        work = f"vLLM, {count} requests at once, {ours.name}"
        note = _agreement(ours, stock)
        yield Result(work, ours, stock, "tokens/s", "the rate", 0.92, note)
        yield Result(f"{work}: first token", _waits(ours), _waits(stock), "s", "the time", 1.15)


def _requesting(
    server: Any, count: int, prompt_tokens: int, new_tokens: int
) -> Callable[[], Trial]:
    rounds = itertools.count()

    def request(ids: list[int]) -> tuple[float, list[int]]:
        sent, first, tokens = time.perf_counter(), 0.0, []
        for chunk in server.client.completions.create(
            model="model",
            prompt=ids,
            max_tokens=new_tokens,
            temperature=0,
            stream=True,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        ):
            first = first or time.perf_counter()
            tokens += chunk.choices[0].token_ids
        return first - sent, tokens

    def run() -> Trial:
        draw = random.Random(next(rounds))  # New prompts in each round, so that no cache has them.
        prompts = [draw.choices(range(100, 40_000), k=prompt_tokens) for _ in range(count)]
        time.sleep(_SPIN_SECONDS)
        began = time.perf_counter()
        with ThreadPoolExecutor(count) as users:
            waits, texts = zip(*users.map(request, prompts), strict=True)
        rate = sum(map(len, texts)) / (time.perf_counter() - began)
        return Trial(rate, (statistics.mean(waits), texts), peak_bytes(server.process.pid))

    return run


def _waits(series: Series) -> Series:
    return Series(series.name, [replace(each, value=each.answer[0]) for each in series.trials])


def _agreement(ours: Series, stock: Series) -> str:
    """vLLM's own rounding depends on the batch, which turns a close choice now and then."""
    one, other = ([t for trial in each.trials for t in trial.answer[1]] for each in (ours, stock))
    same = sum(a == b for a, b in zip(one, other, strict=True))
    if same < 0.95 * len(one):
        raise RuntimeError(f"{ours.name} gave the stock tokens in {same} of {len(one)} requests.")
    return f"{same} of {len(one)} requests got the very tokens that the stock server gave."
