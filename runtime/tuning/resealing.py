"""`reseal`: moving a saved fine-tune to another seal. It swaps files, and needs no key."""

import json
import shutil
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import (
    IntegrityError,
    SemiOpenError,
    SemiOpenWarning,
    SourceError,
    WrongPackageError,
)
from semiopen.formats.files import (
    StrPath,
    read_capped,
    sha256_file,
    sync,
    sync_tree,
    user_path,
    write_json,
)
from semiopen.formats.home import record_saving, was_saved_here
from semiopen.formats.package.derived import (
    RESTORE_AS_SAVED,
    STEM_FILE,
    VENDOR_FILES,
    Derivation,
    DerivedPackage,
    read_derivation,
    write_stem,
)
from semiopen.formats.package.file_faults import FETCH_AGAIN, changed_files, refuse_faults
from semiopen.formats.package.file_kinds import is_tokenizer_file
from semiopen.formats.package.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.package.signature import SIGNATURE_FILE, signed_digests
from semiopen.formats.package.signed import (
    CONFIG_FILE,
    DERIVED_FILE,
    MAX_METADATA_BYTES,
    RESEAL_FOLDER,
    SignedPackage,
    open_package,
    refuse_unfinished,
)
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.runtime.packages.download import fetch_package
from semiopen.runtime.packages.signer import check_signer
from semiopen.runtime.packages.staging import check_new_output, claimed, copy_signed, staged
from semiopen.runtime.packages.vendor_files import VendorFiles, belongs_to_the_model

_SWAPPED = (*VENDOR_FILES, SIGNATURE_FILE)
_PARTIAL_FOLDER = f"{RESEAL_FOLDER}-partial"


@dataclass(frozen=True)
class ResealResult:
    """The fine-tune is now in `output`, under the seal of `manifest` and not `old_seal_id`."""

    output: Path
    manifest: Manifest
    old_seal_id: str


def reseal(
    finetune: StrPath,
    package: StrPath,
    output: StrPath | None = None,
    *,
    vendor_key: StrPath | None = None,
    allow_other_package: bool = False,
    **hub_options: Unpack[HubOptions],
) -> ResealResult:
    """Move a saved fine-tune to the seal of `package`, a folder or hub repo with the same id.

    It is changed in place, or copied to `output`. Its own weights are never written to. With
    `allow_other_package`, a copy may go to a package that it was not tuned on. If `vendor_key`
    names a public key's file, the package must be signed by that key.
    """
    hub = Hub(**hub_options)
    folder = user_path(finetune).resolve()
    refuse_unfinished(folder)
    _require_finetune(folder, finetune)
    # Unsigned, since an interrupted reseal leaves files of both seals. Both name the same root.
    old = Manifest.parse(read_capped(folder / MANIFEST_FILE, MAX_METADATA_BYTES), MANIFEST_FILE)
    derivation, listing_sha256 = read_derivation(folder)
    new = fetch_package(package, hub, whole=allow_other_package, also=VENDOR_FILES)
    check_signer(new, vendor_key)
    new.require_signer(old.root, "the fine-tune's signer")
    is_other = derivation.package_id != new.manifest.package_id
    if is_other and not (allow_other_package and output):
        raise WrongPackageError(
            f"The fine-tune was made on {old.name} {old.version} (package {derivation.package_id}),"
            f" but {package} is {new.manifest.name} {new.manifest.version} "
            f"(package {new.manifest.package_id}).",
            "Give a rekey of the former, by its folder or --revision, or tune again. To try these "
            "weights on the latter anyway, pass --allow-other-package and -o DIR.",
        )
    if output is None and any((folder / name).is_symlink() for name in _SWAPPED):
        raise SemiOpenError(
            f"{finetune} holds links, as the hub's cache does, so it is not changed in place.",
            "Add -o DIR.",
        )
    target = folder if output is None else user_path(output).resolve()
    try:
        if output is None:
            with claimed(folder):
                _swap_in_place(DerivedPackage(new, derivation, listing_sha256), folder)
        else:
            _write_copy(folder, _files_to_copy(folder, derivation, new), old, new, target)
    except BlockingIOError:
        raise SemiOpenError(f"Another reseal of {folder} is running.") from None
    except OSError as error:
        raise SemiOpenError(
            f"Resealing stopped at {error.filename or target}: {error.strerror or error}.",
            "The fine-tune's weights are whole. Mend that, and run it again.",
        ) from error
    return ResealResult(target, new.manifest, old.seal_id)


def _require_finetune(folder: Path, given: StrPath) -> None:
    if (folder / DERIVED_FILE).exists() and (folder / MANIFEST_FILE).exists():
        return
    if (folder / "adapter_config.json").exists():
        raise SourceError(
            f"{given} is an adapter, which holds no seal.",
            "Load it on the rekeyed package as it is.",
        )
    raise SourceError(
        f"{given} is not a saved fine-tune.", "Give the folder that save_pretrained wrote first."
    )


def _copy_seal(package: SignedPackage, folder: Path) -> None:
    for name in VENDOR_FILES:
        copy_signed(package, name, folder, FETCH_AGAIN)
    signature = read_capped(package.folder / SIGNATURE_FILE, MAX_METADATA_BYTES)
    if signed_digests(signature, package.manifest.root) != package.digests:
        raise IntegrityError(f"{package.folder} changed while it was being read.")
    (folder / SIGNATURE_FILE).write_bytes(signature)


