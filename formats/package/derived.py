"""A derived package: a customer's open weights beside the vendor's seal."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import StringConstraints

from semiopen.formats.documents import Document, RandomId, Sha256, parse_json_object, since
from semiopen.formats.errors import FormatError
from semiopen.formats.files import open_regular, read_capped
from semiopen.formats.package.file_faults import Fault, changed_files, unlisted_file
from semiopen.formats.package.file_kinds import (
    TOKENIZER_SETTINGS,
    is_tokenizer_file,
    loadable_files,
)
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.package.shard import RESERVED_PREFIX
from semiopen.formats.package.signed import (
    CONFIG_FILE,
    DERIVED_FILE,
    INDEX_FILE,
    MAX_METADATA_BYTES,
    STUB_FILE,
    SignedPackage,
)
from semiopen.formats.package.tensor_files import (
    TensorSource,
    TensorSpec,
    encode_header,
    tensor_sha256,
    tensors_in,
)

STEM_FILE = "model-stem.safetensors"
# Stops a stock loader whose names for the sealed layers are not those in the shard.
TRIPWIRE_FILE = "model-tripwire.safetensors"
VENDOR_FILES = (MANIFEST_FILE, SHARD_FILE, STUB_FILE)  # Signed, and copied unchanged.
# Names an empty tensor after the package's id, for loaders that pass on only tensors.
PACKAGE_PREFIX = RESERVED_PREFIX + "package."
RESTORE_AS_SAVED = "Restore the folder as save_pretrained wrote it."

OWN_FILE = re.compile(
    r"^((generation_)?config\.json|model\.safetensors\.index\.json"
    r"|model-(stem|tripwire|\d{5}-of-\d{5})\.safetensors)$"
)

_OwnFile = Annotated[str, StringConstraints(pattern=OWN_FILE.pattern)]
_NAMES_CODE = re.compile("architectures|auto_map|.*(attn|experts)_implementation.*")

Head = Literal[
    "causal-lm", "bare", "sequence-classification", "token-classification", "question-answering"
]
AUTO_CLASSES: dict[Head, str] = {
    "causal-lm": "AutoModelForCausalLM",
    "bare": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
"""What can stand on a package's layers, and the class of transformers that asks for it."""


class Derivation(Document):
    FORMAT = "semiopen.derived"
    VERSION = 2

    package_id: RandomId
    vendor_config: str  # The signed config.json, whose place this package's own has taken.
    stem: dict[str, str]  # The name in STEM_FILE of each of the manifest's stem tensors.
    files: dict[_OwnFile, Sha256]
    head: Head = since(2, "causal-lm")


