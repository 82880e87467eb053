"""Measure each row beside its peer, and print the results as Markdown."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.speed import table
from benchmarks.speed.harness import ROOT, Bench

ROWS = (
    *("seal", "unseal", "select", "decode", "prefill", "half-sealed", "long-prefill"),
    *("first-token", "clients", "sequences", "vllm", "chat", "help"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--runs", type=int, help="in place of as many as fit a row's time")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared/data/general-1500.jsonl",
        help="the samples for select",
    )
    parser.add_argument(
        "--peer-samples", type=int, default=12, help="how many of them select's peer scores"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    if arguments.peer_samples < 1 or (arguments.runs is not None and arguments.runs < 1):
        parser.error("--runs and --peer-samples must be at least 1")

    results: list[table.Result] = []
    failed = []
    # Not in /tmp, which may be held in memory.
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "build") as folder:
        for name in [name for name in os.environ if name.startswith("SEMIOPEN_")]:
            del os.environ[name]
        os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
        bench = Bench(
            Path(folder), arguments.quick, arguments.runs, arguments.data, arguments.peer_samples
        )
        for name in arguments.rows or ROWS:
            row = importlib.import_module(f"benchmarks.speed.rows.{name.replace('-', '_')}")
            began = time.monotonic()
            try:
                results += row.measure(bench)
            except Exception:  # The other rows' minutes are still worth having.
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(table.markdown(results, arguments.quick))
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
