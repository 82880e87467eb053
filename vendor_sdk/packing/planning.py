"""What packing a model will take, worked out before any weights are fetched."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import torch

from semiopen.formats.arguments import as_list
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.file_kinds import has_tokenizer
from semiopen.runtime.architecture.quantisation import quantisation_method
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.vendor_sdk.packing.selecting import warn_of_base
from semiopen.vendor_sdk.sealing.bottom_layers import check_sealable
from semiopen.vendor_sdk.sealing.depths import require_depth, require_sealable
from semiopen.vendor_sdk.sealing.graph.extra import SMALL_SHARD_BYTES
from semiopen.vendor_sdk.sealing.graph.layers import graph_layers
from semiopen.vendor_sdk.sealing.parity import MAX_EXHAUSTIVE_PARAMETERS
from semiopen.vendor_sdk.sources.checkpoint import SourceModel
from semiopen.vendor_sdk.sources.extra_files import warn_of_left_out
from semiopen.vendor_sdk.sources.finding import find_source
from semiopen.vendor_sdk.streaming.inventory import count_parameters

_LIBRARY_BYTES = 500 << 20  # torch and transformers, once imported.
_ONNX_BYTES = 400 << 20  # The exporter, onnxruntime and the probes' activations.
_WIDENING_BYTES = 4  # For each of a quantised layer's values, while it is dequantised.
_SOLID_STATE_BYTES = 800 << 20


@dataclass(frozen=True)
class PackPlan:
    """This says what packing a model would take. Sizes are in bytes.

    Attributes:
        output: The package would go into this folder.
        layout: The source's weights are stored as `safetensors`, `pytorch` or `meta`.
        layers: The figures assume that this many bottom layers are sealed.
        total_layers: The model has this many layers.
        parameters: The model has this many parameters.
        weight_bytes: This is the size of the source's weight files.
        download_bytes: This much of them is yet to be fetched.
        sealed_bytes: This is the size of the sealed shard.
        package_bytes: This is the size of the whole package.
        free_bytes: The output's disk has this much room.
        pack_memory_bytes: This estimates the memory that sealing needs.
        solid_memory_bytes: This estimates the memory that SOLID needs.
        left_out: These files of the source would not ship.
        weights_checked: This is true if the weights were at hand, and the model split correctly.
        towers: These parts of a multimodal source would be left out, such as its vision tower.
        base: If the source is an adapter, it would be merged into this model.
    """

    output: Path
    layout: str
    layers: int
    total_layers: int
    parameters: int
    weight_bytes: int
    download_bytes: int
    sealed_bytes: int
    package_bytes: int
    free_bytes: int
    pack_memory_bytes: int
    solid_memory_bytes: int
    left_out: list[str] = field(default_factory=list)
    weights_checked: bool = False
    towers: list[str] = field(default_factory=list)
    base: str | None = None


def output_folder(source: StrPath, output: StrPath | None) -> Path:
    return user_path(output or f"{user_path(source).resolve().name}-semiopen").resolve()


def plan_pack(
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int = 1,
    onnx: bool = False,
    include: str | Sequence[str] = (),
    base: StrPath | None = None,
    trust_remote_code: bool = False,
    **hub_options: Unpack[HubOptions],
) -> PackPlan:
    """Work out the disk and memory that `pack` would need, without fetching any weights.

    This raises if the disk is too small. It also raises for a model that `pack` would refuse, as
    far as the files at hand can show that.

    Args:
        source: This is the plaintext model's folder, or its repo id on a hub.
        output: This is the package's folder, with the same default as in `pack`.
        layers: The figures assume that this many bottom layers are sealed.
        onnx: If true, the memory is that for packing with an ONNX graph.
        include: The source's files that match these patterns would ship too.
        base: An adapter is merged into this model, in place of the one that it names.
        trust_remote_code: If true, a tokenizer that is the source's own code is run.
        **hub_options: These say how a repo is fetched, as in `select`.
    """
    with find_source(source, Hub(**hub_options), trust_remote_code, base) as model:
        plan = make_plan(model, output_folder(source, output), layers, include, onnx)
        if plan.download_bytes:
            return plan
        with model.open() as checkpoint:
            check_sealable(checkpoint)
            warn_of_base(checkpoint, layers)
        return replace(plan, weights_checked=True)


def make_plan(
    model: SourceModel, output: Path, layers: int, include: str | Sequence[str], onnx: bool = False
) -> PackPlan:
    skeleton = require_sealable(model.config)
    counts, total_layers = count_parameters(skeleton), len(skeleton.stack.layers)
    if not 1 <= layers <= total_layers:
        raise SemiOpenError(
            f"The model has {total_layers} layers, so layers must be from 1 to {total_layers}."
        )
    require_depth(model.config, layers)
    if onnx:
        graph_layers(model.config, layers)
    left_out = model.add_extras(as_list(include))
    _warn_of_missing_files(model, left_out)
    parameters = sum(counts.values())
    value_bytes = model.text_bytes / parameters
    stem = sum(  # Gemma's tables for each layer are far larger than its embedding.
        module.weight.numel()
        for path, module in skeleton.model.named_modules()
        if isinstance(module, torch.nn.Embedding) and skeleton.stack.layer_of(path) is None
    )
    sealed = stem + sum(counts[index] for index in range(layers))
    ends, layer = counts[None], max(counts[index] for index in range(total_layers))
    package_bytes = model.text_bytes + int(stem * value_bytes)
    free_bytes = model.require_room(output, package_bytes)
    is_checked_in_fp32 = parameters <= MAX_EXHAUSTIVE_PARAMETERS
    working_bytes = (ends + layer + 2 * stem) * (4 if is_checked_in_fp32 else max(2, value_bytes))
    widening_bytes = _WIDENING_BYTES * layer if quantisation_method(model.config) else 0
    working_bytes += widening_bytes
    if onnx:
        # The torch engine is checked in fp32, and then onnxruntime copies the shard.
        shard = sealed * value_bytes
        widened = 4 * sealed if shard <= SMALL_SHARD_BYTES else 0
        checks = 4 * (layer + stem) + stem * value_bytes, 2 * shard + widened
        working_bytes = _ONNX_BYTES + max(working_bytes, *checks)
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
        pack_memory_bytes=_LIBRARY_BYTES + int(working_bytes),
        solid_memory_bytes=_LIBRARY_BYTES
        + widening_bytes
        + max(
            _SOLID_STATE_BYTES + 4 * max(ends, layer), 4 * (ends + layer) + int(stem * value_bytes)
        ),
        left_out=left_out,
        towers=model.towers,
        base=model.base_name,
    )


def _warn_of_missing_files(model: SourceModel, left_out: list[str]) -> None:
    label = model.location.label
    warn_of_left_out(left_out, f"These files of {label} are left out")
    if not model.location.is_listed:
        message = (
            f"The files of {label} could not be listed, so only those with the usual names were "
            "looked for. --include NAME adds another."
        )
        warnings.warn(message, SemiOpenWarning, stacklevel=4)
    if not has_tokenizer(model.side_files):
        message = f"{label} has no tokenizer, so its package will take token ids but no text."
        warnings.warn(message, SemiOpenWarning, stacklevel=4)
