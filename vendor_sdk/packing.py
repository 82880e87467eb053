"""`pack`: from a plaintext model to a sealed, signed package."""

import inspect
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from semiopen.formats.documents import Label, Record
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, sha256_file, user_path
from semiopen.formats.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.oms import SIGNATURE_FILE, sign_files
from semiopen.formats.shard import Seal
from semiopen.formats.signing import SigningKey
from semiopen.runtime.enclave.torch_engine.anatomy import attention_windows
from semiopen.runtime.hub import HUB_OPTIONS
from semiopen.runtime.staging import check_output, staged
from semiopen.vendor_sdk.audit.settings import Settings as AuditSettings
from semiopen.vendor_sdk.depth_choice import Depth, DepthChoice
from semiopen.vendor_sdk.inventory import digest_weights
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.lineage import Floor, warn_of_exposure
from semiopen.vendor_sdk.onnx_graph import require_onnx
from semiopen.vendor_sdk.open_shards import Digests, write_open_shards
from semiopen.vendor_sdk.planning import make_plan, output_folder
from semiopen.vendor_sdk.progress import Progress, silent
from semiopen.vendor_sdk.sealing import seal_bottom
from semiopen.vendor_sdk.side_files import write_side_files
from semiopen.vendor_sdk.sources.checkpoint import find_model
from semiopen.vendor_sdk.streaming import StreamedModel


@dataclass(frozen=True)
class PackResult:
    output: Path
    manifest: Manifest
    signer: str  # The root key's fingerprint.
    signer_is_new: bool

    @property
    def layers(self) -> int:
        return self.manifest.sealed_layers


class _Labels(Record):
    name: Label
    version: Label


