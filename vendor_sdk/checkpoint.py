"""A vendor's plaintext model, read a tensor at a time."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig

from semiopen.formats.errors import SourceError
from semiopen.formats.files import StrPath, open_regular, read_at, read_capped, user_path
from semiopen.formats.manifest import MANIFEST_FILE, Source
from semiopen.formats.package import CONFIG_FILE, INDEX_FILE
from semiopen.formats.tensor_files import TensorSource, parse_header, read_header_bytes
from semiopen.runtime.enclave.torch_engine.anatomy import (
    build_config,
    causal_lm_class,
    unsupported,
)
from semiopen.runtime.enclave.torch_engine.skeleton import view_as_tensor
from semiopen.runtime.hub import local_folder
from semiopen.vendor_sdk.side_files import SIDE_FILE_PATTERNS

_SINGLE_FILE = "model.safetensors"
_MAX_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    source: Source
    config_fields: dict[str, Any]
    config: PreTrainedConfig
    tensors: dict[str, TensorSource]

    def read(self, name: str) -> torch.Tensor:
        """A private copy. Mapping the file would leave every page that was read resident."""
        tensor = self.tensors[name]
        data = torch.empty(tensor.spec.nbytes, dtype=torch.uint8).numpy().data
        tensor.read(data, 0)
        return view_as_tensor(tensor.spec, data)

    def tokenizer(self) -> Any:
        hint = "Save the tokenizer into the model's folder, or give --layers to skip SOLID."
        # With no files, transformers makes an empty tokenizer and does not complain.
        if not any(self.folder.glob("tokenizer*")) and not any(self.folder.glob("vocab.*")):
            raise SourceError(f"{self.source.name} has no tokenizer.", hint)
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises bare exceptions.
            reason = str(error).strip().partition("\n")[0]
            raise SourceError(f"The tokenizer cannot be loaded: {reason}", hint) from error


@contextmanager
def open_checkpoint(source: StrPath, revision: str | None = None) -> Iterator[Checkpoint]:
    """Open a folder or a hub repo. From a hub, weights come only once the config is accepted."""
    is_local = user_path(source).is_dir()
    if is_local and revision is not None:
        raise SourceError(f"{source} is a folder, so it has no revisions.")
    small_files = [CONFIG_FILE, INDEX_FILE, MANIFEST_FILE, *SIDE_FILE_PATTERNS]
    folder = local_folder(source, {"revision": revision}, small_files)
    if (folder / MANIFEST_FILE).exists():
        raise SourceError(f"{source} is a package already.", "Give the plaintext model.")
    if not (folder / CONFIG_FILE).exists():
        raise SourceError(
            f"{source} has no {CONFIG_FILE}.", "Give a model saved in the transformers format."
        )
    fields = _read_json(folder / CONFIG_FILE)
    config = build_config(fields)
    causal_lm_class(config)
    if fields.get("quantization_config"):
        raise unsupported(config.model_type, "its weights are quantised")
    if "AutoModelForCausalLM" in (fields.get("auto_map") or {}) and not any(
        name == causal_lm_class(config).__name__ for name in fields.get("architectures") or []
    ):
        raise unsupported(config.model_type, "it needs custom code, which the enclave never runs")

    # A folder's own name only: the rest of its path is no customer's business.
    origin = Source.from_fields(
        {"name": Path(os.path.abspath(folder)).name, "revision": None}
        if is_local
        else {"name": str(source), "revision": folder.name},
        "The source's name",
    )
    file_names = _weight_files(folder)
    if not is_local:
        local_folder(source, {"revision": origin.revision}, file_names)
    with ExitStack() as files:
        tensors: dict[str, TensorSource] = {}
        for name in file_names:
            for tensor in _open_weights(folder / name, files):
                if tensors.setdefault(tensor.spec.name, tensor) is not tensor:
                    raise SourceError(f"Two files of {source} hold tensor {tensor.spec.name}.")
        yield Checkpoint(folder, origin, fields, config, tensors)


def _read_json(path: Path) -> dict[str, Any]:
    """As leniently as transformers does: real configs repeat keys and hold Infinity."""
    try:
        fields = json.loads(read_capped(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise SourceError(f"{path} is not a JSON object.")
    return fields


def _weight_files(folder: Path) -> list[str]:
    """The files that transformers would load: a single one in preference to an index."""
    if (folder / _SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [_SINGLE_FILE]
    weight_map = _read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise SourceError(f"{folder / INDEX_FILE} does not map tensors to files beside it.")
    return sorted(set(weight_map.values()))


def _open_weights(path: Path, files: ExitStack) -> Iterator[TensorSource]:
    if not path.exists():
        raise SourceError(f"{path} is missing.", "The weights must be whole, and in safetensors.")
    descriptor = files.enter_context(open_regular(path)).fileno()
    if os.pread(descriptor, 23, 0) == b"version https://git-lfs":
        raise SourceError(f"{path} is a Git LFS pointer, not the weights.", "Run `git lfs pull`.")
    raw = read_header_bytes(descriptor, str(path))

    def read(start: int, into: memoryview, offset: int) -> None:
        read_at(descriptor, into, start + offset, str(path))

    for spec, start in parse_header(raw, os.fstat(descriptor).st_size, str(path)).tensors:
        yield TensorSource(spec, functools.partial(read, start))
