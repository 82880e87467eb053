"""`pack` on random checkpoints as wide as today's: whether its memory grows with their depth.

python benchmarks/todays_at_scale.py SCRATCH_FOLDER [NAME]...

Each is packed with two numbers of layers. The shallower one's tokens are shown beside the stock
model's. Needs 30 GB of disk, which it frees again.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pack_at_scale import apart, measure, report

# The model type, the settings that make its default config this size, and the depths to try.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "qwen3.5-9b": ("qwen3_5", {}, (4, 12)),
    "qwen3-8b-fp8": (
        "qwen3",
        {
            "intermediate_size": 12288,
            "num_key_value_heads": 8,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
        (4, 12),
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
        (3, 9),
    ),
}
# Not by --dry-run, which would also prove the split, and so double the time.
PLAN = """
import pathlib, sys
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.packing.planning import make_plan
from semiopen.vendor_sdk.sources.finding import find_source
with find_source(sys.argv[1], Hub()) as found:
    plan = make_plan(found, pathlib.Path(sys.argv[2]), 1, ())
print(plan.pack_memory_bytes / 2**30)
"""
TOKENS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
print(model.generate(torch.arange(50, 60)[None], max_new_tokens=8, min_new_tokens=8).tolist())
"""


def write(name: str, layers: int, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForMultimodalLM,
        AutoTokenizer,
    )

    family, settings, _ = MODELS[name]
    is_wrapper = "text_config" in AutoConfig.for_model(family).sub_configs
    settings = {**settings, "num_hidden_layers": layers}
    config = AutoConfig.for_model(
        family, dtype="bfloat16", **({"text_config": settings} if is_wrapper else settings)
    )
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)
    with torch.device("meta"):
        model = (AutoModelForMultimodalLM if is_wrapper else AutoModelForCausalLM).from_config(
            config
        )
    torch.manual_seed(0)
    method, weight_map = settings.get("quantization_config", {}).get("quant_method"), {}
    for number, (key, slot) in enumerate(model.state_dict().items()):
        tensors = dict(stored(key, slot.shape, method))
        save_file(tensors, folder / f"model-{number:05d}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model-{number:05d}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def stored(key: str, shape: Any, method: str | None) -> Iterator[tuple[str, Any]]:
    import torch

    def drawn(scale: float) -> torch.Tensor:
        pool = (torch.randn(2**20 + 7) * scale).bfloat16()  # Of odd size, so rows do not repeat.
        return pool.repeat(shape.numel() // len(pool) + 1)[: shape.numel()].view(shape)

    if method == "fp8" and key.endswith("_proj.weight"):
        yield key, drawn(20).to(torch.float8_e4m3fn)
        yield f"{key}_scale_inv", torch.full([side // 128 for side in shape], 1e-3)
    elif method == "mxfp4" and key.endswith("_proj") and len(shape) == 3:
        blocks = (shape[0], shape[2], shape[1] // 32)
        yield f"{key}_blocks", torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        yield f"{key}_scales", torch.full(blocks, 120, dtype=torch.uint8)
    else:
        yield key, drawn(0.02) + ("norm" in key)


def run(name: str, folder: Path) -> None:
    source, package = folder / "source", folder / "package"
    for layers in MODELS[name][2]:
        os.environ["SEMIOPEN_HOME"] = str(folder / f"home-{layers}")
        apart(write, name, layers, source)
        to_pack = float(measure("-c", PLAN, source, package)[2])
        seconds, gib, _ = measure("-m", "semiopen", "pack", source, "-o", package, "--layers", 1)
        report(f"{name}, {layers} layers: {seconds:.0f} s, {gib:.2f} GiB of {to_pack:.2f} planned")
        if layers == MODELS[name][2][0]:
            ours, theirs = (measure("-c", TOKENS, each)[2] for each in (package, source))
            report(f"{name}: the package gives {ours.strip()}, and stock {theirs.strip()}")
        shutil.rmtree(source)
        shutil.rmtree(package)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_intermixed_args()
    if not set(arguments.names) <= MODELS.keys():
        parser.error(f"the names are {', '.join(MODELS)}")
    for name in arguments.names or MODELS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            run(name, Path(folder))


if __name__ == "__main__":
    main()
