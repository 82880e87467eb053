"""`select` against every sample through a whole model, and against itself without the table."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.speed import models
from benchmarks.speed.harness import Bench, Series, Trial, Worker, require_same_answers
from benchmarks.speed.table import Result

_MAX_TOKENS = 512


def measure(bench: Bench) -> Iterator[Result]:
    if not bench.data.is_file():
        raise RuntimeError(f"There is no {bench.data}. Name a file of samples with --data.")
    source, data = models.source(bench), bench.data.absolute()
    subset = 2 if bench.quick else bench.peer_samples
    with Worker(selecting, source, data) as ours, Worker(scoring_all, source, data) as peer:
        peer.ready()
        depths, solid = [], Series("SOLID alone")

        def run_ours() -> Trial:  # The first round starts with this one.
            trial = ours()
            depths.append(trial.answer["layers"])
            solid.trials.append(Trial(trial.answer.pop("solid_seconds"), None, trial.peak_bytes))
            return trial

        mine, theirs = bench.alternate(
            {"semiopen": run_ours, "every sample": lambda: peer(depths[0], subset)},
            seconds=120,
            at_least=1,
            warm_up=False,
        )
    require_same_answers([mine])
    chosen, plain = mine.trials[0].answer, theirs.trials[0].answer
    note = (
        f"depth {chosen['layers']} after {chosen['samples']} samples. The peer scored "
        f"{plain['samples']:,} of {plain['of']:,} samples, {plain['share']:.2%} of the tokens, in "
        f"{plain['seconds']:.0f} s, and on those chose "
        + (f"depth {plain['layers']}." if plain["layers"] else "**a greater depth**.")
    )
    if plain["samples"] < plain["of"]:
        theirs.name += ", extrapolated"
    yield Result(f"`select` on {data.name}", mine, theirs, "s", "faster", 25, note)
    yield Result("`select` with the table's score", mine, solid, "s", "the time", 1.5)


def selecting(source: str, data: str) -> Callable[[], Trial]:
    from semiopen import select

    models.loader(is_stock=True)  # The same imports as the peer's, outside the timing.

    def run() -> Trial:
        began, table_began = time.perf_counter(), []

        def progress(step: str, *_: int) -> None:
            if "table" in step:
                table_began.append(time.perf_counter() - began)

        result = select(source, data=data, device="cpu", progress=progress)
        seconds = time.perf_counter() - began
        if result.layers is None:
            raise RuntimeError("No depth qualifies on this data.")
        answer = {"layers": result.layers, "samples": result.samples_used}
        return Trial(seconds, answer | {"solid_seconds": table_began[0]})

    return run


def scoring_all(source: str, data: str) -> Callable[[int, int], Trial]:
    import torch
    from transformers import AutoTokenizer

    from semiopen.vendor_sdk.samples import read_samples
    from semiopen.vendor_sdk.solid.scoring import SEEDS
    from semiopen.vendor_sdk.solid.selection import DEFAULT_EPSILON

    load = models.loader(is_stock=True)
    encoded = AutoTokenizer.from_pretrained(source)(read_samples([data]), verbose=False).input_ids
    samples = sorted((ids[:_MAX_TOKENS] for ids in encoded if len(ids) > 1), key=len)

    @torch.inference_mode()
    def run(deepest: int, count: int) -> Trial:
        count = min(count, len(samples))
        # Evenly spaced by length, so that they cost what the whole file does.
        subset = [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]
        began, scoring, dd = time.perf_counter(), 0.0, {}
        for depth in (None, *range(1, deepest + 1)):
            by_seed = []
            for seed in SEEDS:
                model = _randomised(load(source), depth, seed)
                scoring -= time.perf_counter()
                by_seed.append(_mean_loss(model, subset))
                scoring += time.perf_counter()
                del model
            dd[depth] = statistics.mean(by_seed)
        seconds, threshold = time.perf_counter() - began, (1 - DEFAULT_EPSILON) * dd.pop(None)
        share = sum(map(len, subset)) / sum(map(len, samples))
        scale = min(len(samples) / count, 1 / share)  # Whichever flatters the peer.
        answer = {
            "layers": next((depth for depth, value in dd.items() if value >= threshold), None),
            "samples": count,
            "of": len(samples),
            "share": share,
            "seconds": seconds,
        }
        return Trial(seconds + scoring * (scale - 1), answer)

    return run


def _randomised(model: Any, depth: int | None, seed: int) -> Any:
    """With `select`'s own draws, so that both estimate the same DD. Depth None is all of it."""
    from semiopen.vendor_sdk.solid.random_weights import draw

    bottom = tuple(f"model.layers.{index}." for index in range(depth or 0))
    for name, parameter in model.named_parameters():
        if depth is None or name.startswith(bottom):
            parameter.data = draw(name, parameter.shape, seed)
    return model


def _mean_loss(model: Any, samples: list[list[int]]) -> float:
    import torch

    total = 0.0
    for sample in samples:
        ids = torch.tensor([sample])
        total += model(ids, labels=ids, use_cache=False).loss.item() * (len(sample) - 1)
    return total / sum(len(sample) - 1 for sample in samples)
