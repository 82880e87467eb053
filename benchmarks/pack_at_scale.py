"""`pack` on a random checkpoint of Llama-2-7B's shape: its time, its memory and whether it loads.

python benchmarks/pack_at_scale.py SCRATCH_FOLDER [--data FILE] [STEP]...

Needs 45 GB of disk, which it frees again. The steps are speed, layers, solid, meta, table and
generate; with none named it runs them all. SOLID scores the default data unless given a file.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_llama import memorise, write_meta_layout, write_safetensors

STEPS = ("speed", "layers", "solid", "meta", "table", "generate")
SCORED_TOKENS = 256
NEEDED_BYTES = 45 * 10**9
GENERATE = """
import sys, torch, semiopen
model = semiopen.SemiOpenModel.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor([[1, 50, 60]]), max_new_tokens=4, min_new_tokens=4).tolist())
"""


def apart(function, *arguments) -> None:
    """In another process, since a child's peak memory starts from its parent's."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed")


def measure(*command: object) -> tuple[float, float, str]:
    """Seconds, peak resident GiB and output."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True
    )
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, output


def pack(source: Path, *options: object) -> tuple[float, float, int]:
    output = source.parent / "package"
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    command = ("-m", "semiopen", "pack", source, "-o", output, "--json", "--allow-fewer-layers")
    seconds, gib, text = measure(*command, *options)
    return seconds, gib, json.loads(text)["layers"]


def copy_and_hash(source: Path) -> float:
    """Synced to the disk, as a package is."""
    shutil.rmtree(source.parent / "package", ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    copy = shutil.copytree(source, source.parent / "package")
    for path in copy.iterdir():
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())
    return time.perf_counter() - start


def report(text: str) -> None:
    print(text, flush=True)


def run(folder: Path, steps: list[str], solid_options: list[str]) -> None:
    source = folder / "7b"
    apart(write_safetensors, source, 32)
    if "speed" in steps:
        pairs = [(copy_and_hash(source), pack(source, "--layers", 1)[0]) for _ in range(3)]
        copying, packing = (statistics.median(column) for column in zip(*pairs, strict=True))
        shown = ", ".join(f"{theirs:.1f} and {ours:.1f}" for theirs, ours in pairs)
        report(f"copy and hash, and pack --layers 1: {shown} s; ratio {packing / copying:.2f}")
    if "layers" in steps:
        apart(write_safetensors, folder / "shallow", 3)
        few, many = (pack(each, "--layers", 1)[1] for each in (folder / "shallow", source))
        report(f"peak at 3 and 32 layers: {few:.2f} and {many:.2f} GiB; ratio {many / few:.2f}")
        shutil.rmtree(folder / "shallow")
    if "meta" in steps:
        apart(write_meta_layout, source, folder / "meta")
    for step, each in (("meta", folder / "meta"), ("solid", source)):
        if step in steps:
            seconds, gib, layers = pack(each, "--epsilon", 0.05, *solid_options)
            report(f"{each.name}: sealed {layers} in {seconds:.0f} s; peak {gib:.2f} GiB")
    if "table" in steps:
        apart(memorise, source, folder / "held-out.jsonl", SCORED_TOKENS)
        seconds, gib, layers = pack(
            source,
            *("--max-recovery", 0.5, "--attack", "table", "--queries", "64k", "--ignore-packed"),
            *("--eval", folder / "held-out.jsonl", "--eval-tokens", SCORED_TOKENS),
        )
        report(f"by the table: sealed {layers} in {seconds:.0f} s; peak {gib:.2f} GiB")
    if "generate" in steps:
        if not (folder / "package/model.sig").exists():
            pack(source, "--layers", 1)
        seconds, _, tokens = measure("-c", GENERATE, folder / "package")
        report(f"loaded and generated {tokens.strip()} in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--data")
    parser.add_argument("steps", nargs="*")
    arguments = parser.parse_intermixed_args()
    if not set(arguments.steps) <= set(STEPS):
        parser.error("unknown step")
    if shutil.disk_usage(arguments.scratch).free < NEEDED_BYTES:
        sys.exit(f"{arguments.scratch} has less than {NEEDED_BYTES // 10**9} GB free.")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
        options = ["--data", arguments.data] if arguments.data else []
        run(Path(folder), arguments.steps or list(STEPS), options)


if __name__ == "__main__":
    main()