@dataclass(frozen=True)
class DerivedPackage:
    signed: SignedPackage
    derivation: Derivation
    sha256: str  # Of DERIVED_FILE, and so of every file that it lists.

    def file_faults(self) -> list[Fault]:
        folder = self.signed.folder
        vendors = {name: self.signed.digests.get(name, "") for name in VENDOR_FILES}
        return changed_files(folder, vendors, "signed", RESTORE_AS_SAVED) + self.own_faults(folder)

    def own_faults(self, folder: Path) -> list[Fault]:
        """Of all in `folder` but the vendor's files, which a reseal is about to replace."""
        own = self.derivation.files
        faults = changed_files(folder, own, "saved", RESTORE_AS_SAVED) + [
            unlisted_file(name, "was not saved with the model")
            for name in model_files(folder)
            if name not in {DERIVED_FILE, *VENDOR_FILES, *own}
        ]
        return faults or [
            Fault(departure, RESTORE_AS_SAVED)
            for departure in self._departures_from_the_vendors(folder)
        ]

    def _departures_from_the_vendors(self, folder: Path) -> list[str]:
        """Anyone can write a list of hashes, so what must be the vendor's is checked on its own."""
        derivation, manifest = self.derivation, self.signed.manifest
        vendor_config = derivation.vendor_config.encode(errors="surrogatepass")
        if derivation.package_id != manifest.package_id:
            return [
                f"The weights were tuned on package {derivation.package_id}, not on "
                f"{manifest.name} {manifest.version} (package {manifest.package_id})."
            ]
        if hashlib.sha256(vendor_config).hexdigest() != self.signed.digests[CONFIG_FILE]:
            return [f"{DERIVED_FILE} does not hold the config that the vendor signed."]
        failures = []
        theirs, ours = (
            parse_json_object(vendor_config, CONFIG_FILE),
            _read_json(folder / CONFIG_FILE),
        )
        if any(ours.get(n) != theirs.get(n) for n in filter(_NAMES_CODE.fullmatch, ours | theirs)):
            failures.append(f"{CONFIG_FILE} names other code than the vendor's.")
        has_settings = (folder / TOKENIZER_SETTINGS).exists()
        if has_settings and _read_json(folder / TOKENIZER_SETTINGS).get("auto_map"):
            failures.append(f"{TOKENIZER_SETTINGS} names code, which a package never holds.")
        places = _read_json(folder / INDEX_FILE).get("weight_map")
        known = [SHARD_FILE, *(name for name in derivation.files if name.endswith(".safetensors"))]
        if not isinstance(places, dict) or any(place not in known for place in places.values()):
            failures.append(f"{INDEX_FILE} names a file that was not saved with the model.")
        elif SHARD_FILE not in places.values():
            failures.append(f"{INDEX_FILE} leaves out {SHARD_FILE}.")
        elif not self._stem_is_the_vendors(folder, places):
            failures.append("The input embedding is not the vendor's.")
        return failures

    def _stem_is_the_vendors(self, folder: Path, places: dict[str, str]) -> bool:
        with open_regular(folder / STEM_FILE) as file:
            tensors = tensors_in(file.fileno(), STEM_FILE)
            for signed_name, digest in self.signed.manifest.stem_tensors.items():
                name = self.derivation.stem.get(signed_name, "")
                if places.get(name) != STEM_FILE or name not in tensors:
                    return False
                if tensor_sha256(tensors[name]) != digest:
                    return False
        return True


def _read_json(path: Path) -> dict[str, object]:
    return parse_json_object(read_capped(path, MAX_METADATA_BYTES), path.name)


def write_stem(path: Path, vendors: dict[str, TensorSource], package_id: str) -> None:
    """The vendor's own bytes, whatever dtype the model is held in."""
    specs = [source.spec.model_copy(update={"name": name}) for name, source in vendors.items()]
    specs.append(TensorSpec(name=PACKAGE_PREFIX + package_id, dtype="U8", shape=[0]))
    with path.open("xb") as file:
        file.write(encode_header(specs, {"format": "pt"}))
        for source in vendors.values():
            file.writelines(source.pieces())


def model_files(folder: Path) -> list[str]:
    """What a loader would read, less the tokenizer. Trainers write that after the model, so no
    list that the model made can hold it.
    """
    return [name for name in loadable_files(folder) if not is_tokenizer_file(name)]


def open_derived(signed: SignedPackage) -> DerivedPackage | None:
    """None for a vendor's own package."""
    if not os.path.lexists(signed.folder / DERIVED_FILE):
        return None
    return DerivedPackage(signed, *read_derivation(signed.folder))


def read_derivation(folder: Path) -> tuple[Derivation, str]:
    """With the digest of its file."""
    path = folder / DERIVED_FILE
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file.")
    data = read_capped(path, MAX_METADATA_BYTES)
    derivation = Derivation.parse(data, DERIVED_FILE)
    for name in (CONFIG_FILE, INDEX_FILE, STEM_FILE):
        if name not in derivation.files:
            raise FormatError(f"{DERIVED_FILE} does not cover {name}.")
    return derivation, hashlib.sha256(data).hexdigest()
