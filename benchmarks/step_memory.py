"""The memory that a call to the enclave takes, beside the estimate by which it is admitted.

    python benchmarks/step_memory.py PACKAGE [--engine torch] [ROWSxTOKENS[+PAST]]...

The package must be this home's own, and for the ONNX engine packed with --onnx. Linux only.
"""

import argparse
import ctypes
import os
import re
import time
from pathlib import Path

import numpy as np

from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.shard import Seal, unseal
from semiopen.formats.package.signed import open_package
from semiopen.formats.wire.frames import Past, Tokens
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.enclave.engines.choice import open_engine
from semiopen.runtime.enclave.serving.session import Resources, Session
from semiopen.vendor_sdk.home.home import Home

CALLS = ["1x256", "1x2048", "1x8192", "8x512", "64x64", "16x1+2048", "4x256+2048"]


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(resources: Resources, call: str) -> None:
    rows, length, past_length = (
        int(n or 0) for n in re.match(r"(\d+)x(\d+)\+?(\d*)", call).groups()
    )
    session, past = Session(resources), None
    if past_length:
        prompt = Tokens(np.ones((1, past_length), np.int32), None, None)
        step, body = make_step(prompt, "float32", None, True, [])
        with session.step(step, bytearray(body)) as (_, state):
            past = Past(state=state, rows=[0] * rows, length=past_length)
    tokens = Tokens(np.ones((rows, length), np.int32), None, None)
    step, body = make_step(tokens, "float32", past, True, [])
    piece = session._largest_piece(step, tokens)
    estimate = resources.engine.memory_needed(step, piece)
    ctypes.CDLL(None).malloc_trim(0)  # Or this call would reuse what the last one freed, unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before, began = resident("VmRSS"), time.monotonic()
    with session.step(step, bytearray(body)):
        peak = resident("VmHWM") - before
    session.close()
    cells = (call, f"{peak >> 20:,}", f"{estimate >> 20:,}", f"{peak / estimate:.2f}")
    print("|", " | ".join(cells), f"| {time.monotonic() - began:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("calls", nargs="*", default=CALLS)
    parser.add_argument("--engine", choices=["onnx", "torch"], default="onnx")
    given = parser.parse_intermixed_args()
    os.environ["SEMIOPEN_ENGINE"] = given.engine
    package = open_package(given.package)
    manifest, key = package.manifest, Home().keyring.seal(package.manifest.seal_id)[1]
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, key)
    unsealed = unseal(given.package / SHARD_FILE, seal, package.digests[SHARD_FILE])
    resources = Resources(open_engine(unsealed, manifest.sealed_layers))
    resources.cache_bytes_per_row("float32", 1)  # The first call also readies the weights.
    print("| Call | Peak MiB | Estimate | Ratio | Seconds |\n|---|---|---|---|---|")
    for call in given.calls:
        measure(resources, call)


if __name__ == "__main__":
    main()
