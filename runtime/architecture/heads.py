"""The stock classes that put one head or another on the same stack of layers."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from semiopen.formats.errors import UnsupportedModelError
from semiopen.formats.package.derived import AUTO_CLASSES, Head
from semiopen.runtime.architecture.stack import causal_lm_class, find_stack

_MAPPINGS: dict[Head, Any] = {
    "bare": transformers.MODEL_MAPPING,
    "sequence-classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token-classification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "question-answering": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}


def stock_class(config: PreTrainedConfig, head: Head) -> Any:
    causal = causal_lm_class(config)
    found = causal if head == "causal-lm" else _MAPPINGS[head].get(type(config), None)
    # Where a family has no class, the auto class has just filed the package's stub in its place.
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise no_such_head(config, head)
    # BART and its kin put their other heads on an encoder too, which no package holds.
    if found is not causal and "decoder_input_ids" in inspect.signature(found.forward).parameters:
        raise no_such_head(config, head)
    return found


def no_such_head(config: PreTrainedConfig, head: Head) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"transformers has no {AUTO_CLASSES[head]} for the layers of a {config.model_type} model.",
        "Load it with AutoModelForCausalLM, and put a head of your own on its hidden states.",
    )


def weightless(config: PreTrainedConfig, head: Head) -> Any:
    """The stock model on the meta device, for its names and shapes."""
    stock_class(config, head)
    auto = getattr(transformers, AUTO_CLASSES[head])
    with torch.device("meta"):
        return auto.from_config(
            copy.deepcopy(config), trust_remote_code=False, attn_implementation="eager"
        )


def body_prefix(model: Any) -> str:
    """How the names of the layers' owner begin, such as "model.". A bare model's may be empty."""
    path = find_stack(model).path
    return path[: path.rfind(".") + 1]


def finds_body(model: Any, prefix: str) -> bool:
    """Whether transformers, unaided, loads this model's body from names with that prefix."""
    own, optional = body_prefix(model), f"{model.base_model_prefix}."
    return prefix in (own, optional + own) or own == optional + prefix
