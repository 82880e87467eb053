"""Finding a causal language model's stack of layers, by one rule for every family."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
)

from semiopen.formats.errors import IntegrityError, SourceError, UnsupportedModelError
from semiopen.runtime.compat.transformers import decode_special_floats

_WHAT_SEALS = "semiopen seals decoder-only language models whose layers pass on one tensor."


def unsupported(model_type: str, reason: str, hint: str = _WHAT_SEALS) -> UnsupportedModelError:
    return UnsupportedModelError(f"This {model_type} model cannot be sealed: {reason}.", hint)


def without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    """A config can name a hub repo as its attention or experts, whose code would then be run."""
    return {
        name: value
        for name, value in fields.items()
        if not re.search("(attn|experts)_implementation", name) or value in ("eager", "sdpa")
    }


def build_config(fields: dict[str, Any]) -> PreTrainedConfig:
    """The stock config for the contents of a config.json. No code of the source's is run."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise SourceError("config.json names no model_type.")
    if model_type == "mistral" and "layer_types" in fields:
        model_type = "ministral"  # As AutoConfig has it.
    if model_type not in CONFIG_MAPPING:
        raise unsupported(
            repr(model_type),
            f"transformers {transformers.__version__} does not know it, and the enclave runs no "
            "custom code",
            "If a later release of transformers has this family, upgrade to that.",
        )
    try:
        decoded = decode_special_floats({**without_kernels(fields), "model_type": model_type})
        config: PreTrainedConfig = CONFIG_MAPPING[model_type].from_dict(decoded)
    except Exception as error:  # Each family validates in its own way.
        reason = " ".join(str(error).split())
        raise SourceError(f"transformers refuses config.json: {reason}") from error
    return config


def causal_lm_class(config: PreTrainedConfig) -> Any:
    """The stock class for `config`, if it is a plain decoder-only language model."""
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise unsupported(config.model_type, "it is an encoder-decoder model")
    # BERT and its kin have a causal class too, and some decoders carry an unused is_decoder=False.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if is_encoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(config.model_type, "it is encoder-only, or not a causal language model")
    if getattr(config, "is_causal", True) is False:
        raise unsupported(config.model_type, "its attention is not causal")
    if config.get_text_config() is not config:
        raise unsupported(
            config.model_type, "it is multimodal", "Save its language model alone, and pack that."
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


@dataclass(frozen=True)
class Stack:
    owner: nn.Module  # Takes token ids, and loops over the layers.
    layers: nn.ModuleList
    path: str  # Such as "model.layers".

    def layer_of(self, tensor_name: str) -> int | None:
        if not tensor_name.startswith(f"{self.path}."):
            return None
        return int(tensor_name.removeprefix(f"{self.path}.").partition(".")[0])

    def refuse_unused(self, tensor_names: Iterable[str]) -> None:
        """Another release may build other layers from one config, and run without their parts."""
        if unused := [name for name in tensor_names if self.layer_of(name) is not None]:
            raise IntegrityError(
                f"The model that transformers {transformers.__version__} builds has no place for "
                f"{min(unused)}.",
                "The package may have been made with a later transformers. Upgrade to that.",
            )


def find_stack(model: Any) -> Stack:
    config = model.config
    depth = getattr(config, "num_hidden_layers", None)
    found = []
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            owner = model.get_submodule(path.rpartition(".")[0])
            if "input_ids" in inspect.signature(owner.forward).parameters:
                found.append(Stack(owner, module, path))
    if len(found) != 1:
        raise unsupported(config.model_type, "it has no single stack of decoder layers")
    if "cache" not in inspect.signature(found[0].owner.forward).parameters:
        raise unsupported(config.model_type, "its layers keep no key-value cache")
    return found[0]


def rotary_depends_on_length(config: PreTrainedConfig) -> bool:
    """These kinds of scaling make a row depend on the longest one in its call."""
    rotary = str(getattr(config, "rope_parameters", None))
    return "dynamic" in rotary or "longrope" in rotary


def unscaled_length(config: Any) -> int | None:
    """Up to so many tokens, such scaling is the same for all. None if it always is."""
    if not rotary_depends_on_length(config):
        return None
    rotary, context = config.rope_parameters, int(config.max_position_embeddings)
    kinds = [rotary] if "rope_type" in rotary else filter(None, rotary.values())  # Or by layer.
    return min(
        context, *(kind.get("original_max_position_embeddings") or context for kind in kinds)
    )


def make_rotary_stateless(owner: nn.Module) -> None:
    """Dynamic rotary scaling remembers the longest call so far, which would let one client's
    calls change another's results. Have each call start as on a freshly loaded model.
    """
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in owner.children()):
        owner.register_forward_pre_hook(_reset_rotary)


def _reset_rotary(owner: nn.Module, _: Any) -> None:
    rotary: Any
    for rotary in owner.children():
        if "dynamic" in str(kinds := getattr(rotary, "rope_type", "")):
            zero = torch.zeros(1, 1, dtype=torch.long, device=next(rotary.buffers()).device)
            for layer_type in [(kind,) for kind in kinds] if isinstance(kinds, dict) else [()]:
                rotary(zero.float(), zero, *layer_type)  # A short call is what resets it.


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    hidden: torch.Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden


class BoundaryReached(Exception):
    def __init__(self, hidden: torch.Tensor) -> None:
        super().__init__()
        self.hidden = hidden


def stop_at_boundary(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    raise BoundaryReached(layer_input(args, kwargs))
