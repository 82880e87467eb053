"""Writing a model's sealed shard, and proving that it runs."""

import json
import secrets
from pathlib import Path

from transformers import PreTrainedConfig

from semiopen.formats.graph import GRAPH_ENTRY, LAYOUT_ENTRY
from semiopen.formats.manifest import SHARD_FILE
from semiopen.formats.shard import CONFIG_ENTRY, STEM_PREFIX, Seal, seal, unseal
from semiopen.formats.tensor_files import TensorSource, TensorSpec
from semiopen.vendor_sdk.onnx_graph import WITHOUT_ONNX
from semiopen.vendor_sdk.parity import check_split
from semiopen.vendor_sdk.progress import Progress
from semiopen.vendor_sdk.streaming import StreamedModel, refusing_failures


def seal_bottom(
    model: StreamedModel, depth: int, onnx: bool, folder: Path, progress: Progress
) -> tuple[Seal, list[str]]:
    """The seal, and the checkpoint's names for the stem, of which the shard holds a copy."""
    checkpoint = model.checkpoint
    with refusing_failures(checkpoint.config, "it does not run a layer at a time"):
        stem = model.stem_sources()
    weights = [
        TensorSource(tensor.spec.model_copy(update={"name": STEM_PREFIX + name}), tensor.read)
        for name, tensor in ((name, checkpoint.tensors[name]) for name in stem)
    ] + model.tensors_of(range(depth))
    package_id = secrets.token_hex(16)
    notes = {CONFIG_ENTRY: json.dumps(checkpoint.config_fields).encode()}
    if onnx:
        progress("Exporting the ONNX graph", 0, 1)
        notes |= _graph_entries(checkpoint.config, weights, depth)
    progress("Sealing", 0, 1)
    entries = [
        TensorSource.from_bytes(TensorSpec(name=name, dtype="U8", shape=[len(data)]), data)
        for name, data in notes.items()
    ]
    sealed = seal(folder / SHARD_FILE, entries + weights, package_id)
    # From the shard as written, so that this also proves that its key opens it.
    progress("Checking that split equals whole", 0, 1)
    unsealed = unseal(folder / SHARD_FILE, sealed)
    check_split(checkpoint, model.inventory.total_parameters, unsealed, depth)
    if onnx:
        from semiopen.vendor_sdk.onnx_graph.check import check_graph

        progress("Checking the graph against torch", 0, 1)
        with refusing_failures(checkpoint.config, "its ONNX graph does not run", WITHOUT_ONNX):
            check_graph(checkpoint.config, unsealed, depth)
    return sealed, stem


def _graph_entries(
    config: PreTrainedConfig, weights: list[TensorSource], depth: int
) -> dict[str, bytes]:
    from semiopen.vendor_sdk.onnx_graph.export import export_graph

    with refusing_failures(config, "it does not export to ONNX", WITHOUT_ONNX):
        graph, layout = export_graph(config, {each.spec.name: each.spec for each in weights}, depth)
    return {GRAPH_ENTRY: graph, LAYOUT_ENTRY: layout.to_bytes()}
