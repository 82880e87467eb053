"""Accounting for every tensor of an adapter, and serving the merged tensors on demand."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import Conv1D

from semiopen.formats.errors import SourceError
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES
from semiopen.vendor_sdk.compat.peft import Role, SavedName, read_name
from semiopen.vendor_sdk.sources.adapters.changes import AddedBias, Change, LowRank, NewRows
from semiopen.vendor_sdk.sources.adapters.places import Places
from semiopen.vendor_sdk.sources.adapters.settings import LoraSettings, unmergeable
from semiopen.vendor_sdk.sources.weight_files import Computed, read_tensor, same_bytes
from semiopen.vendor_sdk.sources.wrappers import Wrapper

_FLOATS = ("F16", "BF16", "F32", "F64")
_RESTORE_THE_CONFIG = "Restore the config that it was trained with."
_CHECK_THE_BASE = "Give the model that it was trained on as --base."


@dataclass
class _Recipe:
    """All that the adapter does to one tensor."""

    beneath: TensorSource | None = None  # In place of the base's, also for a tensor tied to it.
    copy: TensorSource | None = None  # In place of either, for this tensor alone.
    changes: list[Change] = field(default_factory=list)


class Merge:
    """The result is the model that the adapter was trained as. So where the adapter changes just
    one of a tied embedding and head, the two are untied, though merge_and_unload changes both.
    """

    def __init__(
        self, label: str, settings: LoraSettings, places: Places, wrapper: Wrapper | None
    ) -> None:
        self._label, self._settings, self._places, self._wrapper = label, settings, places, wrapper
        self._recipes: defaultdict[str, _Recipe] = defaultdict(_Recipe)
        self._embedding, self._head = (
            places.of_module(module)
            for module in (
                places.model.get_input_embeddings(),
                places.model.get_output_embeddings(),
            )
        )
        self.left_out: list[str] = []  # The adapter's tensors for a multimodal base's towers.

    def read(self, adapter: list[TensorSource]) -> None:
        by_module: defaultdict[tuple[str, int], dict[Role, TensorSource]] = defaultdict(dict)
        for tensor in adapter:
            saved = read_name(tensor.spec.name)
            if self._wrapper and self._wrapper.is_in_tower(saved.name):
                self.left_out.append(tensor.spec.name)
            elif saved.role in ("copy", "beneath", "plain"):
                self._replace(saved, self._checked(tensor))
            else:
                found = by_module[saved.name, saved.nesting]
                self._require_one(found.setdefault(saved.role, self._checked(tensor)), tensor)
        for pair in self._places.twins:
            if shared := next(filter(None, (self._recipes[name].beneath for name in pair)), None):
                for name in pair:
                    self._recipes[name].beneath = self._recipes[name].beneath or shared
        rows = {module: found.pop("rows", None) for (module, _), found in by_module.items()}
        self._set_rows({module: values for module, values in rows.items() if values})
        for (module, nesting), found in by_module.items():
            if found:
                self._add_low_rank(module, nesting, found)
        if len(self.left_out) == len(adapter):
            reason = "it holds nothing for the language model"
            raise unmergeable(self._label, reason, "Pack the base itself.")

    def result(
        self, fields: Mapping[str, Any], computed: Computed
    ) -> tuple[dict[str, TensorSource], dict[str, Any]]:
        """The merged tensors, and the config for them."""
        tensors, fields = dict(self._places.tensors), dict(fields)
        for place, recipe in self._recipes.items():
            if recipe != _Recipe():
                start = self._start(place)
                spec = tensors[place].spec.model_copy(update={"shape": start.spec.shape})
                compute = functools.partial(
                    _merged, start, TORCH_DTYPES[spec.dtype], recipe.changes
                )
                tensors[place] = computed.source(spec, compute)
        if self._embedding and self._head:
            self._resize(fields, tensors[self._embedding], tensors[self._head])
        twins = self._places.twins
        if all(same_bytes(tensors[follower], tensors[leader]) for follower, leader in twins):
            for follower, _ in twins:
                del tensors[follower]
        else:
            fields["tie_word_embeddings"] = False
        return tensors, fields

    def _resize(self, fields: dict[str, Any], embedding: TensorSource, head: TensorSource) -> None:
        before = self._places.tensors[embedding.spec.name].spec.shape[0]
        tokens, outputs = embedding.spec.shape[0], head.spec.shape[0]
        if tokens != outputs and (
            tokens != before or head is not self._places.tensors[head.spec.name]
        ):
            raise unmergeable(
                self._label,
                f"it leaves the embedding with {tokens:,} tokens and the head with {outputs:,}",
                "Save it with save_embedding_layers=True, so that it holds both.",
            )
        if tokens != before:
            fields["vocab_size"] = tokens

    def _checked(self, tensor: TensorSource) -> TensorSource:
        is_float = tensor.spec.dtype in _FLOATS
        if not (is_float and read_tensor(tensor).isfinite().all()):
            fault = "holds infinities or NaNs" if is_float else "is quantised"
            raise unmergeable(self._label, f"{tensor.spec.name} {fault}", "Save it again.")
        return tensor

    def _require_one(self, first: TensorSource, second: TensorSource) -> None:
        if first is not second and not same_bytes(first, second):
            names = f"{first.spec.name} and {second.spec.name}"
            raise unmergeable(self._label, f"{names} are the same tensor, but differ")

    def _text_name(self, name: str) -> str:
        """An adapter for a multimodal base may have been trained on its text model alone."""
        return (self._wrapper and self._wrapper.stored_as_text(name)) or name

    def _place(self, name: str, saved: TensorSource) -> str:
        place = self._places.find(self._text_name(name))
        if place is None:
            reason = f"its base has no tensor {name}, to which {saved.spec.name} belongs"
            raise unmergeable(self._label, reason, _CHECK_THE_BASE)
        if self._places.tensors[place].spec.dtype not in _FLOATS:
            reason = f"its base's {place} is quantised"
            raise unmergeable(self._label, reason, "Give the unquantised model as --base.")
        return place

    def _start(self, place: str) -> TensorSource:
        recipe = self._recipes[place]
        return recipe.copy or recipe.beneath or self._places.tensors[place]

    def _misfit(self, saved: TensorSource, place: str, detail: str = "") -> SourceError:
        hint = _CHECK_THE_BASE
        if place in (self._embedding, self._head):
            hint += " If you added tokens, save it with save_embedding_layers=True."
        return SourceError(
            f"{saved.spec.name} of the adapter {self._label} has shape {saved.spec.shape}, which "
            f"does not fit its base's {place} of shape {self._start(place).spec.shape}{detail}.",
            hint,
        )

    def _replace(self, saved: SavedName, tensor: TensorSource) -> None:
        place = self._place(saved.name, tensor)
        shape, recipe = self._places.tensors[place].spec.shape, self._recipes[place]
        fixed = int(place in (self._embedding, self._head) or self._is_head_bias(place))
        if len(tensor.spec.shape) != len(shape) or tensor.spec.shape[fixed:] != shape[fixed:]:
            raise self._misfit(tensor, place)
        if saved.role == "copy" or (saved.role == "plain" and self._settings.copies(saved.name)):
            recipe.copy = recipe.copy or tensor
            self._require_one(recipe.copy, tensor)
        else:
            recipe.beneath = recipe.beneath or tensor
            self._require_one(recipe.beneath, tensor)

    def _is_head_bias(self, place: str) -> bool:
        return place == f"{str(self._head).removesuffix('.weight')}.bias"

    def _set_rows(self, by_module: dict[str, TensorSource]) -> None:
        """Trained tokens. A tied head follows the embedding's, unless it has rows of its own."""
        modules = {self._place(f"{name}.weight", rows): name for name, rows in by_module.items()}
        tokens = {place: self._settings.tokens(module) for place, module in modules.items()}
        values = {place: by_module[module] for place, module in modules.items()}
        for follower, leader in self._places.twins:
            if leader in modules and not self._recipes[follower].copy:
                tokens[follower] = tokens.get(follower) or tokens[leader]
                values.setdefault(follower, values[leader])
        for place, rows in values.items():
            change = NewRows(tokens[place] or [], rows)
            if not change.fits(self._start(place).spec.shape):
                raise self._misfit(rows, place, " at the rows in trainable_token_indices")
            self._recipes[place].changes.append(change)

    def _add_low_rank(self, name: str, nesting: int, found: dict[Role, TensorSource]) -> None:
        some, settings = next(iter(found.values())), self._settings
        if not {"down", "up"} <= found.keys():
            raise unmergeable(self._label, f"it lacks lora_A or lora_B of {name}", "Save it again.")
        module = self._places.module(self._text_name(name))
        own = (
            [f"{name}.{each}" for each, _ in module.named_parameters(recurse=False)]
            if module
            else []
        )
        parameters = list(filter(settings.targets_parameter, own))
        if nesting >= max(len(parameters), 1):
            reason = f"its base has no place for {some.spec.name}"
            raise unmergeable(self._label, reason, _CHECK_THE_BASE)
        key = parameters[-1 - nesting] if parameters else name  # As the patterns know it.
        place = self._place(key if parameters else f"{name}.weight", some)
        if not (parameters or settings.targets_module(name) or place == self._head):
            reason = f"it holds {some.spec.name}, but its config leaves that module out"
            raise unmergeable(self._label, reason, _RESTORE_THE_CONFIG)
        if ("magnitude" in found) != settings.use_dora:
            reason = f"its use_dora does not agree with its tensors for {name}"
            raise unmergeable(self._label, reason, _RESTORE_THE_CONFIG)
        shape = self._start(place).spec.shape
        if len(shape) == 3 and not parameters:
            raise unmergeable(self._label, f"{name} is a convolution")
        if parameters:
            is_transposed = len(shape) == 3 and getattr(module, "is_transposed", False)
        else:  # peft goes by the kind of layer, whatever fan_in_fan_out says.
            is_transposed = isinstance(module, Conv1D | nn.Embedding)
        scale, rank = settings.scale(key), settings.rank(key)
        change = LowRank(found["down"], found["up"], scale, is_transposed, found.get("magnitude"))
        if not change.fits(shape, rank):
            raise self._misfit(change.down, place, f" at rank {rank}")
        self._recipes[place].changes.append(change)
        if bias := found.get("up_bias"):
            place = self._place(f"{name}.bias", bias)
            if bias.spec.shape != self._start(place).spec.shape:
                raise self._misfit(bias, place)
            self._recipes[place].changes.append(AddedBias(bias, scale))


def _merged(start: TensorSource, dtype: torch.dtype, changes: list[Change]) -> torch.Tensor:
    tensor = read_tensor(start).to(dtype)
    for change in changes:
        change.apply(tensor)
    return tensor
