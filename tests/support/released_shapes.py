"""Tiny settings that keep the layer pattern and the switches of a released checkpoint.

A default config differs from the released one: Granite 4's has no attention layer, and LFM2's no
convolution. A key is a model type, with a variant after a slash, and `tiny.make_model` takes its
value. Each comment names the checkpoint. Its config.json was read whole, in a public copy, unless
the comment says otherwise.
"""

from support.tiny import WINDOW

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"

_GATED_DELTA = {
    "layer_types": [_LINEAR] * 3 + [_FULL],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5 = {
    **_GATED_DELTA,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA4 = {
    "intermediate_size": 48,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 259,
}
_LARGE_GEMMA4 = {
    **_GEMMA4,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING] * 5 + [_FULL],
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_MAMBA2_MIXER = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_chunk_size": WINDOW,
}

RELEASED = {
    # Qwen/Qwen3.5-27B
    "qwen3_5_text": {**_QWEN3_5, "intermediate_size": 48},
    # Qwen/Qwen3.5-122B-A10B
    "qwen3_5_moe_text": {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 16},
    # Qwen/Qwen3-Next-80B-A3B-Thinking
    "qwen3_next": {
        **_GATED_DELTA,
        **_QWEN_EXPERTS,
        "intermediate_size": 48,
        "shared_expert_intermediate_size": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    # Qwen/Qwen3-235B-A22B-FP8, without its quantisation.
    "qwen3_moe": {
        **_QWEN_EXPERTS,
        "intermediate_size": 48,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "norm_topk_prob": True,
    },
    # google/gemma-4-31B-it. Full attention has wider and fewer heads, and no value projection.
    "gemma4_text": _LARGE_GEMMA4,
    # google/gemma-4-26B-A4B-it. Experts run beside the dense MLP of every layer.
    "gemma4_text/moe": {
        **_LARGE_GEMMA4,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    # google/gemma-4-E2B-it, from excerpts of its config. There every fifth layer is full, and the
    # top 20 of 35 reuse the keys and values of the last earlier layer of their kind.
    "gemma4_text/small": {
        **_GEMMA4,
        "num_hidden_layers": 8,
        "layer_types": ([_SLIDING] * 3 + [_FULL]) * 2,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 4,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
    },
    # meta-llama/Llama-4-Scout-17B-16E-Instruct, from an abridged copy. Every fourth layer is full
    # and has no rotation, and its queries grow with the position, in steps of `floor_scale`.
    "llama4_text": {
        "intermediate_size": 16,
        "intermediate_size_mlp": 48,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "attention_chunk_size": WINDOW,
        "floor_scale": WINDOW,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 16,
        },
    },
    # ibm-granite/granite-4.0-h-tiny, from excerpts of its config. There one layer in ten attends.
    # The multipliers are Granite's in kind only, since small ones would hide the layers' work.
    "granitemoehybrid": {
        **_MAMBA2_MIXER,
        "num_hidden_layers": 5,
        "layer_types": ["mamba"] * 3 + ["attention", "mamba"],
        "position_embedding_type": "nope",
        "intermediate_size": 16,
        "shared_intermediate_size": 32,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.8,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    # LiquidAI/LFM2-1.2B, from excerpts of its config.
    "lfm2": {
        "num_hidden_layers": 6,
        "layer_types": ["conv", "conv", _FULL] * 2,
        "intermediate_size": 72,
        "block_multiple_of": 8,
        "num_key_value_heads": 2,
    },
    # nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16. A layer is a mixer (M), experts (E) or attention.
    "nemotron_h": {
        "num_hidden_layers": 7,
        "hybrid_override_pattern": "MEMEM*E",
        "intermediate_size": 16,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": WINDOW,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    # tiiuae/Falcon-H1-0.5B, from excerpts of its config. Every layer both attends and mixes.
    "falcon_h1": {
        **_MAMBA2_MIXER,
        "mamba_d_ssm": 64,
        "mamba_norm_before_gate": False,
        "intermediate_size": 48,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "embedding_multiplier": 5.657,
        "lm_head_multiplier": 0.039,
        "key_multiplier": 0.391,
        "attention_out_multiplier": 0.9375,
        "mlp_multipliers": [0.884, 0.586],
        "ssm_in_multiplier": 1.25,
        "ssm_multipliers": [0.354, 0.25, 0.354, 0.5, 0.354],
    },
    # No released config was found, so this is the default config, made small.
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": WINDOW},
    # openai/gpt-oss-20b, without its quantisation.
    "gpt_oss": {
        "layer_types": [_SLIDING, _FULL] * 2,
        "sliding_window": WINDOW,
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
    # The default config, made small. Its layers pass on four streams, and compress their keys.
    "deepseek_v4": {
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "index_n_heads": 8,
        "index_head_dim": 16,
        "index_topk": 3,
        "sliding_window": WINDOW,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    # deepseek-ai/DeepSeek-V3.1, without its quantisation. There the first three layers are dense.
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "max_position_embeddings": 163840,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 40.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
}