def pack(
    source: StrPath,
    output: StrPath | None = None,
    *,
    epsilon: float | None = None,
    layers: int | None = None,
    max_recovery: float | None = None,
    data: StrPath | Sequence[StrPath] = (),
    exact: bool = False,
    max_samples: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    name: str | None = None,
    version: str | None = None,
    signer: str | None = None,
    passphrase_file: StrPath | None = None,
    onnx: bool = False,
    overwrite: bool = False,
    allow_fewer_layers: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> PackResult:
    """Seal the bottom `layers` of a folder's or hub repo's model, or as many as SOLID chooses.

    With `max_recovery`, an audit chooses: the fewest layers at which no attack rebuilds more.
    It is never fewer than an earlier package of this name seals, without `allow_fewer_layers`.
    `output` defaults to `<source's name>-semiopen` in the working folder. `options` are the hub's
    `revision`, `token`, `endpoint`, `cache_dir` and `local_files_only`, and `audit`'s, such as
    `queries`. docs/packing.md describes the rest.
    """
    hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    if unknown := options.keys() - inspect.signature(AuditSettings.read).parameters.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    choice = DepthChoice(
        layers=layers,
        epsilon=epsilon,
        data=data,
        exact=exact,
        max_samples=max_samples,
        max_recovery=max_recovery,
        device=device,
        audit_options=options,
    )
    if onnx:
        require_onnx()
    local_source, folder = user_path(source), output_folder(source, output)
    keyring = Keyring(passphrase_file=passphrase_file)
    check_output(folder, overwrite, [keyring.home, *[local_source] * local_source.exists()])
    keyring.prepare_to_sign(signer)

    try:
        with ExitStack() as stack:
            found = stack.enter_context(find_model(source, hub_options, trust_remote_code))
            origin = found.location.source
            labels = _Labels.from_fields(
                {
                    "name": origin.name if name is None else name,
                    "version": (origin.revision or "1") if version is None else version,
                },
                "The name or version",
            )
            earlier = list(keyring.catalog().seals.values())
            floor = Floor() if allow_fewer_layers else Floor.of(labels.name, earlier)
            plan = make_plan(found, folder, 1 if layers is None else layers)
            floor.require(plan.total_layers - 1 if layers is None else layers)
            checkpoint = stack.enter_context(found.open())
            model = StreamedModel(checkpoint, dtype=checkpoint.config.dtype or torch.float32)
            _check_before_choosing(model)
            depth = choice.decide(checkpoint, folder, floor, hub_options, progress)
            with staged(folder, overwrite) as staging:
                sealed, stem = seal_bottom(model, depth.layers, onnx, staging, progress)
                written = _write_open_layers(model, depth.layers, staging, progress)
                root, is_new = keyring.signing_root(signer)
                stem_digests = {name: written.tensors[name] for name in stem}
                manifest = _describe(model, depth, labels, sealed, stem_digests, root, onnx)
                record = _finish(model, manifest, written, staging, root)
                warn_of_exposure(record, earlier)
                keyring.add_seal(record, sealed.key)  # On disk before the package has its name.
    except OSError as error:
        raise SemiOpenError(
            f"Packing stopped at {error.filename or folder}: {error.strerror or error}.",
            "No package was written.",
        ) from error
    return PackResult(folder, manifest, root.public.fingerprint, is_new)


def _check_before_choosing(model: StreamedModel) -> None:
    if unexplained := model.inventory.unexplained:
        warnings.warn(
            f"{len(unexplained)} tensors that the model does not use, such as {unexplained[0]}, "
            "are left out.",
            SemiOpenWarning,
            stacklevel=3,
        )
    attention_windows(model.checkpoint.config, 1)  # Refuses now what no depth could seal.


def _describe(
    model: StreamedModel,
    depth: Depth,
    labels: _Labels,
    sealed: Seal,
    stem_digests: dict[str, str],
    root: SigningKey,
    has_onnx: bool,
) -> Manifest:
    return Manifest(
        name=labels.name,
        version=labels.version,
        package_id=sealed.package_id,
        seal_id=sealed.seal_id,
        root_key=root.public.der,
        shard_header_sha256=sealed.header_sha256,
        source=model.checkpoint.source,
        model_type=model.checkpoint.config.model_type,
        sealed_layers=depth.layers,
        total_layers=model.inventory.total_layers,
        sealed_parameters=model.inventory.sealed_parameters(depth.layers),
        total_parameters=model.inventory.total_parameters,
        stem_tensors=stem_digests,
        dropped_tensors=model.inventory.dropped,
        selection=depth.selection,
        audit=depth.audit,
        has_onnx=has_onnx,
    )


def _write_open_layers(
    model: StreamedModel, depth: int, staging: Path, progress: Progress
) -> Digests:
    open_tensors = model.tensors_of([None, *range(depth, model.inventory.total_layers)])
    sealed_names = [tensor.spec.name for tensor in model.tensors_of(range(depth))]
    done, total = 0, sum(tensor.spec.nbytes for tensor in open_tensors)

    def on_bytes(count: int) -> None:
        nonlocal done
        done += count
        progress("Writing the open layers", done, total)

    return write_open_shards(staging, open_tensors, sealed_names, on_bytes)


def _finish(
    model: StreamedModel, manifest: Manifest, written: Digests, staging: Path, root: SigningKey
) -> SealRecord:
    """Write and sign the rest of the package, and return the key store's record of it."""
    checkpoint, digests = model.checkpoint, written.files
    write_side_files(checkpoint.side_files, staging, checkpoint.config_fields, manifest)
    (staging / MANIFEST_FILE).write_bytes(manifest.to_bytes(indent=2))
    for path in staging.rglob("*"):
        name = path.relative_to(staging).as_posix()
        if path.is_file() and name not in digests:
            digests[name] = sha256_file(path)
    (staging / SIGNATURE_FILE).write_bytes(sign_files(digests, manifest.name, root))
    weights = digest_weights(checkpoint, model.inventory, written.tensors)
    return SealRecord(
        seal_id=manifest.seal_id,
        package_id=manifest.package_id,
        name=manifest.name,
        version=manifest.version,
        root=root.public.fingerprint,
        manifest_sha256=digests[MANIFEST_FILE],
        source_sha256=weights.whole,
        layer_sha256=weights.layers,
        sealed_layers=manifest.sealed_layers,
        created=int(time.time()),
        audit=manifest.audit,
    )
