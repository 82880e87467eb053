"""A tiny config that keeps a family's character: its kinds of layer, its experts, its windows."""

import copy
import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from benchmarks.families.catalogue import type_of
from benchmarks.families.settings import SETTINGS
from support.released_shapes import RELEASED
from support.tiny import VOCABULARY, WINDOW

MARKERS = range(240, VOCABULARY)  # The ids that stand for images, sounds and their borders.

_TEXT_IDS = {"pad": 0, "bos": 1, "eos": 2}
_DEPTHS = range(4, 9)
_DEPTH = r"(num_hidden|num|n|(num_)?(en|de)coder)_layers|n_layer|num_blocks|depth"
# The first pattern that matches a setting's whole name gives its largest value.
_LIMITS = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*vocab.*": 64,
    r"hidden_size_per_layer_input|.*_rank|.*_lowrank": 16,
    r".*(intermediate|ffn|feed_forward).*(size|dim).*|d_inner|dff|dim_ff|mlp_dim": 48,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*(d_state|state_size)": 8,
    r".*head_(dim|size)|d_head|dim_head|kv_channels": 16,
    r".*hidden_size|d_model|n_embd|.*emb(ed|edding)?_(proj_)?(dim|size)|lru_width": 64,
    r".*(key_value|kv|num_key)_heads": 2,
    r".*heads|n_head": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group": 1,
    r".*(num|routed|local)_experts|zero_expert_num": 8,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"(sliding|attention|keep)_window(_size)?|window_size|local_attention": WINDOW,
    r"(attention_|mamba_)?chunk_size|index_topk|floor_scale": WINDOW,
    r"max_position_embeddings|n_positions": 4096,
}
# `RELEASED` leaves these to whoever makes the model.
_AROUND_RELEASED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    **{f"{name}_token_id": value for name, value in _TEXT_IDS.items()},
}


def tiny_config(family: str, **more: Any) -> PreTrainedConfig:
    config_class = CONFIG_MAPPING[type_of(family)]
    return config_class(**_settings(config_class, family.removeprefix(type_of(family))) | more)


def _settings(config_class: type[PreTrainedConfig], variant: str) -> dict[str, Any]:
    model_type = config_class.model_type
    if released := RELEASED.get(model_type + variant):
        return copy.deepcopy({**_AROUND_RELEASED, **released})
    own = copy.deepcopy(SETTINGS.get(model_type, {}))
    default = config_class()
    settings = _shrunk(default)
    for name in config_class.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            named = {"model_type": part.model_type} if part.model_type else {}
            settings[name] = {**named, **_settings(type(part), variant), **own.pop(name, {})}
    return {**settings, **own}


def _shrunk(default: PreTrainedConfig) -> dict[str, Any]:
    """What the class leaves as None is mostly worked out from the rest, so it is left so."""
    values = vars(default)
    markers, settings = iter(MARKERS), {}
    for field in dataclasses.fields(default):
        name, value = field.name, values.get(field.name)
        if match := re.fullmatch(r"(\w+)_token_(id|index)", name):
            if match[1] in _TEXT_IDS:
                settings[name] = _TEXT_IDS[match[1]]
            elif value is not None:
                settings[name] = next(markers)
        elif name == "is_decoder":
            settings[name] = True
        elif type(field.default) is not int:
            continue
        elif re.fullmatch(_DEPTH, name):
            settings[name] = min(field.default, _depth(default))
        elif limit := next((n for key, n in _LIMITS.items() if re.fullmatch(key, name)), None):
            settings[name] = min(field.default, limit)
    # Where every head has keys of its own, as in latent attention, that must stay so.
    heads = values.get("num_attention_heads")
    if "num_key_value_heads" in settings and values.get("num_key_value_heads") == heads:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings


def _depth(default: PreTrainedConfig) -> int:
    """The fewest layers that hold every kind of the default's."""
    kinds = getattr(default, "layer_types", None) or []
    return next((n for n in _DEPTHS if set(kinds[:n]) == set(kinds)), _DEPTHS[-1])
