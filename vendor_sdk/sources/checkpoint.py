"""A vendor's plaintext model, in whichever layout, read a tensor at a time."""

import fnmatch
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from semiopen.formats.errors import SemiOpenWarning, SourceError, UnsupportedModelError
from semiopen.formats.files import StrPath
from semiopen.formats.manifest import MANIFEST_FILE, Source
from semiopen.formats.package import CONFIG_FILE, INDEX_FILE
from semiopen.formats.tensor_files import TensorSource
from semiopen.runtime.enclave.torch_engine.anatomy import (
    build_config,
    causal_lm_class,
    unsupported,
    without_kernels,
)
from semiopen.runtime.enclave.torch_engine.skeleton import TORCH_DTYPES
from semiopen.vendor_sdk.side_files import SIDE_FILE_PATTERNS, copy_side_files
from semiopen.vendor_sdk.sources import meta_layout, tokenizer_files
from semiopen.vendor_sdk.sources.location import Location
from semiopen.vendor_sdk.sources.meta_layout import PARAMS_FILE
from semiopen.vendor_sdk.sources.tokenizer_files import SENTENCEPIECE_FILE
from semiopen.vendor_sdk.sources.weight_files import Computed, open_weights, read_tensor

_BIN_INDEX_FILE = "pytorch_model.bin.index.json"
# In transformers' order of preference.
_ENTRY_FILES = ("model.safetensors", INDEX_FILE, "pytorch_model.bin", _BIN_INDEX_FILE)
_SMALL_FILES = (CONFIG_FILE, PARAMS_FILE, INDEX_FILE, _BIN_INDEX_FILE, *SIDE_FILE_PATTERNS)

UNQUANTISE = "Pack the unquantised model. Customers can quantise the open layers as they load it."


@dataclass(frozen=True)
class Checkpoint:
    side_files: Path  # The tokenizer and the rest, ready for the package.
    source: Source
    config_fields: dict[str, Any]
    config: PreTrainedConfig
    tensors: dict[str, TensorSource]

    def read(self, name: str) -> torch.Tensor:
        return read_tensor(self.tensors[name])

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

    @property
    def layout(self) -> str:
        if meta_layout.PART_FILE.fullmatch(self.weight_files[0]):
            return "meta"
        return "safetensors" if self.weight_files[0].endswith(".safetensors") else "pytorch"

    @property
    def weight_bytes(self) -> int:
        return sum(self.location.sizes[name] for name in self.weight_files)

    @property
    def download_bytes(self) -> int:
        return self.location.bytes_to_download(self.weight_files)

    @contextmanager
    def open(self) -> Iterator[Checkpoint]:
        with ExitStack() as files:
            computed, fields = Computed(), self.config_fields
            paths = self.location.fetch(self.weight_files)
            parts = [open_weights(path, files, computed) for path in paths]
            if self.layout == "meta":
                parts = [meta_layout.join_parts(parts, fields, computed)]
            tensors: dict[str, TensorSource] = {}
            for tensor in (tensor for part in parts for tensor in part):
                if tensors.setdefault(tensor.spec.name, tensor) is not tensor:
                    raise SourceError(f"Two weight files hold tensor {tensor.spec.name}.")
            if tensors and not (fields.get("dtype") or fields.get("torch_dtype")):
                largest = max(tensors.values(), key=lambda tensor: tensor.spec.nbytes)
                dtype = TORCH_DTYPES[largest.spec.dtype]
                if dtype in (torch.float32, torch.float16, torch.bfloat16):
                    fields = fields | {"dtype": str(dtype).removeprefix("torch.")}
            yield Checkpoint(
                self.side_files, self.location.source, fields, build_config(fields), tensors
            )


