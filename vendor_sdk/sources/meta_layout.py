"""Meta's own Llama 1 and 2 layout, read as a transformers checkpoint with no converted copy."""

import functools
import re
from typing import Any

import torch

from semiopen.formats.errors import SourceError
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec
from semiopen.vendor_sdk.sources.weight_files import Computed, read_tensor

PARAMS_FILE = "params.json"
PART_FILE = re.compile(r"consolidated\.\d\d\.pth")

USE_CONVERTED = "Use the model's repo in the transformers format."

_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads", "multiple_of")
_KNOWN_PARAMS = {*_SIZES, "ffn_dim_multiplier", "norm_eps", "rope_theta", "vocab_size"}
_UNUSED_PARAMS = {"max_seq_len", "max_batch_size"}

# Each name in transformers, and the axis along which the parts split it. None: each has all of it.
_ENDS = {
    "tok_embeddings": ("model.embed_tokens", 1),
    "norm": ("model.norm", None),
    "output": ("lm_head", 0),
}
_IN_LAYER = {
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}


def config_fields(params: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    if unknown := [k for k, v in params.items() if v and k not in _KNOWN_PARAMS | _UNUSED_PARAMS]:
        raise SourceError(
            f"{PARAMS_FILE} has {unknown[0]!r}, so it is no Llama 1 or 2.", USE_CONVERTED
        )
    given = {name: value for name, value in params.items() if value is not None}
    values = {"n_kv_heads": given.get("n_heads"), "multiple_of": 256, "ffn_dim_multiplier": 1.0}
    values |= {"norm_eps": 1e-5, "rope_theta": 1e4, "max_seq_len": 4096} | given
    values["vocab_size"] = vocabulary if given.get("vocab_size", -1) == -1 else given["vocab_size"]
    numbers: dict[str, Any] = {}
    for name in (*sorted(_KNOWN_PARAMS), "max_seq_len"):
        value = numbers[name] = values.get(name)
        kinds = (int, float) if name in ("ffn_dim_multiplier", "norm_eps", "rope_theta") else (int,)
        if type(value) not in kinds or not 0 < numbers[name] < 2**40:
            raise SourceError(f"{PARAMS_FILE} has no positive number for {name}.")
    width = int(numbers["ffn_dim_multiplier"] * (8 * numbers["dim"] // 3))
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": numbers["dim"],
        "intermediate_size": -(-width // numbers["multiple_of"]) * numbers["multiple_of"],
        "num_hidden_layers": numbers["n_layers"],
        "num_attention_heads": numbers["n_heads"],
        "num_key_value_heads": numbers["n_kv_heads"],
        "rms_norm_eps": float(numbers["norm_eps"]),
        "rope_theta": float(numbers["rope_theta"]),
        "vocab_size": numbers["vocab_size"],
        "max_position_embeddings": numbers["max_seq_len"],
        "tie_word_embeddings": False,
    }


def join_parts(
    parts: list[list[TensorSource]], fields: dict[str, Any], computed: Computed
) -> list[TensorSource]:
    by_name = [{tensor.spec.name: tensor for tensor in part} for part in parts]
    if any(part.keys() != by_name[0].keys() for part in by_name):
        raise SourceError("The consolidated files do not hold the same tensors.", USE_CONVERTED)
    joined = []
    for name, first in by_name[0].items():
        if (rule := _rule(name)) is None:
            joined.append(first)  # Such as rope.freqs. The inventory lists it as dropped.
            continue
        target, axis = rule
        pieces = [first] if axis is None else [part[name] for part in by_name]
        if any(piece.spec != first.spec for piece in pieces) or len(first.spec.shape) != (
            1 if axis is None else 2
        ):
            raise SourceError(f"The parts of {name} do not fit together.")
        shape = list(first.spec.shape)
        shape[axis or 0] *= len(pieces)
        if target.endswith("embed_tokens.weight") and shape[1] < fields["hidden_size"]:
            raise SourceError(
                f"The consolidated files hold {shape[1]} of the model's {fields['hidden_size']} "
                "columns, so a part is missing."
            )
        spec = TensorSpec(name=target, dtype=first.spec.dtype, shape=shape)
        is_rotated = target.endswith(("q_proj.weight", "k_proj.weight"))
        if len(pieces) == 1 and not is_rotated:
            joined.append(TensorSource(spec, first.read))
        else:
            head_width = fields["hidden_size"] // fields["num_attention_heads"] if is_rotated else 0
            join = functools.partial(_join, pieces, axis or 0, head_width)
            joined.append(computed.source(spec, join))
    return joined


def _rule(name: str) -> tuple[str, int | None] | None:
    stem = name.removesuffix(".weight")
    if stem in _ENDS:
        return f"{_ENDS[stem][0]}.weight", _ENDS[stem][1]
    if (found := re.fullmatch(r"layers\.(\d+)\.(.+)", stem)) and found[2] in _IN_LAYER:
        target, axis = _IN_LAYER[found[2]]
        return f"model.layers.{found[1]}.{target}.weight", axis
    return None


def _join(pieces: list[TensorSource], axis: int, head_width: int) -> torch.Tensor:
    tensors = [read_tensor(piece) for piece in pieces]
    whole = torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]
    if not head_width:
        return whole
    # Meta rotates neighbouring rows of a head as pairs; transformers pairs its two halves.
    pairs: torch.Tensor = whole.unflatten(0, (-1, head_width // 2, 2))  # [heads, pairs, 2, width]
    return pairs.transpose(1, 2).reshape(whole.shape)
