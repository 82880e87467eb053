"""`pack`: from a plaintext model to a sealed, signed package."""

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from semiopen.formats.documents import Label, Record
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, sha256_file, user_path
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE, Manifest
from semiopen.formats.package.shard import Seal
from semiopen.formats.package.signature import SIGNATURE_FILE, sign_files
from semiopen.formats.signing import Signer
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.staging import check_output
from semiopen.vendor_sdk.audit.settings import AuditOptions
from semiopen.vendor_sdk.home.audits import KnownRecovery
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.packing.depth_choice import Audited, ChosenDepth, choose_depth, read_depth
from semiopen.vendor_sdk.packing.home_notes import audited_recovery, note_table
from semiopen.vendor_sdk.packing.lineage import Floor, warn_of_exposure
from semiopen.vendor_sdk.packing.open_shards import write_open_shards
from semiopen.vendor_sdk.packing.planning import make_plan, output_folder
from semiopen.vendor_sdk.packing.publishing import staged_package
from semiopen.vendor_sdk.packing.repeated_weights import warn_of_twins
from semiopen.vendor_sdk.packing.selecting import CheckedSelection, warn_of_base, warn_of_table
from semiopen.vendor_sdk.sealing.bottom_layers import seal_bottom
from semiopen.vendor_sdk.sealing.depths import needs_of
from semiopen.vendor_sdk.sealing.graph.extra import require_onnx
from semiopen.vendor_sdk.sources.finding import find_source
from semiopen.vendor_sdk.sources.side_files import write_side_files
from semiopen.vendor_sdk.streaming.inventory import digest_weights
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel, base_sha256


@dataclass(frozen=True)
class PackResult:
    """This describes the package that `pack` wrote.

    Attributes:
        output: This is the package's folder.
        manifest: This is what the package says of itself, such as its ids and its depth.
        signer: This is the fingerprint of the root key that signed the package.
        signer_is_new: This is true if the home had no root key, so that `pack` made one.
        left_out: These are the source's files that the package does not hold.
        selection: If SOLID ran, this is what `select` returns, with the table's scores. Those are
            not in the package.
        known_recovery: This is the worst that the home's audits of these weights found, if any.
        towers: These parts of a multimodal source were left out, such as its vision tower.
        base: If the source is an adapter, it was merged into this model.
    """

    output: Path
    manifest: Manifest
    signer: str
    signer_is_new: bool
    left_out: list[str] = field(default_factory=list)
    selection: CheckedSelection | None = None
    known_recovery: KnownRecovery | None = None
    towers: list[str] = field(default_factory=list)
    base: str | None = None

    @property
    def layers(self) -> int:
        """This is the number of bottom layers that are sealed."""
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
    base: StrPath | None = None,
    trust_remote_code: bool = False,
    name: str | None = None,
    version: str | None = None,
    signer: str | None = None,
    passphrase_file: StrPath | None = None,
    onnx: bool = False,
    include: str | Sequence[str] = (),
    overwrite: bool = False,
    allow_fewer_layers: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> PackResult:
    """Seal a model's bottom layers, and write a signed package.

    SOLID chooses how many layers to seal, unless you give `layers` or `max_recovery`. The package
    opens only with a new key, which goes into this home's key store, so back that up.

    Args:
        source: This is the plaintext model's folder, or its repo id on a hub.
        output: This is the package's folder. It defaults to `<source's name>-semiopen` in the
            working folder.
        epsilon: This is SOLID's tolerance, as in `select`. A smaller one tends to seal more.
        layers: Exactly this many layers are sealed. With `max_recovery`, only this depth is tried.
        max_recovery: An audit then chooses the fewest layers at which no attack rebuilds more than
            this share of the model, by `measure`. Its report goes to `<output>-audit`. With
            `attacks="table"`, it holds only one layer in memory at a time.
        data: These files hold the text that SOLID scores, or with which the audit queries.
        exact: If true, SOLID scores every sample and never stops early.
        max_samples: SOLID seals more if a depth is still unsettled after this many samples.
        device: SOLID or the audit computes here, such as on `"cuda:0"`. The default is a GPU, if
            there is one.
        base: If the source is a LoRA adapter, it is merged into this model, in place of the one
            that it names. This is a folder or a repo id, which `@REVISION` may follow.
        trust_remote_code: If true, a tokenizer that is the source's own code is run once, and is
            saved as plain data.
        name: This is your name for the model. It defaults to the source's.
        version: This is your label for the release. It defaults to the source's commit, or `"1"`.
        signer: Packing fails unless the root key whose fingerprint begins so signs.
        passphrase_file: This file holds the key store's passphrase, if it has one.
        onnx: If true, an ONNX graph is sealed too, so that the enclave needs no torch.
        include: The source's files that match these patterns ship too, but weights never do.
        overwrite: If true, a package that is at `output` already is replaced.
        allow_fewer_layers: If true, the package may seal fewer layers than an earlier one of the
            same name does, and so give those layers away.
        progress: This is called with a step's description, the units done and the units in all.
        **options: These are the hub's keywords that `select` takes. With `max_recovery`, they may
            also be the further keywords of `audit`, such as `attacks` and `measure`.

    Raises:
        NoDepthError: SOLID found no depth short of the whole model.
        RecoveryError: No depth keeps the attacks at or under `max_recovery`.
        UnsupportedModelError: The model cannot be split so that it computes what it did whole.
    """
    hub = Hub.take(options)
    for_audit = AuditOptions(data=data, device=device, max_recovery=max_recovery, **options)
    if options and max_recovery is None:
        raise SemiOpenError(
            f"{min(options)} is for an audit, and would do nothing without max_recovery."
        )
    asked = read_depth(layers, epsilon, exact, max_samples, for_audit)
    if onnx:
        require_onnx()
    local_source, folder = user_path(source), output_folder(source, output)
    keyring = Home(passphrase_file=passphrase_file).keyring
    check_output(folder, overwrite, [keyring.home, *[local_source] * local_source.exists()])
    ready = keyring.prepare_to_sign(signer)

    try:
        with ExitStack() as stack:
            found = stack.enter_context(find_source(source, hub, trust_remote_code, base))
            if found.base:
                check_output(folder, overwrite, [found.base.location.folder])
            if isinstance(asked, Audited):
                asked.settings.note_source(is_adapter=found.base is not None)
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
            plan = make_plan(found, folder, 1 if layers is None else layers, include, onnx)
            floor.require(plan.total_layers if layers is None else layers)
            checkpoint = stack.enter_context(found.open())
            model = StreamedModel(checkpoint, dtype=checkpoint.config.dtype or torch.float32)
            _warn_of_unused_tensors(model)
            base_digest = base_sha256(checkpoint)
            if not allow_fewer_layers:
                floor = Floor.of(labels.name, earlier, _kin_of(model, base_digest, earlier))
                floor.require(plan.total_layers if layers is None else layers)
            depth = choose_depth(asked, checkpoint, folder, floor, hub, progress)
            warn_of_twins(model, depth.layers)
            if not for_audit.private_base:
                warn_of_base(checkpoint, depth.layers)
            with staged_package(keyring, folder, overwrite) as new:
                staging = new.folder
                sealed, sha256, stem = seal_bottom(model, depth.layers, onnx, staging, progress)
                written = _write_open_layers(model, depth.layers, staging, progress)
                written[SHARD_FILE] = sha256
                root, is_new = (ready, False) if ready else keyring.signing_root(signer)
                stem_digests = {name: checkpoint.sha256(name) for name in stem}
                manifest = _describe(model, depth, labels, sealed, stem_digests, root, onnx)
                record = _finish(model, manifest, written, staging, root, base_digest)
                warn_of_exposure(record, earlier)
                new.seal = record, sealed.key
    except OSError as error:
        raise SemiOpenError(
            f"Packing stopped at {error.filename or folder}: {error.strerror or error}.",
            "No package was written.",
        ) from error
    known = audited_recovery(keyring.home, record)
    if depth.checked:
        note_table(keyring.home, record, depth.checked)
        # Discarding this package is enough only if no other has these weights.
        is_first = all(seal.source_sha256 != record.source_sha256 for seal in earlier)
        advice = ["-o", f"{folder}-measured", *["--ignore-packed"] * is_first]
        warn_of_table(depth.checked, source, "discard this package and ", advice)
    return PackResult(
        output=folder,
        manifest=manifest,
        signer=root.public.fingerprint,
        signer_is_new=is_new,
        left_out=plan.left_out,
        selection=depth.checked,
        known_recovery=known,
        towers=plan.towers,
        base=plan.base,
    )


