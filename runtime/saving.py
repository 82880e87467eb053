"""Writing a stitched model as a derived package."""

import contextlib
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from semiopen.formats.derived import (
    OWN_FILE,
    PACKAGE_PREFIX,
    STEM_FILE,
    VENDOR_FILES,
    Derivation,
    model_files,
    record_saving,
    write_stem,
)
from semiopen.formats.errors import SealedError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import sha256_file, sync
from semiopen.formats.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.oms import SIGNATURE_FILE
from semiopen.formats.package import (
    CONFIG_FILE,
    DERIVED_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    has_tokenizer,
)
from semiopen.formats.tensor_files import TensorSource, tensor_sha256, tensors_in
from semiopen.runtime.options import derived_config
from semiopen.runtime.origin import Origin
from semiopen.runtime.stem import Stem, has_other_values

_WRAPPED = re.compile(r"\.(base_layer|original_module)\.")
_PARTIAL = ".semiopen-partial-"


def refuse_other_layouts(options: dict[str, Any]) -> None:
    for name in ("variant", "distributed_checkpoint", "push_to_hub"):
        if options.get(name):
            raise SealedError(
                f"{name} cannot be used: a fine-tune is saved only as a package, in a folder.",
                "Save it without that. To share it, upload the whole folder.",
            )


def save_derived(
    model: Any, origin: Origin, stem: Stem, folder: Path, save_stock: Callable[[Path], None]
) -> None:
    """`save_stock` writes the open weights as transformers would, into the folder it is given."""
    try:
        replaced = _files_to_replace(folder, origin.manifest.package_id)
        with _staging(folder) as staging:
            vendors = {name: origin.stem_tensor(signed) for signed, name in stem.names.items()}
            left_out, is_untied = _tensors_left_out(model, vendors)
            with _not_saving(model, left_out):
                save_stock(staging)
            write_stem(staging / STEM_FILE, vendors, origin.manifest.package_id)
            _require_whole(model, _write_index(staging, origin.sealed_names) | left_out)
            config = derived_config(origin.vendor_config, model.config, is_untied)
            (staging / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            listing = _describe(staging, origin, stem)
            for name in (SIGNATURE_FILE, *VENDOR_FILES, *_companions(origin, folder)):
                origin.copy(name, staging)
            (staging / DERIVED_FILE).write_bytes(listing)
            _record(listing)
            _move_in(staging, folder, replaced)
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


def _files_to_replace(folder: Path, package_id: str) -> list[str]:
    """An earlier fine-tune's files. Any other model's would be lost, or loaded in our place."""
    names = model_files(folder) if folder.is_dir() else []
    if DERIVED_FILE in names and package_id.encode() in (folder / DERIVED_FILE).read_bytes():
        ours = {DERIVED_FILE, *VENDOR_FILES, *filter(OWN_FILE.fullmatch, names)}
    else:
        refuse_package(folder)
        ours = {CONFIG_FILE, GENERATION_FILE}
    if others := [name for name in names if name not in ours]:
        raise SealedError(
            f"{folder} holds {others[0]!r}, which a loader would take for part of this model.",
            "Save to another folder, or move that file away.",
        )
    return names


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Inside `folder`, which a trainer also fills and which may be a mount point."""
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder) as staging:
        yield Path(staging)


def _tensors_left_out(model: Any, vendors: dict[str, TensorSource]) -> tuple[set[str], bool]:
    """The names that STEM_FILE stands for, and whether a tied head has parted from them."""
    left_out = set()
    is_untied = model.get_output_embeddings().weight is not model.get_input_embeddings().weight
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


@contextlib.contextmanager
def _not_saving(model: Any, names: set[str]) -> Iterator[None]:
    before = model._keys_to_ignore_on_save
    model._keys_to_ignore_on_save = {*(before or ()), *names}
    try:
        yield
    finally:
        model._keys_to_ignore_on_save = before


def _write_index(staging: Path, sealed_names: list[str]) -> set[str]:
    if (single := staging / "model.safetensors").exists():
        single.rename(staging / "model-00001-of-00001.safetensors")  # Loaders would prefer it.
    places, total = dict.fromkeys(sealed_names, SHARD_FILE), 0
    for path in staging.glob("model-*.safetensors"):
        with path.open("rb") as file:
            names = tensors_in(file.fileno(), path.name)
        # Without the package's mark, which a reseal may change.
        places |= {name: path.name for name in names if not name.startswith(PACKAGE_PREFIX)}
        total += path.stat().st_size
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (staging / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")
    return set(places)


def _require_whole(model: Any, saved: set[str]) -> None:
    """Before anything is replaced by a package that would not load."""
    if any(map(_WRAPPED.search, saved)):
        raise SealedError(
            "The model still holds PEFT's layers, so it cannot be saved as a package.",
            "Save the PeftModel for its adapter, or call merge_and_unload first.",
        )
    if missing := sorted(dict(model.named_parameters()).keys() - saved):
        raise SealedError(f"The state_dict lacks {missing[0]}, so nothing was saved.")


def _describe(staging: Path, origin: Origin, stem: Stem) -> bytes:
    with (staging / STEM_FILE).open("rb") as file:
        written = tensors_in(file.fileno(), STEM_FILE)
        for signed_name, name in stem.names.items():
            if tensor_sha256(written[name]) != origin.manifest.stem_tensors[signed_name]:
                raise origin.changed(signed_name)
    return Derivation(
        package_id=origin.manifest.package_id,
        vendor_config=origin.vendor_config,
        stem=stem.names,
        files={path.name: sha256_file(path) for path in sorted(staging.iterdir())},
    ).to_bytes(indent=2)


def _companions(origin: Origin, folder: Path) -> list[str]:
    """The vendor's tokenizer and licence texts, unless the folder has its own."""
    names = [*origin.legal_files, *([] if has_tokenizer(folder) else origin.tokenizer_files)]
    return [name for name in names if not (folder / name).exists()]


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


def _move_in(staging: Path, folder: Path, replaced: list[str]) -> None:
    names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
    for name in names:
        sync(staging / name)
    # The list goes first: from then on a folder that is only partly written fails its check.
    for name in sorted(names, key=lambda name: name != DERIVED_FILE):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for name in set(replaced).difference(names):
        (folder / name).unlink()
    sync(folder)
