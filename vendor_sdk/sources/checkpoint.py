"""A vendor's plaintext model, in whichever layout, read a tensor at a time."""

import fnmatch
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from semiopen.formats.errors import SemiOpenWarning, SourceError, UnsupportedModelError
from semiopen.formats.files import StrPath, nearest_existing, require_room
from semiopen.formats.package.manifest import MANIFEST_FILE, Source
from semiopen.formats.package.signed import CONFIG_FILE, INDEX_FILE
from semiopen.formats.package.tensor_files import TensorSource, tensor_sha256
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES
from semiopen.runtime.architecture.stack import (
    build_config,
    causal_lm_class,
    unsupported,
    without_kernels,
)
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE
from semiopen.vendor_sdk.plain_files.card import note_text_only
from semiopen.vendor_sdk.sources import meta_layout, tokenizer_files
from semiopen.vendor_sdk.sources.extra_files import choose_extras
from semiopen.vendor_sdk.sources.location import Location, files_in
from semiopen.vendor_sdk.sources.meta_layout import PARAMS_FILE
from semiopen.vendor_sdk.sources.side_files import copy_files, copy_side_files
from semiopen.vendor_sdk.sources.tokenizer_files import SENTENCEPIECE_FILE
from semiopen.vendor_sdk.sources.weight_files import Computed, open_weights, read_tensor
from semiopen.vendor_sdk.sources.wrappers import Wrapper, is_wrapper

_BIN_INDEX_FILE = "pytorch_model.bin.index.json"
# In transformers' order of preference.
_ENTRY_FILES = ("model.safetensors", INDEX_FILE, "pytorch_model.bin", _BIN_INDEX_FILE)
_LANDMARKS = (CONFIG_FILE, PARAMS_FILE, SETTINGS_FILE)
_MAX_META_PARTS = 16
# What torch.compile, FSDP and activation checkpointing put into names, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = ("module.", "base_model.model.", "_forward_module.")  # DDP, PEFT and Lightning.
_FLOATS = ("F32", "F16", "BF16")
UNQUANTISE = "Pack the unquantised model. Customers can quantise the open layers as they load it."


@dataclass(frozen=True)
class Checkpoint:
    side_files: Path  # The tokenizer and the rest, ready for the package.
    source: Source
    config_fields: dict[str, Any]
    config: PreTrainedConfig
    tensors: dict[str, TensorSource]
    tower_tensors: list[str] = field(default_factory=list)  # Of a multimodal source; left out.
    base: "Checkpoint | None" = None  # If the source is an adapter: the model before the merge.
    # The SHA-256 of each tensor that has been hashed so far, so that none is hashed twice.
    hashes: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def read(self, name: str) -> torch.Tensor:
        return read_tensor(self.tensors[name])

    def sha256(self, name: str) -> str:
        if name not in self.hashes:
            self.hashes[name] = tensor_sha256(self.tensors[name])
        return self.hashes[name]

    def tokenizer(self) -> Any:
        return tokenizer_files.load_tokenizer(self.side_files)


