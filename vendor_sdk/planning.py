"""What packing a model will take, from its config and its files' sizes alone."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.vendor_sdk.inventory import count_parameters
from semiopen.vendor_sdk.sources.checkpoint import SourceModel, find_model
from semiopen.vendor_sdk.streaming import build_skeleton

_LIBRARY_BYTES = 500 << 20  # torch and transformers, once imported.
_SOLID_STATE_BYTES = 800 << 20


@dataclass(frozen=True)
class PackPlan:
    """Sizes are in bytes. Those of memory are estimates."""

    output: Path
    layout: str
    layers: int  # The depth that the figures assume.
    total_layers: int
    parameters: int
    weight_bytes: int
    download_bytes: int
    sealed_bytes: int
    package_bytes: int
    free_bytes: int
    pack_memory_bytes: int
    solid_memory_bytes: int


def output_folder(source: StrPath, output: StrPath | None) -> Path:
    return user_path(output or f"{user_path(source).resolve().name}-semiopen").resolve()


def plan_pack(
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int = 1,
    trust_remote_code: bool = False,
    **hub_options: Any,
) -> PackPlan:
    """What `pack` would need. Fetches no weights, and raises if the disk is too small."""
    with find_model(source, hub_options, trust_remote_code) as model:
        return make_plan(model, output_folder(source, output), layers)


def make_plan(model: SourceModel, output: Path, layers: int) -> PackPlan:
    skeleton = build_skeleton(model.config, torch.float32, "cpu")
    counts, total_layers = count_parameters(skeleton), len(skeleton.stack.layers)
    if not 1 <= layers < total_layers:
        raise SemiOpenError(
            f"The model has {total_layers} layers, so layers must be from 1 to {total_layers - 1}."
        )
    parameters = sum(counts.values())
    value_bytes = model.weight_bytes / parameters
    stem = skeleton.model.get_input_embeddings().weight.numel()
    sealed = stem + sum(counts[index] for index in range(layers))
    ends, layer = counts[None], max(counts[index] for index in range(total_layers))
    package_bytes = model.weight_bytes + int(stem * value_bytes)
    free_bytes = check_disk(model, output, package_bytes)
    return PackPlan(
        output=output,
        layout=model.layout,
        layers=layers,
        total_layers=total_layers,
        parameters=parameters,
        weight_bytes=model.weight_bytes,
        download_bytes=model.download_bytes,
        sealed_bytes=int(sealed * value_bytes),
        package_bytes=package_bytes,
        free_bytes=free_bytes,
        pack_memory_bytes=_LIBRARY_BYTES + int((sealed + ends + layer + stem) * value_bytes),
        solid_memory_bytes=_LIBRARY_BYTES
        + max(
            _SOLID_STATE_BYTES + 4 * max(ends, layer), 4 * (ends + layer) + int(stem * value_bytes)
        ),
    )


def check_disk(model: SourceModel, output: Path, package_bytes: int) -> int:
    """Raise unless the download and the package both fit. Returns the room at `output`."""
    place = next(path for path in (output, *output.parents) if path.exists())
    needs: Counter[int] = Counter()
    for folder, size in ((model.location.folder, model.download_bytes), (place, package_bytes)):
        device, free = folder.stat().st_dev, shutil.disk_usage(folder).free
        needs[device] += size
        if needs[device] > free:
            raise SemiOpenError(
                f"The disk of {folder} has {free / 1e9:.2f} GB free, "
                f"and {needs[device] / 1e9:.2f} GB are needed.",
                "Free some, or move the output (-o) or the hub's cache (HF_HOME) to another disk.",
            )
    return free
