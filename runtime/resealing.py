"""`reseal`: moving a saved fine-tune to another seal. It swaps files, and needs no key."""

import shutil
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semiopen.formats.derived import (
    RESTORE_AS_SAVED,
    STEM_FILE,
    VENDOR_FILES,
    Derivation,
    DerivedPackage,
    read_derivation,
    record_saving,
    was_saved_here,
    write_stem,
)
from semiopen.formats.errors import (
    IntegrityError,
    SemiOpenError,
    SemiOpenWarning,
    SourceError,
    WrongPackageError,
)
from semiopen.formats.files import StrPath, read_capped, sha256_file, sync, user_path
from semiopen.formats.manifest import MANIFEST_FILE, Manifest
from semiopen.formats.oms import SIGNATURE_FILE, signed_digests
from semiopen.formats.package import (
    DERIVED_FILE,
    FETCH_AGAIN,
    MAX_METADATA_BYTES,
    RESEAL_FOLDER,
    SignedPackage,
    is_tokenizer_file,
    open_package,
)
from semiopen.runtime.hub import check_hub_options, package_folder
from semiopen.runtime.origin import Origin
from semiopen.runtime.staging import check_new_output, claimed, copy_signed, staged
from semiopen.runtime.verification import check_signer

_SWAPPED = (*VENDOR_FILES, SIGNATURE_FILE)
_PARTIAL_FOLDER = f"{RESEAL_FOLDER}-partial"


@dataclass(frozen=True)
class ResealResult:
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
    **hub_options: Any,
) -> ResealResult:
    """Move a saved fine-tune to the seal of `package`, a folder or hub repo with the same id.

    It is changed in place, or copied to `output`. Its own weights are never written to. With
    `allow_other_package`, a copy may go to a package that it was not tuned on.
    """
    check_hub_options(hub_options)
    folder = user_path(finetune).resolve()
    _require_finetune(folder, finetune)
    # Unsigned, since an interrupted reseal leaves files of both seals. Both name the same root.
    old = Manifest.parse(read_capped(folder / MANIFEST_FILE, MAX_METADATA_BYTES), MANIFEST_FILE)
    derivation, listing_sha256 = read_derivation(folder)
    new = open_package(
        package_folder(package, hub_options, whole=allow_other_package, also=VENDOR_FILES)
    )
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
            _write_copy(folder, _files_to_copy(folder, derivation), old, new, target)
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
    _refuse_damage(folder, moved.own_failures(folder))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        _copy_seal(moved.signed, partial)
        for name in _SWAPPED:
            sync(partial / name)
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
        _refuse_damage(folder, derived.file_failures())
        if is_other:
            from semiopen.runtime.options import checked_derived_config  # It brings in torch.

            checked_derived_config(derived)
            _warn_of_another_vocabulary(folder, old, new)
            if was_saved_here(listing_sha256):
                record_saving((staging / DERIVED_FILE).read_bytes())


def _files_to_copy(folder: Path, derivation: Derivation) -> list[str]:
    hashed = {DERIVED_FILE, *derivation.files}
    names, left_out = [], []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name.partition("/")[0] in (*_SWAPPED, RESEAL_FOLDER, _PARTIAL_FOLDER):
            continue
        if path.is_file() and (name in hashed or _belongs_to_the_model(folder, name)):
            names.append(name)
        elif path.is_symlink() or not path.is_dir():
            left_out.append(name)
    if left_out:
        message = f"Links and special files are not copied: {', '.join(map(repr, left_out[:5]))}."
        warnings.warn(message, SemiOpenWarning, stacklevel=3)
    return names


def _belongs_to_the_model(folder: Path, name: str) -> bool:
    """A link in someone else's fine-tune could lead to any of one's own files."""
    target, places = (folder / name).resolve(), [folder]
    for parent in folder.parents:
        if parent.name == "snapshots":  # The hub's cache has blobs for each repo, and shared ones.
            places += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    is_same_tokenizer_file = is_tokenizer_file(name) and target.name == Path(name).name
    return is_same_tokenizer_file or any(map(target.is_relative_to, places))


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
    new.require_intact()
    if _layout(old) != _layout(new.manifest) or derivation.stem.keys() != old.stem_tensors.keys():
        raise WrongPackageError(
            f"{new.manifest.name} {new.manifest.version} has another depth or architecture than "
            f"{old.name} {old.version}, so these weights do not fit it.",
            "Tune again on that package.",
        )
    origin = Origin(new, None)
    (staging / STEM_FILE).unlink(missing_ok=True)
    stem = {name: origin.stem_tensor(signed) for signed, name in derivation.stem.items()}
    write_stem(staging / STEM_FILE, stem, new.manifest.package_id)
    changes = {
        "package_id": new.manifest.package_id,
        "vendor_config": origin.vendor_config,
        "files": derivation.files | {STEM_FILE: sha256_file(staging / STEM_FILE)},
    }
    (staging / DERIVED_FILE).write_bytes(derivation.model_copy(update=changes).to_bytes(indent=2))


def _layout(manifest: Manifest) -> tuple[object, ...]:
    return (
        manifest.model_type,
        manifest.sealed_layers,
        manifest.total_parameters,
        {*manifest.stem_tensors},
    )


def _refuse_damage(folder: Path, failures: list[str]) -> None:
    if failures:
        raise IntegrityError(f"In {folder}: {' '.join(failures)}", RESTORE_AS_SAVED)
