"""Pack a tiny random model of each family, and hold it to the stock model's tokens.

One line is printed for each family. The status is 1 if any gives wrong tokens or crashes.
"""

import argparse
import os
import sys

from benchmarks.families import ROOT, results

SEALED_LAYERS = 2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, all of them")
    parser.add_argument("--onnx", action="store_true", help="also try the ONNX engine")
    parser.add_argument("--layers", type=int, default=SEALED_LAYERS, help="how many to seal")
    parser.add_argument("--missing", action="store_true", help="skip what has a saved result")
    parser.add_argument("--table", action="store_true", help="write the page; implies --missing")
    parser.add_argument("--verbose", action="store_true", help="show the traceback of a failure")
    arguments = parser.parse_args()
    if arguments.layers < 1:
        parser.error("--layers must be at least 1")
    if arguments.table and arguments.families:
        parser.error("--table is for every family, so name none")

    os.environ["HF_HUB_OFFLINE"] = "1"  # It is read when transformers is imported.
    from benchmarks.families import table, trial
    from benchmarks.families.catalogue import FAMILIES

    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)}")
    saved = ROOT / f"build/families-{arguments.layers}-sealed.json"
    engines = ("torch", "onnx") if arguments.onnx else ("torch",)
    asked = arguments.families or FAMILIES
    to_try = asked
    if arguments.missing or arguments.table:
        earlier = results.read(saved)
        to_try = [name for name in asked if name not in earlier or earlier[name].awaits(engines)]

    if to_try:
        trial.warm_up(engines)
    for family in to_try:
        result = trial.try_family(family, engines, arguments.layers, verbose=arguments.verbose)
        results.merge(saved, family, result)
        print(table.line(family, result), flush=True)

    found = {name: result for name, result in results.read(saved).items() if name in FAMILIES}
    if arguments.table:
        (ROOT / "docs/results/families.md").write_text(table.page(found, arguments.layers))
    print(table.summary({family: found[family] for family in asked}), file=sys.stderr)
    return int(any(found[family].is_fault for family in asked))


if __name__ == "__main__":
    sys.exit(main())
