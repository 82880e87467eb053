"""A request that would reach into the seal fails alone."""

import shutil

import pytest
import safetensors.torch
import torch

from support.adapters import edit_json, save_adapter
from support.under_vllm.forks import Raised
from support.under_vllm.models import OPEN_LAYERS, WIDTH, greedy, prompt
from support.under_vllm.releases import NEWEST, QUICK

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", params=[QUICK, NEWEST])
def engine(request, vllm, wide_llama):
    options = {"enable_lora": True, "enable_prompt_embeds": True}
    with vllm(request.param).engine(wide_llama[1], **options) as engine:
        yield engine


@pytest.fixture
def refusal(engine, wide_stock):
    def refusal(bad_prompt, adapter=None):
        with pytest.raises(Raised) as raised:
            engine.generate([prompt(5), bad_prompt], 2, [None, adapter])
        good, bad = raised.value.outputs
        assert (good["tokens"], good["finish"]) == (greedy(wide_stock, prompt(5), 2), "length")
        assert (bad["tokens"], bad["finish"]) == ([], "error")
        return str(raised.value)

    return refusal


def test_prompt_embeddings_are_refused(refusal):
    assert "SealedError: Prompt embeddings cannot be used" in refusal((3, WIDTH))


def test_streamed_input_is_refused(engine):
    assert "Streamed input cannot be used" in engine.stream_input(prompt(3))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "Sealed layers cannot be adapted or loaded, and these weights hold"),
        ({"layers_to_transform": [1, 2]}, "layers_to_transform names layer 1"),
        ({"target_modules": ["embed_tokens"]}, "model.embed_tokens cannot be adapted"),
    ],
)
def test_an_adapter_that_reaches_the_seal_is_refused(
    refusal, wide_llama, tmp_path, settings, words
):
    save_adapter(tmp_path, wide_llama[0], **settings)
    assert words in refusal(prompt(3), tmp_path)


def test_an_adapter_in_the_older_format_is_checked_too(refusal, wide_llama, tmp_path):
    save_adapter(tmp_path, wide_llama[0])
    file = tmp_path / "adapter_model.safetensors"
    torch.save(safetensors.torch.load_file(file), file.with_suffix(".bin"))
    file.unlink()
    assert "Sealed layers cannot be adapted" in refusal(prompt(3), tmp_path)


def test_an_adapter_of_another_package_is_refused(refusal, wide_llama, tmp_path):
    save_adapter(tmp_path, wide_llama[0], layers_to_transform=OPEN_LAYERS)
    mark = {"name": "wide", "version": "2", "package_id": "0" * 32}
    edit_json(tmp_path / "adapter_config.json", auto_mapping={"semiopen": mark})
    assert "WrongPackageError: The adapter was tuned on wide 2" in refusal(prompt(3), tmp_path)


def test_an_adapter_is_checked_again_when_its_files_change(engine, refusal, wide_llama, tmp_path):
    peft = save_adapter(tmp_path, wide_llama[0], layers_to_transform=OPEN_LAYERS)
    assert engine.generate([prompt(3)], 3, [tmp_path])[0]["tokens"] == greedy(peft, prompt(3), 3)
    save_adapter(tmp_path, wide_llama[0])
    assert "Sealed layers cannot be adapted" in refusal(prompt(3), tmp_path)
    (tmp_path / "adapter_model.safetensors").write_text("Not found")
    assert "cannot be read" in refusal(prompt(3), tmp_path)
    shutil.rmtree(tmp_path)
    assert "cannot be read (FileNotFoundError)" in refusal(prompt(3), tmp_path)
