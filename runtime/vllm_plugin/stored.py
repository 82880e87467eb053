"""The model that a package's files describe, as transformers would build it."""

import functools
import json
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from transformers import PreTrainedConfig
from vllm.config import CompilationMode, set_current_vllm_config

from semiopen.formats.errors import IntegrityError, UnsupportedModelError
from semiopen.formats.package.derived import STEM_FILE, TRIPWIRE_FILE
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.shard import RESERVED_PREFIX
from semiopen.formats.package.signed import CONFIG_FILE, INDEX_FILE
from semiopen.formats.package.tensor_files import TensorSpec, tensors_in
from semiopen.runtime.architecture.heads import body_prefix
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.stack import build_config
from semiopen.runtime.packages.opening import OpenedPackage

_USE_TRANSFORMERS = "Load it with SemiOpenModel."


class StoredModel:
    def __init__(self, package: OpenedPackage) -> None:
        self._folder, self._derived = package.signed.folder, package.derived
        self.manifest = package.signed.manifest

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        return build_config(json.loads((self._folder / CONFIG_FILE).read_bytes()))

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        # Once vLLM's Transformers backend has used a class, that class asks whether to compile.
        uncompiled = SimpleNamespace(
            model_config=SimpleNamespace(hf_config=self.config, max_model_len=0),
            compilation_config=SimpleNamespace(mode=CompilationMode.NONE),
        )
        with set_current_vllm_config(uncompiled):
            return Skeleton(self.config, torch.float32, "meta")

    def open_files(self) -> list[str]:
        places = json.loads((self._folder / INDEX_FILE).read_bytes())["weight_map"]
        return sorted(set(places.values()) - {SHARD_FILE, TRIPWIRE_FILE})

    def stem_names(self) -> set[str]:
        """The model's names for all below layer 0. A tied matrix may be signed as the head."""
        model, keys = self.skeleton.model, self.skeleton.keys
        embedding = model.get_input_embeddings().weight
        names = {name for name, tensor in model.named_parameters() if tensor is embedding}
        names |= {keys.target(name) or "" for name in self.manifest.stem_tensors}
        return {name for name in names if name and name.startswith(body_prefix(model))}

    def require_servable(self) -> None:
        if self.manifest.sealed_layers == self.manifest.total_layers:
            raise UnsupportedModelError(
                "Every layer of this package is sealed, so vLLM has none to run.", _USE_TRANSFORMERS
            )
        if self._derived and (head := self._derived.derivation.head) != "causal-lm":
            raise UnsupportedModelError(
                f"vLLM serves a package only to generate, and this fine-tune's head is {head}.",
                _USE_TRANSFORMERS,
            )
        if self._derived and getattr(self.config, "quantization_config", None):
            raise UnsupportedModelError(
                "vLLM cannot serve a fine-tune that was saved quantised.", _USE_TRANSFORMERS
            )
        stack, keys = self.skeleton.stack, self.skeleton.keys
        stack.refuse_unused(s.name for _, s in self._stored_tensors() if not keys.target(s.name))
        if self._derived:
            self._require_whole()

    def _require_whole(self) -> None:
        """Nobody has signed a fine-tune's tensors, and vLLM does not notice all that are absent."""
        skeleton, stem, specs = self.skeleton, self.stem_names(), {}
        for file, spec in self._stored_tensors():
            name = skeleton.keys.target(spec.name)
            if name in stem and file != STEM_FILE:
                raise IntegrityError(f"In {self._folder}: the input embedding is not the vendor's.")
            if name and not self._is_sealed(name):
                specs[spec.name] = spec
        filled = skeleton.load(specs, lambda name: torch.empty(specs[name].shape, device="meta"))
        if unfilled := [n for n in skeleton.slots.keys() - filled if not self._is_sealed(n)]:
            names = ", ".join(sorted(unfilled)[:3])
            raise IntegrityError(f"The package has no weights that fit {names}.")

    def _is_sealed(self, name: str) -> bool:
        return self.skeleton.stack.layer_of(name) in range(self.manifest.sealed_layers)

    def _stored_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        for name in self.open_files():
            with (self._folder / name).open("rb") as file:
                for tensor in tensors_in(file.fileno(), name).values():
                    if not tensor.spec.name.startswith(RESERVED_PREFIX):
                        yield name, tensor.spec
