"""Decoding and prefill, with half of the model's layers in the enclave."""

from collections.abc import Iterator

from benchmarks.speed import models
from benchmarks.speed.harness import Bench
from benchmarks.speed.rows import decode, prefill
from benchmarks.speed.table import Result


def measure(bench: Bench) -> Iterator[Result]:
    for row in (decode, prefill):
        yield from row.measure(bench, models.half_of_the_layers(bench), target=1.15)
