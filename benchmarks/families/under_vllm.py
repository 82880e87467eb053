"""Which much-used families vLLM serves as packages. docs/results/vllm.md gives the method."""

import argparse
import contextlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import semiopen
from benchmarks.families.shrinking import tiny_config
from support.tiny import make_tokenizer
from support.under_vllm.forks import Forks, Raised
from support.under_vllm.models import greedy, prompt
from support.under_vllm.releases import NEWEST, QUICK

FAMILIES = (
    *("cohere2", "exaone4", "falcon", "falcon_h1", "gemma", "gemma2", "gemma3_text", "gemma4_text"),
    *("glm4", "glm4_moe", "gpt2", "gpt_neox", "granite", "granitemoehybrid", "lfm2", "llama"),
    *("mistral", "mixtral", "nemotron_h", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen3"),
    *("qwen3_moe", "qwen3_next", "smollm3", "stablelm", "starcoder2"),
)
_PROMPTS, _NEW_TOKENS = [prompt(3), prompt(41)], 4
# The CPU's kernels take no head narrower than 32.
_WIDE = dict.fromkeys(("hidden_size", "n_embd", "word_embed_proj_dim", "mamba_d_ssm"), 128)
_WIDE |= {"head_dim": 32, "max_position_embeddings": 256}
_WIDE |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 64)
_MORE: dict[str, dict[str, Any]] = {
    "lfm2": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 64},
    "gemma4_text": {"head_dim": 32, "global_head_dim": 64},
    "glm4_moe": {"head_dim": 32},
    "granitemoehybrid": {"mamba_d_head": 32, "mamba_chunk_size": 16},
    "falcon_h1": {"mamba_d_head": 16, "mamba_chunk_size": 16},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--release", default=NEWEST, help=f"or another, such as {QUICK}")
    parser.add_argument("--model-impl", default="auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
        with contextlib.closing(Forks(arguments.release, VLLM_LOGGING_LEVEL="ERROR")) as forks:
            for family in arguments.families:
                found = _outcome(forks, family, Path(folder, family), arguments.model_impl)
                print(f"| {family} | {found} |", flush=True)


def _outcome(forks: Forks, family: str, folder: Path, backend: str) -> str:
    known = vars(tiny_config(family))
    wide = {name: size for name, size in _WIDE.items() if known.get(name)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **wide | _MORE.get(family, {})))
    for parameter in model.eval().parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.generation_config.eos_token_id = None
    model.save_pretrained(source := folder / family)
    make_tokenizer().save_pretrained(source)
    expected = [greedy(model, each, _NEW_TOKENS) for each in _PROMPTS]
    package = semiopen.pack(source, folder / "package", layers=2).output

    def under_vllm(path: Path) -> str:
        try:
            with forks.engine(path, model_impl=backend, enable_prefix_caching=False) as engine:
                found = [each["tokens"] for each in engine.generate(_PROMPTS, _NEW_TOKENS)]
                how = engine.describe()["backend"]
        except Raised as error:
            return f"fails: {' '.join(str(error).split())[:120]}"
        return f"{'the same' if found == expected else 'OTHER'} tokens ({how})"

    return f"{under_vllm(source)} | {under_vllm(package)}"


if __name__ == "__main__":
    main()
