"""An adapter's config, refused unless the adapter can be merged exactly."""

import math
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from semiopen.formats.arguments import as_list
from semiopen.formats.errors import SourceError, UnsupportedModelError
from semiopen.vendor_sdk.compat.peft import (
    PASSIVE_SETTINGS,
    SETTINGS_FILE,
    STARTS_THAT_KEEP_THE_BASE,
    by_pattern,
)

MERGE_YOURSELF = "If PEFT's merge_and_unload can merge it, save that model, and pack the result."
_REASONS = {
    "alora_invocation_tokens": "it acts only after certain tokens, and merged weights act on all",
    "arrow_config": "it chooses among adapters token by token",
    "layer_replication": "it adds layers to its base",
    "use_qalora": "it was made for a quantised base",
}


def unmergeable(label: str, reason: str, hint: str = MERGE_YOURSELF) -> UnsupportedModelError:
    return UnsupportedModelError(f"The adapter {label} cannot be merged: {reason}.", hint)


class LoraSettings(BaseModel, frozen=True):
    """Under peft's names, and with its defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []

    def rank(self, name: str) -> int:
        return int(by_pattern(self.rank_pattern, name, self.r))

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        alpha = by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_module(self, name: str) -> bool:
        targets, excluded, layers = (
            self.target_modules,
            self.exclude_modules,
            self.layers_to_transform,
        )
        if (
            re.fullmatch(excluded, name)
            if isinstance(excluded, str)
            else _ends_with(name, excluded)
        ):
            return False
        index = re.search(r"\.(\d+)\.", name)
        if index and layers != [] and int(index[1]) not in as_list(layers):
            return name in targets and not isinstance(targets, str)  # A full name is always taken.
        if isinstance(targets, str):
            return targets == "all-linear" or re.fullmatch(targets, name) is not None
        return not targets or _ends_with(name, targets)  # With none, peft chooses by the family.

    def targets_parameter(self, name: str) -> bool:
        return _ends_with(name, self.target_parameters)

    def copies(self, tensor: str) -> bool:
        return any(f".{module}." in f".{tensor}" for module in self.modules_to_save)

    def tokens(self, module: str) -> list[int] | None:
        """The rows of this embedding or head that were trained, if the config says."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((rows for name, rows in indices.items() if _ends_with(module, [name])), None)


def read_settings(fields: dict[str, Any], label: str) -> LoraSettings:
    given = {name: value for name, value in fields.items() if value is not None}
    method, task = given.pop("peft_type", None), given.pop("task_type", "CAUSAL_LM")
    if method is None:
        raise SourceError(f"{SETTINGS_FILE} of {label} names no peft_type.", "Save it with PEFT.")
    if given.get("num_virtual_tokens"):
        reason = f"{method} adds vectors to the input, and a seal takes only token ids"
        raise unmergeable(label, reason, "Train a LoRA adapter in its place.")
    if method != "LORA":
        raise unmergeable(label, f"its method is {method}, and only LoRA is merged")
    if task != "CAUSAL_LM":
        reason = f"its task is {task}, and a package is a causal language model"
        raise unmergeable(label, reason, "Pack the base, and train that head on the package.")
    start = given.pop("init_lora_weights", True)
    if not isinstance(start, bool) and str(start).lower() not in STARTS_THAT_KEEP_THE_BASE:
        raise unmergeable(
            label,
            f"it began by {start}, which changes the base in a way that the adapter does not hold",
            "Save it as plain LoRA, with path_initial_model_for_weight_conversion, or merge it "
            "with PEFT and pack the result.",
        )
    # A setting that is unknown here may change what the tensors mean.
    for name in sorted(given.keys() - PASSIVE_SETTINGS - LoraSettings.model_fields.keys()):
        if given[name]:
            if name in _REASONS:
                raise unmergeable(label, f"it sets {name}, so {_REASONS[name]}")
            hint = (
                f"If that bears only on training, remove it from {SETTINGS_FILE}. {MERGE_YOURSELF}"
            )
            raise unmergeable(label, f"it sets {name}, which may be a variant of LoRA", hint)
    try:
        settings = LoraSettings.model_validate(given)
        settings.scale("")  # These compile the patterns.
        settings.targets_module("")
    except ValidationError as error:
        fault = error.errors()[0]
        raise SourceError(
            f"{SETTINGS_FILE} of {label} has a bad {fault['loc'][0]}: {fault['msg']}."
        ) from None
    except (re.error, OverflowError) as error:
        problem = f"{SETTINGS_FILE} of {label} has a bad pattern or number: {error}."
        raise SourceError(problem) from None
    return settings


def _ends_with(name: str, endings: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)
