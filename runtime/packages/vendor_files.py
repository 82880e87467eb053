"""The files that a saved fine-tune takes from the package that its model was loaded from."""

import contextlib
import weakref
from pathlib import Path
from typing import Any, Self

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import IntegrityError
from semiopen.formats.files import copy_hashing, open_regular, sha256_file, stays_inside
from semiopen.formats.package.derived import STEM_FILE, VENDOR_FILES, DerivedPackage, Head
from semiopen.formats.package.file_kinds import (
    is_tokenizer_file,
    loadable_files,
    loader_would_read,
    may_be_legal_text,
)
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import CONFIG_FILE, DERIVED_FILE, INDEX_FILE, SignedPackage
from semiopen.formats.package.tensor_files import TensorSource, tensors_in


def belongs_to_the_model(folder: Path, name: str, package: SignedPackage) -> bool:
    """A link in someone else's fine-tune could lead to any of one's own files."""
    path = folder / name
    beside_the_listing = (folder / DERIVED_FILE).resolve().parent / name
    return (
        stays_inside(folder, name)
        or (is_tokenizer_file(name) and path.resolve() == beside_the_listing)
        or sha256_file(path) == package.digests.get(name)
    )


class VendorFiles:
    """Holds them open, since Trainer deletes old checkpoints and a model may come from one."""

    def __init__(self, package: SignedPackage, derived: DerivedPackage | None) -> None:
        self.folder, self.manifest = package.folder, package.manifest
        self._digests = package.digests
        self._tensors: dict[str, dict[str, TensorSource]] = {}
        places = parse_json_object((self.folder / INDEX_FILE).read_bytes(), INDEX_FILE)[
            "weight_map"
        ]
        self.sealed_names = [name for name, place in places.items() if place == SHARD_FILE]
        self.head: Head = derived.derivation.head if derived else "causal-lm"
        if derived:
            self.vendor_config = derived.derivation.vendor_config
            self._stem = {name: (STEM_FILE, own) for name, own in derived.derivation.stem.items()}
        else:
            self.vendor_config = (self.folder / CONFIG_FILE).read_bytes().decode()
            self._stem = {name: (places[name], name) for name in self.manifest.stem_tensors}
        legal = (n for n in self._digests if may_be_legal_text(n) and not loader_would_read(n))
        self.tokenizer_files, self.legal_files = (
            [
                name
                for name in names
                if (self.folder / name).is_file()
                and (not derived or belongs_to_the_model(self.folder, name, package))
            ]
            for names in (filter(is_tokenizer_file, loadable_files(self.folder)), legal)
        )
        names = {
            SIGNATURE_FILE,
            *VENDOR_FILES,
            *self.tokenizer_files,
            *self.legal_files,
            *(place for place, _ in self._stem.values()),
        }
        with contextlib.ExitStack() as stack:
            self._files = {n: stack.enter_context(open_regular(self.folder / n)) for n in names}
            weakref.finalize(self, stack.pop_all().close)

    @property
    def stored_stem(self) -> list[str]:
        """The names of the stem's tensors in this folder's files."""
        return [name for _, name in self._stem.values()]

    def stem_tensor(self, signed_name: str) -> TensorSource:
        place, name = self._stem[signed_name]
        if place not in self._tensors:
            self._tensors[place] = tensors_in(self._files[place].fileno(), place)
        return self._tensors[place][name]

    def copy(self, name: str, folder: Path) -> None:
        digest = copy_hashing(self._files[name].fileno(), folder / name)
        if name in VENDOR_FILES and digest != self._digests[name]:
            raise self.changed(name)

    def changed(self, name: str) -> IntegrityError:
        return IntegrityError(
            f"In {self.folder}: {name} has changed since the model was loaded.",
            "Restore it, or keep the weights with safetensors.torch.save_model.",
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
