"""`rekey`: the same package in a new folder, under a new seal."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import IntegrityError, SemiOpenError
from semiopen.formats.files import StrPath, read_capped, sha256_file, user_path
from semiopen.formats.package.file_faults import SIGN_AGAIN
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE, Manifest
from semiopen.formats.package.shard import Seal, authenticate, seal_again
from semiopen.formats.package.signature import SIGNATURE_FILE, sign_files
from semiopen.formats.package.signed import MAX_METADATA_BYTES, SignedPackage
from semiopen.runtime.packages.staging import check_new_output, copy_signed
from semiopen.runtime.packages.verification import open_vendors_package
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.mark_records import MarkRecord
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.packing.publishing import staged_package


@dataclass(frozen=True)
class RekeyResult:
    """This describes the copy that `rekey` wrote.

    Attributes:
        output: This is the new package's folder.
        manifest: This is the new package's manifest, with the new seal's id.
        old_seal_id: This names the seal that the original package still has.
    """

    output: Path
    manifest: Manifest
    old_seal_id: str


def rekey(
    package: StrPath,
    output: StrPath | None = None,
    *,
    passphrase_file: StrPath | None = None,
    progress: Progress = silent,
) -> RekeyResult:
    """Copy a package under a new content key. Its id stays, and so do fine-tunes and adapters.

    This needs the package's key, but not its source. The old seal works until it is retired. A
    marked copy keeps its mark.

    Args:
        package: This is the folder of a package whose key this home holds.
        output: This is a new folder for the copy. It defaults to `<package>-rekeyed`.
        passphrase_file: This file holds the key store's passphrase, if it has one.
        progress: This is called with a step's description, the units done and the units in all.
    """
    signed = open_vendors_package(package, "rekey")
    folder, old_seal_id = copy_folder(signed, output, "rekeyed"), signed.manifest.seal_id
    keyring = Home(passphrase_file=passphrase_file).keyring
    mark = keyring.catalog().marks.get(old_seal_id)
    manifest = copy_under_new_seal(signed, folder, keyring, progress, {}, mark)
    return RekeyResult(folder, manifest, old_seal_id)


def copy_folder(package: SignedPackage, output: StrPath | None, suffix: str) -> Path:
    """Where a copy goes, which must be vacant and have room."""
    source = package.folder.resolve()
    folder = user_path(output or source.with_name(f"{source.name}-{suffix}")).resolve()
    check_new_output(folder, source, [source / name for name in package.digests])
    return folder


def copy_under_new_seal(
    signed: SignedPackage,
    folder: Path,
    keyring: Keyring,
    progress: Progress,
    edits: Mapping[str, Callable[[Path], str]],
    mark: MarkRecord | None,
) -> Manifest:
    """Each of `edits` writes the file of its name to a given path, and returns its SHA-256."""
    source, digests = signed.folder.resolve(), dict(signed.digests)
    record, key, root = keyring.keys_of(signed)
    old = Seal(record.package_id, record.seal_id, signed.manifest.shard_header_sha256, key)
    try:
        with staged_package(keyring, folder, overwrite=False) as copy:
            staging = copy.folder
            copied = sorted({*digests, *edits} - {SHARD_FILE, MANIFEST_FILE})
            for done, name in enumerate(copied):
                progress("Copying the open files", done, len(copied))
                if name in edits:
                    digests[name] = edits[name](staging / name)
                else:
                    copy_signed(signed, name, staging, SIGN_AGAIN)
            progress("Sealing under the new key", 0, 1)
            shard = staging / SHARD_FILE
            new = seal_again(source / SHARD_FILE, old, signed.digests[SHARD_FILE], shard)
            manifest = _manifest_under(new, signed)
            (staging / MANIFEST_FILE).write_bytes(manifest)
            digests |= {name: sha256_file(staging / name) for name in (SHARD_FILE, MANIFEST_FILE)}
            authenticate(shard, new, digests[SHARD_FILE])
            (staging / SIGNATURE_FILE).write_bytes(sign_files(digests, record.name, root))
            if mark:  # Before its seal, which must never pass for an unmarked one.
                keyring.merge(StoreContents(catalog=Catalog(marks={new.seal_id: mark})))
            changes = {
                "seal_id": new.seal_id,
                "manifest_sha256": digests[MANIFEST_FILE],
                "created": int(time.time()),
                "rekeyed_from": old.seal_id,
            }
            copy.seal = record.model_copy(update=changes), new.key
    except OSError as error:
        raise SemiOpenError(
            f"{'Marking' if edits else 'Rekeying'} stopped at {error.filename or folder}: "
            f"{error.strerror or error}.",
            "The old package is as it was.",
        ) from error
    return Manifest.parse(manifest, MANIFEST_FILE)


def _manifest_under(seal: Seal, package: SignedPackage) -> bytes:
    """Edited as JSON, so that fields from a later release are kept."""
    data = read_capped(package.folder / MANIFEST_FILE, MAX_METADATA_BYTES)
    if hashlib.sha256(data).hexdigest() != package.manifest_sha256:
        raise IntegrityError(f"In {package.folder}: {MANIFEST_FILE} changed as it was read.")
    fields = json.loads(data) | {"seal_id": seal.seal_id, "shard_header_sha256": seal.header_sha256}
    return json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"