def _kin_of(model: StreamedModel, base: str | None, seals: list[SealRecord]) -> list[SealRecord]:
    """`base` is the digest of the model's base. Its own takes a pass, so is found only at need."""
    own = ""
    if base is None and any(seal.base_sha256 for seal in seals):
        own = digest_weights(model.checkpoint, model.inventory).whole
    return [seal for seal in seals if seal.is_kin(own, base)]


def _warn_of_unused_tensors(model: StreamedModel) -> None:
    if unexplained := model.inventory.unexplained:
        warnings.warn(
            f"{len(unexplained)} tensors that the model does not use, such as {unexplained[0]}, "
            "are left out.",
            SemiOpenWarning,
            stacklevel=3,
        )


def _describe(
    model: StreamedModel,
    depth: ChosenDepth,
    labels: _Labels,
    sealed: Seal,
    stem_digests: dict[str, str],
    root: Signer,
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
        dropped_tensors=model.inventory.dropped + model.checkpoint.tower_tensors,
        selection=depth.selection,
        audit=depth.audit,
        has_onnx=has_onnx,
        needs=needs_of(model.checkpoint.config, depth.layers),
    )


def _write_open_layers(
    model: StreamedModel, depth: int, staging: Path, progress: Progress
) -> dict[str, str]:
    open_tensors = model.tensors_of([None, *range(depth, model.inventory.total_layers)])
    sealed_names = [tensor.spec.name for tensor in model.tensors_of(range(depth))]
    done, total = 0, sum(tensor.spec.nbytes for tensor in open_tensors)

    def on_bytes(count: int) -> None:
        nonlocal done
        done += count
        progress("Writing the open layers", done, total)

    return write_open_shards(staging, open_tensors, sealed_names, model.checkpoint.hashes, on_bytes)


def _finish(
    model: StreamedModel,
    manifest: Manifest,
    digests: dict[str, str],
    staging: Path,
    root: Signer,
    base_digest: str | None,
) -> SealRecord:
    """Write and sign the rest of the package, and return the key store's record of it."""
    checkpoint = model.checkpoint
    write_side_files(checkpoint.side_files, staging, checkpoint.config_fields, manifest)
    (staging / MANIFEST_FILE).write_bytes(manifest.to_bytes(indent=2))
    for path in staging.rglob("*"):
        name = path.relative_to(staging).as_posix()
        if path.is_file() and name not in digests:
            digests[name] = sha256_file(path)
    (staging / SIGNATURE_FILE).write_bytes(sign_files(digests, manifest.name, root))
    weights = digest_weights(checkpoint, model.inventory)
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
        base_sha256=base_digest,
    )
