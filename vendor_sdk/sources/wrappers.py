"""A multimodal checkpoint, read as the text model inside it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
)

from semiopen.formats.errors import SourceError
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.runtime.architecture.stack import build_config, unsupported, without_kernels
from semiopen.runtime.compat.transformers import KeyMap
from semiopen.vendor_sdk.compat.transformers_rules import names_module, renaming_of, steps_of
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.sources.weight_files import same_bytes
from semiopen.vendor_sdk.sources.wrapper_probe import difference_on_text

_ONLY_TEXT = "semiopen seals the text model of a multimodal one, if that runs the same alone."
_LEADING_NAME = re.compile(r"^(\w|\\?\.(?![*+?]))*")  # Of a pattern, whose dots may be escaped.
_MODULE_LISTS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers")


def is_wrapper(config: PreTrainedConfig) -> bool:
    return not config.is_encoder_decoder and config.get_text_config(decoder=True) is not config


class Wrapper:
    """Both stock models are built without weights, and every name is derived from the pair."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = _without_code(fields)
        config = build_config(self._fields)
        self._model_type, inner = config.model_type, config.get_text_config(decoder=True)
        if type(inner) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise self._refusal(
                f"it is multimodal, and transformers has no causal language model for its "
                f"{inner.model_type} part"
            )
        if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
            raise self._refusal("it wraps a language model, but does not generate text itself")
        with refusing_failures(config, "it cannot be built"):
            self.model = self.build()
            plain = self._plain_fields()
            text = Skeleton(build_config(plain), torch.float32)
            self._text_keys, self._keys = text.keys, KeyMap(self.model)
            self._renamed = renaming_of(self.model)
            self._paths = self._match_modules(text.model)
        self.towers = list(self._towers(self.model, ""))
        self.text_share = _count(text.model) / _count(self.model)
        self._head, self._embedding = (
            f"{_path_of(text.model, module)}.weight"
            for module in (text.model.get_output_embeddings(), text.model.get_input_embeddings())
        )
        given = (fields, fields.get("text_config") or {})
        quantisation = next(filter(None, (each.get("quantization_config") for each in given)), None)
        self.text_fields = plain | (
            {"quantization_config": self._for_text_model(quantisation)} if quantisation else {}
        )
        with refusing_failures(config, "it does not run on text alone", _ONLY_TEXT):
            difference = difference_on_text(self.build(), plain, self._paths)
        if difference:
            raise self._refusal(f"on text, it {difference} than its language model does alone")

    def build(self) -> Any:
        """The stock wrapper, on the meta device."""
        with torch.device("meta"):
            return AutoModelForMultimodalLM.from_config(
                build_config(self._fields),
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=False,
            ).eval()

    def text_name(self, name: str) -> str | None:
        """The text model's name for a module or tensor that the wrapper calls `name`, if any."""
        for outer, inner in self._paths.items():
            if f"{name}.".startswith(f"{outer}."):
                return inner + name.removeprefix(outer)
        return None

    def split(
        self, tensors: Mapping[str, TensorSource], fields: dict[str, Any]
    ) -> tuple[dict[str, TensorSource], list[str], dict[str, Any]]:
        """The text model's tensors, the names of those left out, and the config that they need."""
        kept: dict[str, TensorSource] = {}
        left_out = []
        for source, tensor in tensors.items():
            if name := self.stored_as_text(source):
                self._check_same_reading(source, name)
            elif self.is_in_tower(source) or self._text_keys.target(source):
                left_out.append(source)
                continue
            name = name or source  # Neither model uses it, which the inventory reports.
            if name in kept:
                raise SourceError(f"The checkpoint holds tensor {name} under two names.")
            kept[name] = tensor.renamed(name)
        # transformers does not tie two tensors that it finds to differ, whatever the config says.
        head, embedding = kept.get(self._head), kept.get(self._embedding)
        if fields["tie_word_embeddings"] and head and embedding and not same_bytes(head, embedding):
            fields = fields | {"tie_word_embeddings": False}
        return kept, left_out, fields

    def _refusal(self, reason: str) -> Exception:
        return unsupported(self._model_type, reason, _ONLY_TEXT)

    def _plain_fields(self) -> dict[str, Any]:
        """The text config, with what the stock loader takes from the wrapper's in its place."""
        given, model = self._fields, self.model
        fields = json.loads(model.config.get_text_config(decoder=True).to_json_string())
        for name in ("dtype", "torch_dtype", "transformers_version"):
            fields.pop(name, None)
        for name in ("bos_token_id", "eos_token_id", "tokenizer_class", "transformers_version"):
            if given.get(name) is not None:
                fields[name] = given[name]
        if dtype := given.get("dtype") or given.get("torch_dtype"):
            fields["dtype"] = dtype
        padding = given.get("pad_token_id")
        if fields.get("pad_token_id") is None and padding in range(fields.get("vocab_size", 0)):
            fields["pad_token_id"] = padding
        head = f"{_path_of(model, model.get_output_embeddings())}.weight"
        fields["tie_word_embeddings"] = head in model.all_tied_weights_keys
        return without_kernels(fields)

    def _match_modules(self, text: Any) -> dict[str, str]:
        """The paths of the decoder and the head in the wrapper, and of each in the text model."""
        paths = {}
        for path, part in text.named_children():
            if part is text.get_output_embeddings():
                found = [self.model.get_output_embeddings()]
            else:
                found = [each for each in self.model.modules() if type(each) is type(part)]
            if len(found) != 1 or _outline(found[0]) != _outline(part):
                raise self._refusal(f"its language model is not built as {type(text).__name__} is")
            paths[_path_of(self.model, found[0])] = path
        return paths

    def _towers(self, module: nn.Module, prefix: str) -> Iterator[str]:
        """The largest parts of the wrapper that hold weights and none of the text model."""
        yield from (name for name, _ in module.named_parameters(prefix[:-1], recurse=False))
        for name, child in module.named_children():
            path = prefix + name
            if any(outer.startswith(f"{path}.") for outer in self._paths):
                yield from self._towers(child, f"{path}.")
            elif path not in self._paths and child.state_dict():
                yield path

    def _spellings(self, source: str) -> list[str]:
        """A checkpoint's name as the wrapper may know it: with or without its base's prefix."""
        name, base = self._renamed(source), f"{self.model.base_model_prefix}."
        return [name, base + name, name.removeprefix(base)]

    def stored_as_text(self, source: str) -> str | None:
        """Also for tensors that no plain model has a place for, such as a quantiser's scales."""
        return next(filter(None, map(self.text_name, self._spellings(source))), None)

    def is_in_tower(self, source: str) -> bool:
        starts = tuple(f"{tower}." for tower in self.towers)
        return any(f"{name}.".startswith(starts) for name in self._spellings(source))

    def _check_same_reading(self, source: str, name: str) -> None:
        """Each model has rules of its own, and the text model's must come to the same tensor."""

        def reading(keys: KeyMap, key: str) -> tuple[str | None, Any]:
            target, pattern = keys.rule(key)
            return target, pattern and (pattern, steps_of(keys.new_converter(pattern)))

        target, steps = reading(self._keys, source)
        if (target and self.text_name(target), steps) != reading(self._text_keys, name):
            raise unsupported(
                self._model_type,
                f"its language model alone would not read tensor {source} as the whole does",
                "Load it, save it with save_original_format=False, and pack that.",
            )

    def _for_text_model(self, value: Any, key: str = "") -> Any:
        """A quantiser's settings, with each list of modules naming the same ones as before."""
        if isinstance(value, dict):
            return {name: self._for_text_model(each, name) for name, each in value.items()}
        if key not in _MODULE_LISTS or not isinstance(value, list):
            return value
        paths = (path for path, _ in self.model.named_modules())
        modules = {path: name for path in paths if (name := self.text_name(path))}
        entries = (new for entry in value for new in self._text_entries(str(entry), modules))
        return list(dict.fromkeys(entries))

    def _text_entries(self, entry: str, modules: dict[str, str]) -> list[str]:
        """An entry is a name, the end of one, or a regular expression."""
        is_literal = re.fullmatch(r"[\w.]+", entry) is not None
        pattern = entry.removeprefix("^")
        rest = _LEADING_NAME.sub("", pattern)
        name = self.stored_as_text(pattern.removesuffix(rest).replace("\\", ""))
        if is_literal and (name or self.is_in_tower(entry)):
            return [name] if name else []
        if name:
            return [name + rest]
        meant = [inner for outer, inner in modules.items() if _matches(entry, outer)]
        return [entry] if meant == [n for n in modules.values() if _matches(entry, n)] else meant


def _matches(entry: str, module: str) -> bool:
    try:
        return names_module(entry, module)
    except re.error:
        raise SourceError(f"quantization_config has a malformed pattern, {entry!r}.") from None


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    """Each part's config can name kernels and classes of its own."""
    return {
        name: _without_code(value) if isinstance(value, dict) else value
        for name, value in without_kernels(fields).items()
        if name not in ("auto_map", "quantization_config")
    }


def _path_of(model: nn.Module, module: nn.Module) -> str:
    return str(next(path for path, each in model.named_modules() if each is module))


def _outline(module: nn.Module) -> tuple[list[Any], dict[str, torch.Size]]:
    kinds = [(path, type(each)) for path, each in module.named_modules()]
    return kinds, {name: tensor.shape for name, tensor in module.state_dict().items()}


def _count(model: Any) -> int:
    tied = model.all_tied_weights_keys
    named = model.named_parameters(remove_duplicate=False)
    return sum(parameter.numel() for name, parameter in named if name not in tied)