@contextmanager
def find_model(
    source: StrPath, hub_options: Mapping[str, Any], trust_remote_code: bool = False
) -> Iterator[SourceModel]:
    location = Location(source, hub_options, _SMALL_FILES)
    names = location.sizes
    if MANIFEST_FILE in names:
        raise SourceError(f"{source} is a package already.", "Give the plaintext model.")
    if "adapter_config.json" in names:
        raise UnsupportedModelError(
            f"{source} holds an adapter, not a whole model.",
            "Merge it into its base with PEFT's merge_and_unload, save that, and pack the result.",
        )
    entry = next((name for name in _ENTRY_FILES if name in names), None)
    parts = sorted(filter(meta_layout.PART_FILE.fullmatch, names))
    with tempfile.TemporaryDirectory(prefix="semiopen-") as scratch:
        side_files = Path(scratch)
        if PARAMS_FILE in names and parts and not (entry and CONFIG_FILE in names):
            fields = _meta_fields(location, side_files)
            weight_files = [f"consolidated.{number:02d}.pth" for number in range(len(parts))]
        else:
            fields = _transformers_fields(location, side_files, trust_remote_code)
            weight_files = _weight_files(location, fields.get("transformers_weights") or entry)
        for name in weight_files:
            if name not in names:
                raise SourceError(f"{name} is missing from {source}.", "Fetch the whole model.")
        yield SourceModel(location, side_files, fields, build_config(fields), weight_files)


def _meta_fields(location: Location, side_files: Path) -> dict[str, Any]:
    if SENTENCEPIECE_FILE not in location.sizes:
        raise SourceError(
            f"{location.label} has no {SENTENCEPIECE_FILE}.",
            f"Meta's download puts it one folder up. Copy it beside {PARAMS_FILE}.",
        )
    params = location.read_json(PARAMS_FILE)
    copy_side_files(location.folder, side_files, with_tokenizer=False)
    _write_config(side_files, {"model_type": "llama"})
    path = location.folder / SENTENCEPIECE_FILE
    tokenizer = tokenizer_files.save_sentencepiece_as_plain(path, side_files)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    (side_files / "generation_config.json").write_text(json.dumps(ids))
    return meta_layout.config_fields(params, len(tokenizer)) | ids


def _transformers_fields(
    location: Location, side_files: Path, trust_remote_code: bool
) -> dict[str, Any]:
    if CONFIG_FILE not in location.sizes:
        if fnmatch.filter(location.sizes, "*.gguf"):
            raise UnsupportedModelError(f"{location.label} holds only GGUF weights.", UNQUANTISE)
        raise SourceError(
            f"{location.label} has no {CONFIG_FILE}.",
            f"Give a model in the transformers format, or Meta's {PARAMS_FILE} and .pth files.",
        )
    fields = without_kernels(location.read_json(CONFIG_FILE))
    config = build_config(fields)
    stock_name = causal_lm_class(config).__name__
    if fields.get("quantization_config"):
        raise unsupported(config.model_type, "its weights are quantised", UNQUANTISE)
    if "AutoModelForCausalLM" in (fields.get("auto_map") or {}):
        if stock_name not in (fields.get("architectures") or []):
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
    _write_config(side_files, fields)
    tokenizer_files.gather(location, side_files, trust_remote_code)
    return fields


def _write_config(side_files: Path, fields: dict[str, Any]) -> None:
    """AutoTokenizer picks its class by the config, so it must see what the customer's will."""
    (side_files / CONFIG_FILE).write_text(json.dumps({**fields, "auto_map": {}}))


def _weight_files(location: Location, entry: str | None) -> list[str]:
    if entry is None:
        raise SourceError(
            f"{location.label} has no weights: none of {', '.join(_ENTRY_FILES)}.",
            "Fetch the whole model. Offline, it must be in the cache already.",
        )
    if str(entry) not in location.sizes:
        raise SourceError(f"{CONFIG_FILE} names weights that are not beside it: {entry!r}.")
    if not entry.endswith(".json"):
        return [entry]
    location.fetch([entry])
    weight_map = location.read_json(entry).get("weight_map")
    if not (
        isinstance(weight_map, dict)
        and weight_map
        and all(isinstance(name, str) and Path(name).name == name for name in weight_map.values())
    ):
        raise SourceError(f"{entry} of {location.label} does not map tensors to files beside it.")
    return sorted(set(weight_map.values()))
