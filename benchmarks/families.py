"""Pack a tiny random model of every causal family in transformers, and report what happens.

A family that packs is then loaded through SemiOpenModel and compared with the stock model.
Run from the checkout: python benchmarks/families.py [MODEL_TYPE]...
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import semiopen
from semiopen.formats.files import sha256_file
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.shard import Seal, unseal
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, open_for_use
from semiopen.vendor_sdk.sealing.parity import InProcessEnclave

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "rotary_dim": 8,
    "pad_token_id": 0,
}
MAX_PARAMETERS = 20_000_000


def probe(model: transformers.PreTrainedModel) -> list[list[list[int]]]:
    ids = torch.randint(3, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    return [
        model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False, **mode).tolist()
        for mode in ({}, {"num_beams": 2}, {"use_cache": False})
    ]


def tiny_stock(family: str, folder: Path) -> list[list[list[int]]] | None:
    """Save a tiny model and return its tokens, or None if these sizes do not suit the family."""
    try:
        default = AutoConfig.for_model(family)
        config = AutoConfig.for_model(
            family, **{name: value for name, value in SMALL.items() if hasattr(default, name)}
        )
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.1
        model.save_pretrained(folder)
        return probe(AutoModelForCausalLM.from_pretrained(folder))
    except Exception:
        return None


def outcome(family: str, folder: Path) -> str:
    expected = tiny_stock(family, folder / "source")
    if expected is None:
        return "untried"
    try:
        result = semiopen.pack(folder / "source", folder / "package", layers=2)
    except semiopen.SemiOpenError as error:
        return f"refused: {error.message}"
    # The real loader and engine, but in one process: a child for each would take most of the time.
    manifest = result.manifest
    key = semiopen.KeyStore()._keyring.seal(manifest.seal_id)[1]
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, key)
    shard = result.output / SHARD_FILE
    enclave = InProcessEnclave(TorchEngine(unseal(shard, seal, sha256_file(shard)), 2))
    package = open_for_use(result.output, LoadOptions.read(), Hub())
    model, _ = semiopen.SemiOpenModel._load(package, enclave, {})
    return "same tokens" if probe(model) == expected else "WRONG TOKENS"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
            try:
                print(f"{family}\t{outcome(family, Path(folder))}", flush=True)
            except Exception as error:
                print(f"{family}\tFAILED: {error!r}"[:300], flush=True)


if __name__ == "__main__":
    main()