@dataclass(frozen=True)
class SourceModel:
    """All that can be known of a model, and refused, before its weights are fetched."""

    location: Location
    side_files: Path
    config_fields: dict[str, Any]
    config: PreTrainedConfig
    weight_files: list[str]
    weight_index: str  # The file that says how to read them, which may be the only one of them.
    wrapper: Wrapper | None = None  # If the source is multimodal. The config is its text model's.
    base: "SourceModel | None" = None  # If the source is an adapter.

    @property
    def base_name(self) -> str | None:
        return self.base.location.label if self.base else None

    @property
    def towers(self) -> list[str]:
        return self.wrapper.towers if self.wrapper else []

    @property
    def layout(self) -> str:
        if meta_layout.PART_FILE.fullmatch(self.weight_files[0]):
            return "meta"
        return "safetensors" if self.weight_files[0].endswith(".safetensors") else "pytorch"

    @property
    def weight_bytes(self) -> int:
        return sum(map(self.location.size, self.weight_files))

    @property
    def text_bytes(self) -> int:
        """An estimate of how much of the weights is the text model's."""
        return int(self.weight_bytes * (self.wrapper.text_share if self.wrapper else 1))

    @property
    def download_bytes(self) -> int:
        return self.location.bytes_to_download(self.weight_files)

    @property
    def download_folder(self) -> Path:
        return self.location.folder

    def require_room(self, output: Path | None = None, output_bytes: int = 0) -> int:
        """Raise unless the download fits, and the output too. Returns the room at `output`."""
        hint = "Free some, or move the output (-o) or the hub's cache (HF_HOME) to another disk."
        cache, output = self.download_folder, output or self.download_folder
        require_room(cache, self.download_bytes, hint)
        is_one_disk = len({nearest_existing(path).stat().st_dev for path in (cache, output)}) == 1
        return require_room(output, output_bytes + self.download_bytes * is_one_disk, hint)

    def add_extras(self, include: Sequence[str]) -> list[str]:
        """Gather what the card links to and `include` matches. Returns the files left out."""
        taken = {*files_in(self.side_files), *self.weight_files, self.weight_index}
        extras = choose_extras(self.location, include, taken)
        copy_files(self.location.folder, extras, self.side_files)
        return sorted(self.location.names - taken - set(extras))

    @contextmanager
    def open(self) -> Iterator[Checkpoint]:
        with ExitStack() as files:
            computed, fields = Computed(), self.config_fields
            names = self.location.fetch(self.weight_files)
            self.location.keep_for_offline_use(has_weights=True)
            parts = [open_weights(self.location.folder / name, files, computed) for name in names]
            if self.layout == "meta":
                parts = [meta_layout.join_parts(parts, fields, computed)]
            tensors: dict[str, TensorSource] = {}
            for tensor in without_training_prefixes([tensor for part in parts for tensor in part]):
                if tensors.setdefault(tensor.spec.name, tensor) is not tensor:
                    raise SourceError(f"Two weight files hold tensor {tensor.spec.name}.")
            left_out: list[str] = []
            if self.wrapper:
                tensors, left_out, fields = self.wrapper.split(tensors, fields)
            floats = [tensor.spec for tensor in tensors.values() if tensor.spec.dtype in _FLOATS]
            if floats and not (fields.get("dtype") or fields.get("torch_dtype")):
                dtype = TORCH_DTYPES[max(floats, key=lambda spec: spec.nbytes).dtype]
                fields = fields | {"dtype": str(dtype).removeprefix("torch.")}
            source, config = self.location.source, build_config(fields)
            yield Checkpoint(self.side_files, source, fields, config, tensors, left_out)


def locate(source: StrPath, hub: Hub) -> Location:
    location = Location(source, hub, _LANDMARKS)
    location.look_for([*_LANDMARKS, MANIFEST_FILE, *_ENTRY_FILES])
    if MANIFEST_FILE in location.names:
        raise SourceError(f"{source} is a package already.", "Give the plaintext model.")
    return location


def holds_a_model(location: Location) -> bool:
    return not location.names.isdisjoint([*_ENTRY_FILES, PARAMS_FILE])


def look_for_weights(location: Location) -> None:
    """Ask a hub that lists no files for those of the usual names."""
    location.look_for(_meta_parts(_MAX_META_PARTS))
    for entry in location.look_for(_ENTRY_FILES)[:1]:
        location.look_for(_weight_files(location, entry))


def find_model(
    source: StrPath, hub: Hub, trust_remote_code: bool = False
) -> AbstractContextManager[SourceModel]:
    """For a source that is known to be a whole model. `find_source` also takes an adapter."""
    return read_model(locate(source, hub), trust_remote_code)


@contextmanager
def read_model(location: Location, trust_remote_code: bool) -> Iterator[SourceModel]:
    source, names = location.label, location.names
    entry = next((name for name in _ENTRY_FILES if name in names), None)
    if PARAMS_FILE in names:
        location.look_for([SENTENCEPIECE_FILE, *_meta_parts(_MAX_META_PARTS)])
    parts = sorted(filter(meta_layout.PART_FILE.fullmatch, names))
    with tempfile.TemporaryDirectory(prefix="semiopen-") as scratch:
        side_files = Path(scratch)
        if PARAMS_FILE in names and parts and not (entry and CONFIG_FILE in names):
            fields, wrapper = _meta_fields(location, side_files), None
            index, weight_files = PARAMS_FILE, _meta_parts(len(parts))
        else:
            fields, wrapper = _transformers_fields(location, side_files, trust_remote_code)
            named = location.read_json(CONFIG_FILE).get("transformers_weights")
            index = _weight_index(location, named or entry)
            weight_files = _weight_files(location, index)
        if missing := sorted(set(weight_files) - set(location.look_for(weight_files))):
            raise SourceError(f"{missing[0]} is missing from {source}.", "Fetch the whole model.")
        location.keep_for_offline_use(has_weights=False)
        config = build_config(fields)
        yield SourceModel(location, side_files, fields, config, weight_files, index, wrapper)


