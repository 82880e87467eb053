"""Tiny checkpoints in FP8 and MXFP4."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.released_shapes import RELEASED
from support.tiny import save_model

_BLOCK = 16
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}


def as_fp8(name, weight):
    """As Qwen's and DeepSeek's: a scale for each block of a projection, experts one by one."""
    if not name.endswith("_proj.weight"):
        return {name: weight}
    blocks = weight.float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def as_fp8_by_tensor(name, weight):
    """As Mistral's: one scale for a whole projection, and one for its input."""
    if not name.endswith("_proj.weight"):
        return {name: weight}
    scale = weight.abs().max() / 448
    return {
        name: (weight / scale).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": scale,
        name.replace("weight", "activation_scale"): torch.tensor(0.5),
    }


def as_mxfp4(name, weight):
    """As gpt-oss's: 32 four-bit values of the fused experts share a power of two."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    shape = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(121, 125, shape, dtype=torch.uint8),
    }


CASES = {
    "fp8": ("qwen3_moe", as_fp8, {**_FP8, "weight_block_size": [_BLOCK] * 2}),
    "fp8 by tensor": (
        "llama",
        as_fp8_by_tensor,
        {**_FP8, "activation_scheme": "static", "weight_block_size": None},
    ),
    "mxfp4": ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": []}),
}


def save_quantised(folder, family, quantise, settings):
    save_model(folder, family, torch.bfloat16, **RELEASED.get(family, {}))
    plain = load_file(folder / "model.safetensors")
    stored = {k: v for name, weight in plain.items() for k, v in quantise(name, weight).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder
