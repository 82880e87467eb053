"""Writing a stitched model as a derived package."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from semiopen.formats.errors import SealedError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import sha256_file, sync, sync_tree, write_json
from semiopen.formats.home import record_saving
from semiopen.formats.package.derived import (
    OWN_FILE,
    PACKAGE_PREFIX,
    STEM_FILE,
    TRIPWIRE_FILE,
    VENDOR_FILES,
    Derivation,
    Head,
    model_files,
    write_stem,
)
from semiopen.formats.package.file_kinds import has_tokenizer
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import (
    CONFIG_FILE,
    DERIVED_FILE,
    GENERATION_FILE,
    SAVED_FOLDER,
    refuse_unfinished,
    write_index,
)
from semiopen.formats.package.tensor_files import (
    TensorSource,
    TensorSpec,
    encode_header,
    tensor_sha256,
    tensors_in,
)
from semiopen.runtime.architecture.heads import body_prefix, weightless
from semiopen.runtime.architecture.stack import build_config, find_stack
from semiopen.runtime.compat.transformers import not_saving
from semiopen.runtime.guards.stem import Stem, has_other_values
from semiopen.runtime.packages.config_rules import derived_config
from semiopen.runtime.packages.staging import scratch_folder
from semiopen.runtime.packages.vendor_files import VendorFiles
from semiopen.runtime.tuning.loadability import require_loadable

# Inside the folder, which a trainer also fills and which may be a mount point.
_PARTIAL = ".semiopen-partial-"


def refuse_other_layouts(options: dict[str, Any]) -> None:
    for name in ("variant", "distributed_checkpoint", "push_to_hub"):
        if options.get(name):
            raise SealedError(
                f"{name} cannot be used: a fine-tune is saved only as a package, in a folder.",
                "Save it without that. To share it, upload the whole folder.",
            )


def save_derived(
    model: Any,
    head: Head,
    vendor_files: VendorFiles,
    stem: Stem,
    folder: Path,
    save_stock: Callable[[Path], None],
) -> None:
    """`save_stock` writes the open weights as transformers would, into the folder it is given."""
    try:
        _finish_moving_in(folder, vendor_files.manifest.package_id)
        _refuse_other_models(folder, vendor_files.manifest.package_id)
        with scratch_folder(folder, _PARTIAL) as staging:
            vendors = {
                name: vendor_files.stem_tensor(signed) for signed, name in stem.names.items()
            }
            left_out, is_untied = _tensors_left_out(model, vendors)
            with not_saving(model, left_out):
                save_stock(staging)
            write_stem(staging / STEM_FILE, vendors, vendor_files.manifest.package_id)
            config = derived_config(vendor_files.vendor_config, model.config, is_untied, head)
            stock = weightless(build_config(config), head)
            if head != "causal-lm":
                _write_tripwire(staging, stock, vendor_files.sealed_names)
            saved = _index_shards(staging, vendor_files.sealed_names)
            require_loadable(stock, vendor_files.manifest.sealed_layers, saved, left_out)
            write_json(staging / CONFIG_FILE, config)
            listing = _describe(staging, vendor_files, stem, head)
            legal = [name for name in vendor_files.legal_files if not (folder / name).exists()]
            for name in (SIGNATURE_FILE, *VENDOR_FILES, *legal):
                vendor_files.copy(name, staging)
            if not has_tokenizer(folder):
                _write_tokenizer(vendor_files, staging, folder)
            (staging / DERIVED_FILE).write_bytes(listing)
            _record(listing)
            sync_tree(staging)
            # The one step that makes the save. Until the rest is done, this is the copy to load.
            staging.rename(folder / SAVED_FOLDER)
            try:
                _finish_moving_in(folder, vendor_files.manifest.package_id)
            except KeyboardInterrupt:
                _finish_moving_in(folder, vendor_files.manifest.package_id)
                raise
    except OSError as error:
        raise SemiOpenError(
            f"Saving stopped at {error.filename or folder}: {error.strerror or error}.",
            "The model in memory is whole, so save it again, here or elsewhere.",
        ) from error


def refuse_package(folder: Path) -> None:
    if (folder / MANIFEST_FILE).exists():
        raise SealedError(
            f"{folder} holds a package, which this would spoil.", "Save to another folder."
        )


def _refuse_other_models(folder: Path, package_id: str) -> None:
    """Any but an earlier fine-tune's files would be lost, or loaded in our place."""
    names = model_files(folder) if folder.is_dir() else []
    if _is_finetune_of(folder, package_id):
        ours = {DERIVED_FILE, *VENDOR_FILES, *filter(OWN_FILE.fullmatch, names)}
    else:
        refuse_package(folder)
        ours = {CONFIG_FILE, GENERATION_FILE}
    if others := [name for name in names if name not in ours]:
        raise SealedError(
            f"{folder} holds {others[0]!r}, which a loader would take for part of this model.",
            "Save to another folder, or move that file away.",
        )


def _tensors_left_out(model: Any, vendors: dict[str, TensorSource]) -> tuple[set[str], bool]:
    """The names that STEM_FILE stands for, and whether a tied head has parted from them."""
    left_out = set()
    head = model.get_output_embeddings()
    is_untied = head is not None and head.weight is not model.get_input_embeddings().weight
    for name, source in vendors.items():
        tensor = model.get_parameter_or_buffer(name)
        twins = {n for n, p in model.named_parameters(remove_duplicate=False) if p is tensor}
        if not has_other_values(tensor, source):
            left_out |= {name, *twins}
        elif len(twins) > 1:
            # As after merging LoRA into a tied head. The change acts on the logits alone.
            left_out.add(name)
            is_untied = True
        else:
            left_out.add(name)
            warnings.warn(
                f"{name} was changed, to no effect: the enclave runs its own copy. "
                "The vendor's values are saved.",
                SemiOpenWarning,
                stacklevel=4,
            )
    return left_out, is_untied


def _write_tripwire(staging: Path, stock: Any, sealed_names: list[str]) -> None:
    """The shard's names stop a stock loader. One that reads the open layers under other names
    could pass them over, so it is given a misfit under such a name.
    """
    stack = find_stack(stock)
    name = f"{stack.path}.0.{next(iter(stack.layers[0].state_dict()))}"
    is_renamed = body_prefix(stock) != body_prefix(weightless(stock.config, "causal-lm"))
    if is_renamed and name not in sealed_names:
        misfit = TensorSpec(name=name, dtype="U8", shape=[0])
        (staging / TRIPWIRE_FILE).write_bytes(encode_header([misfit], {"format": "pt"}))


def _index_shards(staging: Path, sealed_names: list[str]) -> dict[str, TensorSpec]:
    """Returns what the open shards hold."""
    if (single := staging / "model.safetensors").exists():
        single.rename(staging / "model-00001-of-00001.safetensors")  # Loaders would prefer it.
    places, total = dict.fromkeys(sealed_names, SHARD_FILE), 0
    specs: dict[str, TensorSpec] = {}
    for path in staging.glob("model-*.safetensors"):
        with path.open("rb") as file:
            names = tensors_in(file.fileno(), path.name)
        # Without the package's mark, which a reseal may change.
        places |= {name: path.name for name in names if not name.startswith(PACKAGE_PREFIX)}
        if path.name != TRIPWIRE_FILE:
            specs |= {name: tensor.spec for name, tensor in names.items()}
        total += path.stat().st_size
    write_index(staging, places, total)
    return specs


def _describe(staging: Path, vendor_files: VendorFiles, stem: Stem, head: Head) -> bytes:
    with (staging / STEM_FILE).open("rb") as file:
        written = tensors_in(file.fileno(), STEM_FILE)
        for signed_name, name in stem.names.items():
            if tensor_sha256(written[name]) != vendor_files.manifest.stem_tensors[signed_name]:
                raise vendor_files.changed(signed_name)
    return Derivation(
        package_id=vendor_files.manifest.package_id,
        vendor_config=vendor_files.vendor_config,
        stem=stem.names,
        files={path.name: sha256_file(path) for path in sorted(staging.iterdir())},
        head=head,
    ).to_bytes(indent=2)


def _write_tokenizer(vendor_files: VendorFiles, staging: Path, folder: Path) -> None:
    """The vendor's, in the fewest files: just those that any tokenizer saved later will replace.

    A leftover special_tokens_map.json or template file would override that tokenizer's settings.
    """
    with tempfile.TemporaryDirectory(prefix="semiopen-") as scratch:
        for name in vendor_files.tokenizer_files:
            vendor_files.copy(name, Path(scratch))
        if not has_tokenizer(Path(scratch)):
            return
        shutil.copyfile(staging / CONFIG_FILE, Path(scratch, CONFIG_FILE))  # It picks the class.
        before = set(staging.iterdir())
        try:
            tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
            tokenizer.init_kwargs.pop("fast_tokenizer_files", None)  # Those are not written.
            tokenizer.save_pretrained(staging, save_jinja_files=False)
        except Exception:  # It may need a missing library. The weights must still be saved.
            for path in set(staging.iterdir()) - before:
                path.unlink()
            for name in vendor_files.tokenizer_files:
                if not (folder / name).exists():
                    vendor_files.copy(name, staging)


def _record(listing: bytes) -> None:
    try:
        record_saving(listing)
    except OSError as error:
        warnings.warn(
            f"This fine-tune will load only with allow_derived=True, since {error.filename} "
            f"cannot be written: {error.strerror}.",
            SemiOpenWarning,
            stacklevel=4,
        )


def _finish_moving_in(folder: Path, package_id: str) -> None:
    """Put the files of SAVED_FOLDER in place. It stays whole till then, so this can be repeated."""
    saved = folder / SAVED_FOLDER
    if not saved.exists():
        return
    if saved.is_symlink() or not _is_finetune_of(saved, package_id):
        refuse_unfinished(folder)
    sync(folder)
    names = [path.relative_to(saved).as_posix() for path in saved.rglob("*") if path.is_file()]
    stale = [name for name in model_files(folder) if OWN_FILE.fullmatch(name) and name not in names]
    with scratch_folder(folder, _PARTIAL) as staging:
        # The list goes first: from then on, any release refuses a folder that is partly written.
        for name in sorted(names, key=lambda name: name != DERIVED_FILE):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _duplicate(saved / name, staging / "next")
            (staging / "next").replace(folder / name)
        for name in stale:
            (folder / name).unlink()
        sync(folder)
        saved.rename(staging / "done")
        sync(folder)


def _duplicate(path: Path, new: Path) -> None:
    new.unlink(missing_ok=True)  # A rename between two links to one file leaves both.
    try:
        os.link(path, new)
    except OSError:  # Mounted buckets have no hard links.
        shutil.copyfile(path, new)
        sync(new)


def _is_finetune_of(folder: Path, package_id: str) -> bool:
    listing = folder / DERIVED_FILE
    return listing.is_file() and package_id.encode() in listing.read_bytes()
