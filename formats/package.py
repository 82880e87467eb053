"""Checking a package folder against its signature."""

import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from semiopen.formats.errors import (
    FormatError,
    IntegrityError,
    SignerError,
    SourceError,
    WrongPackageError,
)
from semiopen.formats.files import read_capped, sha256_file
from semiopen.formats.manifest import MANIFEST_FILE, SHARD_FILE, Manifest
from semiopen.formats.oms import SIGNATURE_FILE, signed_digests
from semiopen.formats.signing import PublicKey

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"
INDEX_FILE = "model.safetensors.index.json"
STUB_FILE = "modeling_semiopen.py"
DERIVED_FILE = "semiopen-derived.json"
RESEAL_FOLDER = ".semiopen-reseal"  # There only while a new seal's files are being moved in.
FETCH_AGAIN = "Fetch the package again from the vendor."
LOADER_WOULD_READ = "a loader would read it."
MAX_METADATA_BYTES = 16 << 20
TOKENIZER_PATTERNS = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)

_LEGAL_TEXT = re.compile(
    r"(licen[cs]e|notice|copying|use_policy)s?([-_.](model|code|weights|apache|mit|[\d.]*\d))*"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_LOADER_FOLDERS = ("additional_chat_templates", "custom_generate")
_LOADER_FILE = re.compile(
    r""".*\.(safetensors|gguf|distcp|py|jinja|model|tiktoken|index\.json)
      | (pytorch_model|adapter_model).*\.bin
      | .*config\.json | tokenizer.*\.(json|model\..*) | vocab\.(json|txt) | merges\.txt
      | (added_tokens|special_tokens_map|chat_template|tekken|semiopen-derived)\.json
      | \.metadata""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Wanted:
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

    def require_seal(self, wanted: Wanted, whose: str) -> None:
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

    def file_failures(self) -> list[str]:
        """One sentence for each file that is missing, changed, or unsigned yet loadable."""
        return changed_files(self.folder, self.digests, "signed") + [
            f"{name!r} is not signed, and {LOADER_WOULD_READ}"
            for name in loadable_files(self.folder)
            if name not in self.digests
        ]

    def require_intact(self) -> None:
        if failures := self.file_failures():
            raise IntegrityError(f"In {self.folder}: {' '.join(failures)}", FETCH_AGAIN)


def changed_files(folder: Path, digests: Mapping[str, str], after: str) -> list[str]:
    def failure(name: str) -> str | None:
        if not (folder / name).is_file():
            return f"{name} is missing."
        if sha256_file(folder / name) != digests[name]:
            return f"{name} was changed after it was {after}."
        return None

    with ThreadPoolExecutor(4) as pool:
        return list(filter(None, pool.map(failure, digests)))


def loadable_files(folder: Path) -> list[str]:
    paths = list(folder.iterdir())
    for name in _LOADER_FOLDERS:
        paths += [path for path in (folder / name).rglob("*") if not path.is_dir()]
    names = (path.relative_to(folder).as_posix() for path in paths)
    return sorted(filter(loader_would_read, names))


def is_tokenizer_file(name: str) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in TOKENIZER_PATTERNS)


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))


def is_legal_text(name: str) -> bool:
    return _LEGAL_TEXT.fullmatch(name) is not None


def loader_would_read(name: str) -> bool:
    """Whether a file at this path fails a package's check unless it is signed."""
    top, slash, _ = name.partition("/")
    if slash and top in _LOADER_FOLDERS:
        return True
    # macOS leaves a "._" twin beside each file that it copies, and no loader reads those.
    return _LOADER_FILE.fullmatch(top) is not None and not top.startswith("._")


def open_package(folder: Path) -> SignedPackage:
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
    if not (folder / MANIFEST_FILE).exists():
        raise SourceError(
            f"{folder} is not a semiopen package: it has no {MANIFEST_FILE}.",
            "Give the folder that `semiopen pack` wrote.",
        )
    manifest_bytes = read_capped(folder / MANIFEST_FILE, MAX_METADATA_BYTES)
    # Parsed first only to learn its version and key; the digest below covers these same bytes.
    manifest = Manifest.parse(manifest_bytes, MANIFEST_FILE)
    if not (folder / SIGNATURE_FILE).exists():
        raise IntegrityError(f"In {folder}: {SIGNATURE_FILE} is missing.", FETCH_AGAIN)
    signature = read_capped(folder / SIGNATURE_FILE, MAX_METADATA_BYTES)
    digests = signed_digests(signature, manifest.root)
    if digests.get(MANIFEST_FILE) != hashlib.sha256(manifest_bytes).hexdigest():
        raise IntegrityError(
            f"In {folder}: {MANIFEST_FILE} was changed after it was signed.", FETCH_AGAIN
        )
    for name in (SHARD_FILE, CONFIG_FILE, INDEX_FILE):
        if name not in digests:
            raise FormatError(f"{SIGNATURE_FILE} does not cover {name}.")
    return SignedPackage(folder, manifest, digests)
