"""A package with no open layer. `test_families` holds its decoding to the stock model's."""

import copy
import json
import subprocess
import sys
import tarfile

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import semiopen
from semiopen import SemiOpenModel
from semiopen.formats.errors import FormatError
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.architecture.stack import find_stack
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from support.engines import opened
from support.paths import TESTS
from support.tiny import prompts, save_model
from support.training import assert_same_weights, logits, losses

LAYERS = 4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Under its own name and seed, or the shared home would take it for a version of `source`."""
    return save_model(tmp_path_factory.mktemp("original") / "whole", seed=41)


@pytest.fixture(scope="module")
def whole(original, vendor_home):
    return semiopen.pack(original, original.with_name("package"), layers=LAYERS).output


@pytest.fixture(scope="module")
def loaded(whole):
    return SemiOpenModel.from_pretrained(whole)


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom", "mixtral"])
def test_the_enclave_gives_the_last_layers_output_and_not_the_final_norms(family, tmp_path):
    source = save_model(tmp_path / "source", family)
    package = semiopen.pack(source, tmp_path / "package", layers=LAYERS).output
    stock, outputs = AutoModelForCausalLM.from_pretrained(source), []
    find_stack(stock).layers[-1].register_forward_hook(lambda *given: outputs.append(given[-1]))
    stock(prompts())
    tokens = Tokens(prompts().numpy(), None, None)
    output, _ = TorchEngine(opened(package), LAYERS).run(tokens, "float32", None, False)
    # One row, so that this index also unpacks a layer's tuple.
    expected = outputs[0][0].flatten()
    torch.testing.assert_close(torch.frombuffer(output, dtype=torch.float32), expected)


def test_it_is_planned_described_and_found_whole(original, whole):
    plan = semiopen.plan_pack(original, layers=LAYERS)
    assert plan.sealed_bytes == pytest.approx((whole / "sealed.safetensors").stat().st_size, 0.1)
    with pytest.raises(semiopen.SemiOpenError, match="from 1 to 4"):
        semiopen.plan_pack(original, layers=LAYERS + 1)
    assert semiopen.verify(whole).ok
    assert semiopen.doctor(whole).ok
    assert "All of its 4 layers are encrypted" in (whole / "README.md").read_text()


def test_the_head_and_norm_are_trained_saved_and_resealed(whole, loaded, original, tmp_path):
    ours, twin = copy.deepcopy(loaded), AutoModelForCausalLM.from_pretrained(original)
    twin.model.embed_tokens.requires_grad_(False)
    twin.model.layers.requires_grad_(False)
    assert losses(ours, tmp_path) == pytest.approx(losses(twin, tmp_path), abs=1e-4)
    assert_same_weights(ours, twin)
    ours.save_pretrained(tmp_path / "tuned")
    semiopen.reseal(tmp_path / "tuned", semiopen.rekey(whole, tmp_path / "rekeyed").output)
    resealed = SemiOpenModel.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(logits(resealed), logits(twin), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_fits_the_head_and_nothing_else(loaded, original, tmp_path):
    def adapter(*targets):
        config = LoraConfig(target_modules=list(targets), init_lora_weights=False)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(original), config)
        adapted.save_pretrained(tmp_path)
        return adapted

    expected = logits(adapter("lm_head"))
    actual = logits(PeftModel.from_pretrained(copy.deepcopy(loaded), tmp_path))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    adapter("lm_head", "q_proj")
    with pytest.raises(semiopen.SealedError, match="Every layer is sealed"):
        PeftModel.from_pretrained(copy.deepcopy(loaded), tmp_path)
    with pytest.raises(ValueError, match="not found"):
        get_peft_model(copy.deepcopy(loaded), LoraConfig(target_modules=["q_proj"]))


def test_only_such_a_package_needs_a_later_release(whole, package, tmp_path):
    fields = json.loads((whole / "semiopen.json").read_text())
    assert json.loads((package / "semiopen.json").read_text())["format_version"] == 1
    with pytest.raises(FormatError, match="version 1 lacks"):
        Manifest.from_fields(fields | {"format_version": 1}, "It")
    release = TESTS / "vectors/release-0.1"
    with tarfile.open(release / "enclave.tar.xz") as bundle:
        bundle.extractall(tmp_path, filter="data")
    command = [sys.executable, "-I", "-B", "semiopen-enclave/app", whole]
    command += ["--license", release / "license.json", "--connection-file", "new.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "Upgrade semiopen" in result.stderr
