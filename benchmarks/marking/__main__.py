"""Print a line of JSON for each row of docs/results/marking.md. Rows that are done are kept."""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import semiopen
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.marking import marking, tracing

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from benchmarks.marking import cases
from benchmarks.marking.bench import BASE, MODEL, Bench, fetched

CUSTOMERS, COLLUDERS = 100, 8


def enrol(bench, count):
    """Only the first few get copies. The others' records are just those that `mark` would store."""
    for number in range(COLLUDERS):
        bench.copy(number)
    keyring = Home().keyring
    record = next(iter(keyring.catalog().marks.values()))
    marks = {
        f"{n:032x}": record.model_copy(update={"customer": f"customer-{n}"})
        for n in range(COLLUDERS, count)
    }
    keyring.merge(StoreContents(catalog=Catalog(marks=marks)))


def traced(bench, suspect, sources, **options):
    with mock.patch.object(tracing, "_verdict", wraps=tracing._verdict) as verdict:
        began = time.process_time()
        found = semiopen.trace(suspect, bench.package, **options)
    scores, names = verdict.call_args.args
    guilty = {f"customer-{number}" for number in range(sources)}
    named = {match.customer for match in found.matches}
    others = [z for pattern, z in scores.items() if names[pattern] not in guilty]
    return {
        "customers": found.customers,
        "sources named": f"{len(named & guilty)} of {sources}",
        "others named": len(named - guilty),
        "least z of a source": min((scores[p] for p in scores if names[p] in guilty), default=None),
        "most z of another": max(others),
        "deviation of the others' z": statistics.pstdev(others),
        "descends": found.descends,
        "distance": found.distance,
        "layers": len(found.layers),
        "CPU seconds": time.process_time() - began,
    }


def leak(case, with_quality, bench, scratch, **options):
    sources, make, write = case
    torch.manual_seed(0)
    if make.__module__ == cases.training.__name__:  # Too slow to make twice.
        if not (path := bench.folder / "leaks" / make.__name__).exists():
            bench.save(make(bench), path)
        return traced(bench, path, sources)
    weights = {name: each.bfloat16().float() for name, each in make(bench).items()}
    quality = bench.quality(bench.model(weights)) if with_quality else {}
    path = write(bench, weights, scratch) if write else bench.save(weights, scratch / "leak")
    return traced(bench, path, sources, **options) | quality


def quality(bench, scratch):
    return {
        "unmarked": bench.quality(bench.model(bench.weights())),
        "marked": bench.quality(bench.model(bench.marked(0))),
        "computed in bf16": bench.quality(bench.model(bench.weights(), torch.bfloat16)),
    }


def quality_of_base(bench, scratch):
    return quality(Bench(scratch, bench.data, BASE), scratch)


def sweep(spacing, bench, scratch):
    with mock.patch.object(marking, "_spacing", return_value=spacing):
        enrol(other := Bench(scratch, bench.data, MODEL), CUSTOMERS)
    found = bench.quality(bench.model(other.marked(0)))
    for name in ("NF4", "Q4_K_M", "mean of 8", "mean of 8, NF4"):
        found[name] = leak(cases.LEAKS[name], False, other, Path(tempfile.mkdtemp(dir=scratch)))
    return found


def unused_keys(bench, scratch):
    os.environ["SEMIOPEN_HOME"] = str(shutil.copytree(bench.folder / "home", scratch / "home"))
    enrol(bench, 1001)
    return leak(cases.LEAKS["NF4"], False, bench, scratch)


def descent(bench, scratch):
    """The sibling has a change of its own from the base, as large as the vendor's."""
    base, plain = fetched(BASE), bench.weights()
    sibling = {name: w + (plain[name] - w).flip(0) for name, w in bench.weights(base).items()}
    return {
        "NF4": leak(cases.LEAKS["the unmarked model, NF4"], False, bench, scratch, base=base),
        "sibling": traced(bench, bench.save(sibling, scratch / "sibling"), 0, base=base),
    }


def speed(bench, scratch):
    """In turn, both as commands and as calls, whose times have no imports in them."""

    def command(name, output, **more):
        flags = [f"--{key}={value}" for key, value in more.items()]
        words = [sys.executable, "-m", "semiopen", name, bench.package, "-o", output, *flags]
        subprocess.run(words, check=True, capture_output=True)

    def call(name, output, **more):
        getattr(semiopen, name)(bench.package, output, **more)

    def medians(run):
        seconds = {"rekey": [], "mark": []}
        for _ in range(7):
            for name, more in (("rekey", {}), ("mark", {"customer": "customer-0"})):
                began = time.perf_counter()
                run(name, scratch / name, **more)
                seconds[name].append(time.perf_counter() - began)
                shutil.rmtree(scratch / name)
        found = {name: statistics.median(each) for name, each in seconds.items()}
        return found | {"ratio": found["mark"] / found["rekey"]}

    return {run.__name__: medians(run) for run in (command, call)}


ROWS = {
    "quality": quality,
    **{name: functools.partial(leak, case, False) for name, case in cases.LEAKS.items()},
    "1,000 unused keys": unused_keys,
    **{name: functools.partial(leak, case, True) for name, case in cases.ATTACKS.items()},
    **{f"one carrier in {n}": functools.partial(sweep, n) for n in (16, 128, 256)},
    "descent": descent,
    "quality of the base": quality_of_base,
    "speed": speed,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.marking", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the copies and results, about 8 GB")
    parser.add_argument("data", type=Path, help="with gsm8k, self-instruct and wikitext-2 in it")
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {'; '.join(ROWS)}".replace("%", "%%")
    )
    given = parser.parse_args()
    bench = Bench(given.folder.absolute(), given.data)
    enrol(bench, CUSTOMERS)
    for name in given.rows or ROWS:
        if not (path := bench.folder / f"{name}.json").exists():
            with (
                tempfile.TemporaryDirectory(dir=bench.folder) as scratch,
                mock.patch.dict(os.environ),
            ):
                path.write_text(json.dumps({name: ROWS[name](bench, Path(scratch))}))
        print(path.read_text(), flush=True)


main()
