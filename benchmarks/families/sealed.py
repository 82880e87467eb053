"""Packing a checkpoint, and holding the package to the stock model's answers."""

import os
from pathlib import Path
from typing import Any

import torch

import semiopen
from benchmarks.families.results import REFUSED, SAME, WRONG, Outcome
from benchmarks.families.stock import answer
from semiopen.formats.files import sha256_file
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.shard import Seal, unseal
from semiopen.runtime.enclave.engines.choice import open_engine
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, open_for_use
from semiopen.vendor_sdk.sealing.parity import InProcessEnclave

# A random model may repeat one token whatever its layers do, so the logits must agree as well.
TOLERANCE = 1e-3


def compare(source: Path, expected: dict[str, Any], engine: str, layers: int) -> Outcome:
    """Only `pack` may refuse. A package that it wrote and that then fails is a crash."""
    os.environ.update(SEMIOPEN_HOME=str(source.parent / "home"), SEMIOPEN_ENGINE=engine)
    try:
        packed = semiopen.pack(source, source.parent / engine, layers=layers, onnx=engine == "onnx")
    except semiopen.SemiOpenError as error:
        return Outcome(REFUSED, error.message.replace(str(source), "The checkpoint"))
    model = _load(packed)
    for mode, stock in expected.items():
        ours = answer(model, mode)
        if ours["tokens"] != stock["tokens"]:
            return Outcome(WRONG, f"The {mode} tokens differ.")
        logits = torch.tensor(stock["logits"])
        gap = (torch.tensor(ours["logits"]) - logits).abs().max() / logits.abs().max()
        if not gap <= TOLERANCE:
            return Outcome(WRONG, f"The {mode} logits differ by {gap:.1e} of the largest.")
    return Outcome(SAME)


def _load(packed: semiopen.PackResult) -> Any:
    """The real loader and engine in one process, since an enclave is slow to start."""
    manifest, shard = packed.manifest, packed.output / SHARD_FILE
    key = semiopen.KeyStore()._keyring.seal(manifest.seal_id)[1]
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, key)
    engine = open_engine(unseal(shard, seal, sha256_file(shard)), packed.layers)
    package = open_for_use(packed.output, LoadOptions.read(), Hub())
    return semiopen.SemiOpenModel._load(package, InProcessEnclave(engine), {})[0]