def _swap_in_place(moved: DerivedPackage, folder: Path) -> None:
    """Until the last few renames the folder loads as before. Between them it says to run again."""
    partial, ready = folder / _PARTIAL_FOLDER, folder / RESEAL_FOLDER
    refuse_faults(folder, moved.own_faults(folder))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        _copy_seal(moved.signed, partial)
        sync_tree(partial)
        with ExitStack() as old_files:
            for name in filter(lambda name: (folder / name).is_file(), _SWAPPED):
                # Held open, so that no rename waits for gigabytes to be freed.
                old_files.enter_context((folder / name).open("rb"))
            ready.mkdir(exist_ok=True)
            sync(folder)
            for name in _SWAPPED:
                (partial / name).replace(folder / name)
            sync(folder)
            shutil.rmtree(ready)
        sync(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_copy(
    folder: Path, names: list[str], old: Manifest, new: SignedPackage, output: Path
) -> None:
    check_new_output(output, folder, [folder / name for name in (*names, *_SWAPPED)])
    with staged(output, overwrite=False) as staging:
        # No more open than the original, which may be read-only.
        for parent in sorted({parent for name in names for parent in Path(name).parents}):
            (staging / parent).mkdir(exist_ok=True)
            (staging / parent).chmod((folder / parent).stat().st_mode | 0o700)
        for name in names:
            shutil.copyfile(folder / name, staging / name)
            (staging / name).chmod((folder / name).stat().st_mode & 0o666 | 0o600)
        _copy_seal(new, staging)
        derivation, listing_sha256 = read_derivation(staging)
        is_other = derivation.package_id != new.manifest.package_id
        if is_other:
            _transplant(staging, derivation, old, new)
        derived = DerivedPackage(open_package(staging), *read_derivation(staging))
        refuse_faults(folder, derived.file_faults())
        if is_other:
            # It brings in torch.
            from semiopen.runtime.packages.config_rules import checked_derived_config

            checked_derived_config(derived)
            _warn_of_another_vocabulary(folder, old, new)
            if was_saved_here(listing_sha256):
                record_saving((staging / DERIVED_FILE).read_bytes())


def _files_to_copy(folder: Path, derivation: Derivation, new: SignedPackage) -> list[str]:
    hashed = {DERIVED_FILE, *derivation.files}
    names, left_out = [], []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name.partition("/")[0] in (*_SWAPPED, RESEAL_FOLDER, _PARTIAL_FOLDER):
            continue
        if path.is_file() and (name in hashed or belongs_to_the_model(folder, name, new)):
            names.append(name)
        elif path.is_symlink() or not path.is_dir():
            left_out.append(name)
    if left_out:
        message = f"Links and special files are not copied: {', '.join(map(repr, left_out[:5]))}."
        warnings.warn(message, SemiOpenWarning, stacklevel=3)
    return names


def _warn_of_another_vocabulary(folder: Path, old: Manifest, new: SignedPackage) -> None:
    before = signed_digests(read_capped(folder / SIGNATURE_FILE, MAX_METADATA_BYTES), old.root)
    names = filter(is_tokenizer_file, sorted(before | new.digests))
    if changed := [name for name in names if before.get(name) != new.digests.get(name)]:
        warnings.warn(
            f"The two packages differ in {', '.join(changed)}, and the copy keeps the fine-tune's "
            "tokenizer. If the vocabulary has changed, its tokens will not fit the new embedding.",
            SemiOpenWarning,
            stacklevel=4,
        )


def _transplant(staging: Path, derivation: Derivation, old: Manifest, new: SignedPackage) -> None:
    """Give a copy the other package's embedding, and its name in the list of files."""
    refuse_faults(new.folder, new.file_faults())
    if _layout(old) != _layout(new.manifest) or derivation.stem.keys() != old.stem_tensors.keys():
        raise WrongPackageError(
            f"{new.manifest.name} {new.manifest.version} has another depth or architecture than "
            f"{old.name} {old.version}, so these weights do not fit it.",
            "Tune again on that package.",
        )
    as_saved = {CONFIG_FILE: derivation.files[CONFIG_FILE]}
    refuse_faults(staging, changed_files(staging, as_saved, "saved", RESTORE_AS_SAVED))
    vendor_files = VendorFiles(new, None)
    (staging / STEM_FILE).unlink(missing_ok=True)
    stem = {name: vendor_files.stem_tensor(signed) for signed, name in derivation.stem.items()}
    write_stem(staging / STEM_FILE, stem, new.manifest.package_id)
    # The stub is the other package's now, and so must be the names that lead into it.
    config = parse_json_object((staging / CONFIG_FILE).read_bytes(), CONFIG_FILE)
    config["auto_map"] = json.loads(vendor_files.vendor_config)["auto_map"]
    write_json(staging / CONFIG_FILE, config)
    rewritten = {name: sha256_file(staging / name) for name in (STEM_FILE, CONFIG_FILE)}
    changes = {
        "package_id": new.manifest.package_id,
        "vendor_config": vendor_files.vendor_config,
        "files": derivation.files | rewritten,
    }
    (staging / DERIVED_FILE).write_bytes(derivation.model_copy(update=changes).to_bytes(indent=2))


def _layout(manifest: Manifest) -> tuple[object, ...]:
    return (
        manifest.model_type,
        manifest.sealed_layers,
        manifest.total_parameters,
        {*manifest.stem_tensors},
    )
