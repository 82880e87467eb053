"""Checking a package folder against its signature."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import (
    FormatError,
    IntegrityError,
    SignerError,
    SourceError,
    WrongPackageError,
)
from semiopen.formats.files import read_capped, write_json
from semiopen.formats.package.file_faults import (
    FETCH_AGAIN,
    Fault,
    changed_files,
    known_cause,
    refuse_faults,
    unlisted_file,
)
from semiopen.formats.package.file_kinds import loadable_files
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE, Manifest
from semiopen.formats.package.signature import SIGNATURE_FILE, signed_digests
from semiopen.formats.signing import PublicKey

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
INDEX_FILE = "model.safetensors.index.json"
STUB_FILE = "modeling_semiopen.py"
DERIVED_FILE = "semiopen-derived.json"
RESEAL_FOLDER = ".semiopen-reseal"  # There only while a new seal's files are being moved in.
SAVED_FOLDER = ".semiopen-saved"  # Holds a whole fine-tune while its files are being moved in.
MAX_METADATA_BYTES = 16 << 20


@dataclass(frozen=True)
class ExpectedPackage:
    """The package that a licence or an enclave goes with."""

    name: str
    version: str
    package_id: str
    seal_ids: tuple[str, ...]
    revision: str | None


def pinning_hint(revision: str | None) -> str:
    pin = f"Pin revision {revision!r}" if revision else "Pin the revision that holds the former"
    return f"{pin}, with revision= or --revision, or ask the vendor for a licence for this one."


@dataclass(frozen=True)
class SignedPackage:
    """A folder whose manifest is signed by the root key it names. Other files are not yet read."""

    folder: Path
    manifest: Manifest
    digests: dict[str, str]

    @property
    def manifest_sha256(self) -> str:
        return self.digests[MANIFEST_FILE]

    def require_signer(self, key: PublicKey, origin: str) -> None:
        signer = self.manifest.root
        if signer != key:
            raise SignerError(
                f"The package is signed by {signer.fingerprint}, "
                f"but {origin} is {key.fingerprint}.",
                "Check that both came from the same vendor.",
            )

    def require_seal(self, wanted: ExpectedPackage, whose: str) -> None:
        """`whose` opens the message, as in "The licence is for"."""
        own = self.manifest
        if own.package_id != wanted.package_id:
            message = (
                f"{whose} {wanted.name} {wanted.version} (package {wanted.package_id}), "
                f"but this is {own.name} {own.version} (package {own.package_id})."
            )
        elif own.seal_id not in wanted.seal_ids:
            message = (
                f"{whose} {wanted.name} {wanted.version} under seal {wanted.seal_ids[-1]}, "
                f"but this is {own.name} {own.version} under seal {own.seal_id}. "
                "`semiopen reseal` moves a fine-tune between the two."
            )
        else:
            return
        error = WrongPackageError(message, pinning_hint(wanted.revision))
        error.seal_ids, error.revision = wanted.seal_ids, wanted.revision
        raise error

    def file_faults(self, remedy: str = FETCH_AGAIN) -> list[Fault]:
        """One for each file that is missing, changed, or unsigned yet loadable."""
        return changed_files(self.folder, self.digests, "signed", remedy) + [
            unlisted_file(name, "is not signed")
            for name in loadable_files(self.folder)
            if name not in self.digests
        ]


def write_index(folder: Path, places: dict[str, str], total_bytes: int) -> None:
    """`places` gives the file of each tensor, and must list the sealed shard's too."""
    index = {"metadata": {"total_size": total_bytes}, "weight_map": places}
    write_json(folder / INDEX_FILE, index, sort_keys=True)


def refuse_unfinished(folder: Path) -> None:
    if (folder / SAVED_FOLDER).exists():
        raise IntegrityError(
            f"The last save to {folder} was interrupted. "
            f"That fine-tune is whole in {folder / SAVED_FOLDER}.",
            f"Load it from there, and save it to {folder} again.",
        )


def open_package(folder: Path) -> SignedPackage:
    refuse_unfinished(folder)
    if (folder / RESEAL_FOLDER).exists():
        raise IntegrityError(
            f"{folder} is part of the way through a reseal. Its weights are whole.",
            "Run `semiopen reseal` on it again.",
        )
    if not folder.exists():
        raise SourceError(
            f"There is no folder {folder}.",
            "Fetch a hub's package with `hf download REPO --revision TAG --local-dir DIR`.",
        )
    causes = (known_cause(folder, name) for name in (MANIFEST_FILE, SIGNATURE_FILE, DERIVED_FILE))
    refuse_faults(folder, list(filter(None, causes)))
    if not (folder / MANIFEST_FILE).exists():
        raise SourceError(
            f"{folder} is not a semiopen package: it has no {MANIFEST_FILE}.",
            _where_the_package_is(folder),
        )
    manifest_bytes = read_capped(folder / MANIFEST_FILE, MAX_METADATA_BYTES)
    # Parsed first only to learn its version and key; the digest below covers these same bytes.
    manifest = Manifest.parse(manifest_bytes, MANIFEST_FILE)
    if not (folder / SIGNATURE_FILE).exists():
        raise IntegrityError(f"In {folder}: {SIGNATURE_FILE} is missing.", FETCH_AGAIN)
    signature = read_capped(folder / SIGNATURE_FILE, MAX_METADATA_BYTES)
    digests = signed_digests(signature, manifest.root)
    if digests.get(MANIFEST_FILE) != hashlib.sha256(manifest_bytes).hexdigest():
        changed = Fault(f"{MANIFEST_FILE} was changed after it was signed.", FETCH_AGAIN)
        cause = known_cause(folder, MANIFEST_FILE, digests.get(MANIFEST_FILE))
        refuse_faults(folder, [cause or changed])
    for name in (SHARD_FILE, CONFIG_FILE, INDEX_FILE):
        if name not in digests:
            raise FormatError(f"{SIGNATURE_FILE} does not cover {name}.")
    return SignedPackage(folder, manifest, digests)


def _where_the_package_is(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "This is an adapter. Load its package, and give this folder to `load_adapter`."
    if (folder / SHARD_FILE).exists():
        return FETCH_AGAIN
    for pattern in (f"*/{MANIFEST_FILE}", f"snapshots/*/{MANIFEST_FILE}"):
        if found := sorted(folder.glob(pattern)):
            return f"There is one in {found[-1].parent}."
    return "Give the folder that `semiopen pack` wrote."
