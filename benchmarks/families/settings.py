"""What shrinking alone does not get right, by model type."""

from typing import Any

from support.tiny import WINDOW

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_INDEXED = "indexed_attention"
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
_ZAMBA = {"num_hidden_layers": 6, "layers_block_type": [_LINEAR, _LINEAR, "hybrid"] * 2}

# The default config leaves out something that the model needs.
_INCOMPLETE: dict[str, dict[str, Any]] = {
    "blt": {
        "num_hidden_layers": 4,
        "encoder_config": {"hidden_size_global": 128},
        "decoder_config": {"hidden_size_global": 128},
        "global_config": {"hidden_size": 128},
    },
    "cohere_compass_text": {
        "layer_types": [_SLIDING] * 3 + [_FULL],
        "rope_parameters": {
            _SLIDING: {**_ROPE, "mrope_section": [3, 3, 2]},
            _FULL: {**_ROPE, "mrope_section": [3, 3, 2]},
        },
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots1": {
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    "emu3": {
        "vocabulary_map": {"<image>": 240, "<|extra_200|>": 241},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1, 2], "codebook_size": 16},
    },
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", _FULL, "conv"]},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}
# Sizes that must agree with each other or with the depth.
_DEPENDENT: dict[str, dict[str, Any]] = {
    "blenderbot": {"encoder_layers": 4},
    "dory": {"num_hidden_layers": 6, "n_input_layers": 2, "n_output_layers": 2},
    "dots3_note": {
        "vision_config": {
            "adapter_in_dim": 64,
            "adapter_out_dim": 64,
            "pyramid_num_routed": [-1, -1, 2, 4],
        },
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "dots3_note_text": {
        "sliding_window": WINDOW,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 16,
        **{f"swa_{name}": size for name, size in _LATENT.items()},
    },
    "gemma3n_text": {
        "num_hidden_layers": 8,
        "layer_types": ([_SLIDING] * 3 + [_FULL]) * 2,
        "num_kv_shared_layers": 4,
        "activation_sparsity_pattern": [0.95] * 2 + [0.0] * 6,
    },
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 3},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "longcat_flash": {"head_dim": 8},
    "mllama_text_model": {"num_hidden_layers": 5, "cross_attention_layers": [3]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local"] * 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}
# The default config would not use one of the family's kinds of layer, or not on so few tokens.
_DORMANT: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "laguna": {
        "layer_types": [_FULL] + [_SLIDING] * 3,
        "num_attention_heads_per_layer": [4, 6, 6, 6],
    },
    "mellum": {"layer_types": [_SLIDING] * 3 + [_FULL]},
    "minimax": {"block_size": WINDOW},
    "minimax_m3_vl_text": {
        "layer_types": [_FULL] * 3 + [_INDEXED],
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 3,
    },
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
}

SETTINGS = {**_INCOMPLETE, **_DEPENDENT, **_DORMANT}

# Shown in place of the error, for as long as these fail to build.
_NEEDS_TARGET = "It runs only on the states of the model that it drafts for."
_NEEDS_CODEBOOKS = "It takes several codebooks of audio at each step, and no text tokens."
WHY_UNBUILT = {
    "gemma3n": "Its vision tower needs timm and Pillow, which the project does not install.",
    "gemma4_assistant": _NEEDS_TARGET,
    "gemma4_unified_assistant": _NEEDS_TARGET,
    "musicgen": _NEEDS_CODEBOOKS,
    "musicgen_melody": _NEEDS_CODEBOOKS,
}
