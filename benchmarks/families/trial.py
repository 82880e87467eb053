"""One family, from its config to a verdict for each engine."""

import contextlib
import gc
import importlib
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.families import sealed, stock
from benchmarks.families.catalogue import kind_of
from benchmarks.families.isolation import StepFailed, in_fork
from benchmarks.families.results import CRASHED, SAME, Outcome, Result
from benchmarks.families.settings import WHY_UNBUILT


def warm_up(engines: Sequence[str]) -> None:
    """Import here, once, what every fork would otherwise import for itself."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        sealed.compare(source, stock.build("llama", source), "torch", layers=1)
    if "onnx" in engines:
        importlib.import_module("semiopen.vendor_sdk.sealing.graph.export")
    gc.freeze()


def try_family(family: str, engines: Sequence[str], layers: int, *, verbose: bool) -> Result:
    """An engine is tried only if those before it gave the stock tokens."""
    result, run = Result(kind_of(family)), partial(in_fork, verbose=verbose)
    with contextlib.suppress(Exception):  # The first fork then meets the error, and reports it.
        stock.import_model(family)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        try:
            expected = run(lambda: stock.build(family, source))
        except StepFailed as failure:
            result.unbuilt = WHY_UNBUILT.get(family, str(failure))
            return result
        result.stock_lacks = [mode for mode in stock.MODES if mode not in expected]
        for engine in engines:
            compare = partial(sealed.compare, source, expected, engine, layers)
            try:
                result.outcomes[engine] = Outcome(**run(lambda step=compare: asdict(step())))
            except StepFailed as failure:
                result.outcomes[engine] = Outcome(CRASHED, str(failure))
            if result.verdict(engine) != SAME:
                break
    return result
