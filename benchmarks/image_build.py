"""Time `semiopen enclave image` with its inputs at hand, and weigh what it builds.

python benchmarks/image_build.py [--engine onnx|torch] [--inputs DIR] [--runs N]

A first build, which is not timed, fetches the inputs unless they are given.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import semiopen

# For the ONNX engine.
TARGET_SECONDS, TARGET_MEGABYTES = 60, 60


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--engine", choices=["onnx", "torch"], default="onnx")
    parser.add_argument("--inputs")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SEMIOPEN_HOME"] = str(folder / "home")
        semiopen.KeyStore().create()
        first = semiopen.build_image(folder / "first", engine=given.engine, inputs=given.inputs)
        command = [sys.executable, "-m", "semiopen", "enclave", "image", "--json", "--overwrite"]
        command += ["-o", folder / "again", "--inputs", first.output]
        seconds, busy = [], []
        for _ in range(given.runs):
            start, used = time.perf_counter(), cpu_seconds()
            ended = subprocess.run(command, capture_output=True, text=True)
            seconds.append(time.perf_counter() - start)
            busy.append(cpu_seconds() - used)
            if ended.returncode or json.loads(ended.stdout)["files"] != first.files:
                sys.exit(f"A rebuild failed, or gave other bytes.\n{ended.stderr}")
        initrd = (first.output / "initrd").stat().st_size / 1e6
        unpacked = json.loads((first.output / "image.json").read_text())["unpacked_bytes"] / 1e6
        whole = sum(path.stat().st_size for path in first.output.rglob("*")) / 1e6

    median = statistics.median(seconds)
    print(
        f"Built in {median:.1f} s, the median of {given.runs} "
        f"(from {min(seconds):.1f} to {max(seconds):.1f}), "
        f"with {statistics.median(busy):.1f} s of CPU. Every build gave the same bytes."
    )
    print(f"Initrd: {initrd:.1f} MB, or {unpacked:.0f} MB in the VM. Folder: {whole:.0f} MB.")
    if given.engine == "onnx":
        for value, target, unit in (
            (median, TARGET_SECONDS, "s"),
            (initrd, TARGET_MEGABYTES, "MB"),
        ):
            print(f"Target of under {target} {unit}: {'met' if value < target else 'MISSED'}.")


if __name__ == "__main__":
    main()
