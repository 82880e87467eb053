"""Tiny random multimodal models, around the tiny text models."""

import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from support.tiny import VOCABULARY, WINDOW, make_tokenizer

_TEXT = {
    "vocab_size": VOCABULARY + 5,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}

# For each wrapper, the settings of its text model and of its vision tower.
WRAPPERS = {
    "gemma3": (_SLIDING, {}),
    "gemma4": (
        {**_SLIDING, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
        {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": WINDOW},
        {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "llava": ({"model_type": "llama"}, {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (_LINEAR, _QWEN_VISION),
    "qwen3_5_moe": (_LINEAR | _EXPERTS, _QWEN_VISION),
}


def make_wrapper(family, text=None, **settings):
    own_text, vision = WRAPPERS[family]
    config = AutoConfig.for_model(
        family,
        text_config=_TEXT | own_text | (text or {}),
        vision_config=_VISION | vision,
        **{"image_token_id": VOCABULARY + 1, **settings},
    )
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def save_wrapper(folder, family, original_names=True, text=None, **settings):
    """With `original_names` the tensors are named as on the hub, and else as in the model."""
    model = make_wrapper(family, text, **settings)
    model.save_pretrained(folder, save_original_format=original_names)
    make_tokenizer().save_pretrained(folder)
    return folder
