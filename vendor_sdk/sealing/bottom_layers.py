"""Writing a model's sealed shard, and proving that it runs."""

import json
import secrets
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from semiopen.formats.files import sha256_file
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.onnx_layout import GRAPH_ENTRY, LAYOUT_ENTRY
from semiopen.formats.package.shard import (
    CONFIG_ENTRY,
    STEM_PREFIX,
    Seal,
    authenticate,
    seal,
    unseal,
)
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec
from semiopen.runtime.architecture.stack import unsupported
from semiopen.vendor_sdk.jobs.progress import Progress
from semiopen.vendor_sdk.sealing.graph.extra import WITHOUT_ONNX
from semiopen.vendor_sdk.sealing.parity import check_split
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel


def seal_bottom(
    model: StreamedModel, depth: int, onnx: bool, folder: Path, progress: Progress
) -> tuple[Seal, str, list[str]]:
    """The seal, its file's digest, and the checkpoint's names for the stem that it copies."""
    checkpoint = model.checkpoint
    stem, weights = _bottom(model, depth)
    package_id = secrets.token_hex(16)
    notes = _config_entry(checkpoint)
    if onnx:
        progress("Exporting the ONNX graph", 0, 1)
        notes |= _graph_entries(checkpoint.config, weights, depth)
    progress("Sealing", 0, 1)
    shard, entries = folder / SHARD_FILE, _as_tensors(notes) + weights
    sealed = seal(shard, entries, package_id)
    sha256 = sha256_file(shard)
    progress("Checking that split equals whole", 0, 1)
    # The shard decrypts to these very bytes, so a check of them is a check of the shard.
    authenticate(shard, sealed, sha256, entries)
    check_split(checkpoint, model.inventory.total_parameters, entries, depth)
    if onnx:
        from semiopen.vendor_sdk.sealing.graph.check import check_graph

        progress("Checking the graph against torch", 0, 1)
        with refusing_failures(checkpoint.config, "its ONNX graph does not run", WITHOUT_ONNX):
            check_graph(checkpoint.config, entries, lambda: unseal(shard, sealed, sha256), depth)
    return sealed, sha256, stem


def check_sealable(checkpoint: Checkpoint) -> None:
    """Refuse a model that `pack` would refuse at any depth, by the same proof. Writes nothing.

    Its config has passed `require_sealable`, which comes before any weights are fetched.
    """
    model = StreamedModel(checkpoint, dtype=checkpoint.config.dtype or torch.float32)
    entries = _as_tensors(_config_entry(checkpoint)) + _bottom(model, 1)[1]
    check_split(checkpoint, model.inventory.total_parameters, entries, 1)


def _bottom(model: StreamedModel, depth: int) -> tuple[list[str], list[TensorSource]]:
    """The checkpoint's names for the stem, and every weight that the shard holds."""
    checkpoint, skeleton = model.checkpoint, model.skeleton
    with refusing_failures(checkpoint.config, "it does not run a layer at a time"):
        stem = model.stem_sources()
    for name in stem:  # The client holds its own copy of each to the signed bytes.
        spec, slot = checkpoint.tensors[name].spec, skeleton.slots[str(skeleton.keys.target(name))]
        if spec.shape != list(slot.shape) or spec.dtype.startswith("F8"):
            reason = f"{name} runs below the first layer, and is stored quantised or in parts"
            raise unsupported(checkpoint.config.model_type, reason)
    copies = [checkpoint.tensors[name].renamed(STEM_PREFIX + name) for name in stem]
    return stem, copies + model.tensors_of(range(depth))


def _config_entry(checkpoint: Checkpoint) -> dict[str, bytes]:
    return {CONFIG_ENTRY: json.dumps(checkpoint.config_fields).encode()}


def _as_tensors(notes: dict[str, bytes]) -> list[TensorSource]:
    return [
        TensorSource.from_bytes(TensorSpec(name=name, dtype="U8", shape=[len(data)]), data)
        for name, data in notes.items()
    ]


def _graph_entries(
    config: PreTrainedConfig, weights: list[TensorSource], depth: int
) -> dict[str, bytes]:
    from semiopen.vendor_sdk.sealing.graph.export import export_graph

    with refusing_failures(config, "it does not export to ONNX", WITHOUT_ONNX):
        graph, layout = export_graph(config, {each.spec.name: each.spec for each in weights}, depth)
    return {GRAPH_ENTRY: graph, LAYOUT_ENTRY: layout.to_bytes()}
