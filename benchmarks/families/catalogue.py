"""The families to try, and which of them are decoders. Nothing here asks whether one packs."""

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from support.released_shapes import RELEASED

DECODER, WRAPPER = "decoder", "wrapper"
HALF, ENCODER, DRAFT, AUDIO = "decoder half", "encoder", "draft model", "audio model"

MEANINGS = {
    DECODER: "It is released to continue text by itself, from left to right.",
    WRAPPER: "It is a decoder that is released with a vision or audio tower.",
    HALF: "It is the decoder of an encoder-decoder, and is released with its encoder.",
    ENCODER: "It is released to read in both directions, and generates only if told to.",
    DRAFT: "It proposes tokens from another model's states, and cannot run alone.",
    AUDIO: "It is released to generate audio.",
}

# Wrappers that transformers does not list among its causal models, and wrappers of a variant.
_MORE = ("mistral3", "gemma4/moe", "gemma4/small")
_TOWERS = {"text_config", "vision_config", "audio_config"}
# Where neither the config nor transformers' mappings say how a family is released.
_BY_RELEASE = {
    "bert-generation": HALF,
    "trocr": HALF,
    "xlnet": ENCODER,
    "reformer": DECODER,
    "moshi": AUDIO,
    "musicgen": AUDIO,
    "musicgen_melody": AUDIO,
}

FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *RELEASED, *_MORE})


def type_of(family: str) -> str:
    """A family is a model type, with a variant after a slash if it has several."""
    return family.partition("/")[0]


def kind_of(family: str) -> str:
    model_type = type_of(family)
    config = CONFIG_MAPPING[model_type]
    if model_type in _BY_RELEASE:
        return _BY_RELEASE[model_type]
    if model_type.endswith("_assistant"):
        return DRAFT
    if getattr(config, "is_encoder_decoder", False):
        return HALF
    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return ENCODER
    return WRAPPER if _TOWERS & set(config.sub_configs) else DECODER