def without_training_prefixes(tensors: list[TensorSource]) -> list[TensorSource]:
    """Under the names that the model had before a training tool wrapped it."""
    names = [_WRAPPER.sub("", tensor.spec.name) for tensor in tensors]
    while shared := [p for p in _OUTER_WRAPPERS if names and all(n.startswith(p) for n in names)]:
        names = [name.removeprefix(shared[0]) for name in names]
    return [tensor.renamed(name) for tensor, name in zip(tensors, names, strict=True)]


def _meta_parts(count: int) -> list[str]:
    return [f"consolidated.{number:02d}.pth" for number in range(count)]


def _meta_fields(location: Location, side_files: Path) -> dict[str, Any]:
    if SENTENCEPIECE_FILE not in location.names:
        raise SourceError(
            f"{location.label} has no {SENTENCEPIECE_FILE}.",
            f"Meta's download puts it one folder up. Copy it beside {PARAMS_FILE}.",
        )
    params = location.read_json(PARAMS_FILE)
    copy_side_files(location, side_files, with_tokenizer=False)
    write_config(side_files, {"model_type": "llama"})
    location.fetch([SENTENCEPIECE_FILE])
    path = location.folder / SENTENCEPIECE_FILE
    tokenizer = tokenizer_files.save_sentencepiece_as_plain(path, side_files)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    (side_files / "generation_config.json").write_text(json.dumps(ids))
    return meta_layout.config_fields(params, len(tokenizer)) | ids


def _transformers_fields(
    location: Location, side_files: Path, trust_remote_code: bool
) -> tuple[dict[str, Any], Wrapper | None]:
    if CONFIG_FILE not in location.names:
        if fnmatch.filter(location.names, "*.gguf"):
            raise UnsupportedModelError(f"{location.label} holds only GGUF weights.", UNQUANTISE)
        raise SourceError(
            f"{location.label} has no {CONFIG_FILE}.",
            f"Give a model in the transformers format, or Meta's {PARAMS_FILE} and .pth files.",
        )
    given = without_kernels(location.read_json(CONFIG_FILE))
    config = build_config(given)
    wrapper = Wrapper(given) if is_wrapper(config) else None
    fields = wrapper.text_fields if wrapper else given
    stock_name = (type(wrapper.model) if wrapper else causal_lm_class(config)).__name__
    if "AutoModelForCausalLM" in (given.get("auto_map") or {}):
        if stock_name not in (given.get("architectures") or []):
            raise unsupported(
                config.model_type,
                "it needs custom code, which the enclave never runs",
                f"If {stock_name} computes the same, remove auto_map from {CONFIG_FILE}.",
            )
        # Many official repos still carry the code that they had before transformers took it in.
        warnings.warn(
            f"The repo has its own {stock_name}, which is not run or compared: the package uses "
            "transformers' class of that name.",
            SemiOpenWarning,
            stacklevel=2,
        )
    for name, left_on in (("output_attentions", True), ("return_dict", False)):
        if fields.get(name) is left_on:
            del fields[name]
            message = f"The package's {CONFIG_FILE} leaves out {name}, with which it could not run."
            warnings.warn(message, SemiOpenWarning, stacklevel=2)
    write_config(side_files, given)
    tokenizer_files.gather(location, side_files, trust_remote_code)
    if wrapper:
        with tokenizer_files.without_processor(location, side_files):
            write_config(side_files, fields)
        note_text_only(side_files, wrapper.towers)
    return fields, wrapper


def write_config(side_files: Path, fields: dict[str, Any]) -> None:
    """AutoTokenizer picks its class by the config, so it must see what the customer's will."""
    (side_files / CONFIG_FILE).write_text(json.dumps({**fields, "auto_map": {}}))


def _weight_index(location: Location, entry: str | None) -> str:
    if entry is None:
        raise SourceError(
            f"{location.label} has no weights: none of {', '.join(_ENTRY_FILES)}.",
            "Fetch the whole model. Offline, it must be in the cache already.",
        )
    if "/" in str(entry) or not location.look_for([str(entry)]):
        raise SourceError(f"{CONFIG_FILE} names weights that are not beside it: {entry!r}.")
    return entry


def _weight_files(location: Location, entry: str) -> list[str]:
    if not entry.endswith(".json"):
        return [entry]
    weight_map = location.read_json(entry).get("weight_map")
    if not (
        isinstance(weight_map, dict)
        and weight_map
        and all(isinstance(name, str) and Path(name).name == name for name in weight_map.values())
    ):
        raise SourceError(f"{entry} of {location.label} does not map tensors to files beside it.")
    return sorted(set(weight_map.values()))
