"""vLLM makes the checks that `from_pretrained` makes, before it reads a package."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import semiopen
from support.adapters import edit_json
from support.under_vllm.forks import Forks, Raised
from support.under_vllm.models import greedy, prompt
from support.under_vllm.releases import NEWEST, QUICK

pytestmark = pytest.mark.system

OPEN_SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def refusal(vllm):
    def refusal(model, settings=None, **options):
        with pytest.raises(Raised) as raised, vllm(NEWEST).engine(model, settings, **options):
            pass
        return str(raised.value)

    return refusal


@pytest.fixture
def copied(wide_llama, tmp_path):
    return Path(shutil.copytree(wide_llama[1], tmp_path / "copy"))


@pytest.fixture(scope="module")
def tuned(wide_llama, tmp_path_factory):
    """A saved fine-tune, and what it generates."""
    model = semiopen.SemiOpenModel.from_pretrained(wide_llama[1])
    before = greedy(model, prompt(9), 5)
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("tuned"))
    after = greedy(model, prompt(9), 5)
    assert after != before
    return folder, after


@pytest.mark.parametrize("release", [QUICK, NEWEST])
def test_a_saved_fine_tune_is_served(vllm, tuned, release):
    with vllm(release).engine(tuned[0]) as engine:
        assert engine.generate([prompt(9)], 5)[0]["tokens"] == tuned[1]


def test_a_fine_tune_from_someone_else_must_be_allowed(refusal, tuned, tmp_path):
    assert "SEMIOPEN_ALLOW_DERIVED=1" in refusal(tuned[0], {"SEMIOPEN_HOME": tmp_path})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.layers.3.mlp.up_proj.weight": None}, "no weights that fit model.layers.3.mlp.up"),
        ({"model.layers.3.gate.weight": torch.zeros(1)}, "no place for model.layers.3.gate"),
        ({"embed_tokens.weight": torch.zeros(259, 128)}, "embedding is not the vendor's"),
    ],
)
def test_a_fine_tune_with_its_hashes_rewritten_is_still_held_to_the_model(
    refusal, tuned, tmp_path, change, words
):
    folder = Path(shutil.copytree(tuned[0], tmp_path / "forged"))
    tensors = safetensors.torch.load_file(folder / OPEN_SHARD) | change
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    (folder / OPEN_SHARD).write_bytes(data := safetensors.torch.save(kept, {"format": "pt"}))
    files = json.loads((listing := folder / "semiopen-derived.json").read_text())["files"]
    edit_json(listing, files=files | {OPEN_SHARD: hashlib.sha256(data).hexdigest()})
    assert words in refusal(folder, {"SEMIOPEN_ALLOW_DERIVED": 1})


def test_a_fine_tune_with_another_head_is_refused(refusal, wide_llama, tmp_path):
    model = semiopen.SemiOpenModel.from_pretrained(wide_llama[1], head="sequence-classification")
    model.save_pretrained(tmp_path)
    assert "head is sequence-classification" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "sealed.safetensors", OPEN_SHARD])
def test_a_changed_file_is_refused_by_name(refusal, copied, name):
    with (copied / name).open("ab") as file:
        file.write(b" ")
    words = refusal(copied)
    assert words.startswith("IntegrityError")
    assert name in words


@pytest.mark.parametrize(
    "name",
    [
        "sentence_bert_config.json",
        "hf_quant_config.json",
        "params.json",
        "a/consolidated.safetensors",
    ],
)
def test_an_added_file_that_only_vllm_would_read_is_refused(refusal, copied, name):
    (copied / name).parent.mkdir(exist_ok=True)
    for added in (name, "enclave.json", "trainer_state.json"):
        (copied / added).write_text("{}")
    words = refusal(copied)
    assert f"{name!r} is not part of the package" in words
    assert "enclave.json" not in words
    assert "trainer_state.json" not in words


def test_weights_are_reloaded_only_from_the_checked_package(vllm, wide_llama, wide_stock, copied):
    with vllm(QUICK).engine(copied) as engine:
        with pytest.raises(Raised, match="only with its own weights"):
            engine.reload_weights(weights_path=str(wide_llama[0]))
        (copied / OPEN_SHARD).unlink()
        with pytest.raises(Raised, match=f"IntegrityError: .*{OPEN_SHARD}"):
            engine.reload_weights()
        assert engine.generate([prompt(9)], 3)[0]["tokens"] == greedy(wide_stock, prompt(9), 3)


def test_a_package_that_poses_as_the_stock_model_is_refused(refusal, copied):
    edit_json(copied / "config.json", architectures=["LlamaForCausalLM"])
    assert "config.json" in refusal(copied)


def test_the_vendors_key_must_be_the_signer(refusal, wide_llama, tmp_path):
    other = semiopen.KeyStore(tmp_path / "other")
    other.create()
    (key := tmp_path / "vendor.pem").write_text(other.public_key())
    assert refusal(wide_llama[1], {"SEMIOPEN_VENDOR_KEY": key}).startswith("SignerError")


def test_with_no_key_and_no_enclave_it_does_not_start(refusal, wide_llama, tmp_path):
    assert refusal(wide_llama[1], {"SEMIOPEN_HOME": tmp_path}).startswith("MissingKeyError")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hf_overrides": {"rope_parameters": {"rope_theta": 5.0}}}, "--hf-overrides cannot"),
        ({"hf_config_path": "/"}, "--hf-config-path cannot"),
        ({"load_format": "dummy"}, "--load-format cannot"),
        ({"runner": "pooling", "convert": "embed"}, "Pooling cannot"),
        ({"kv_offloading_size": 1}, "KV offloading cannot"),
        ({"kernel_config": {"monokernel": True}}, "--monokernel cannot"),
        ({"settings": {"VLLM_USE_RUST_FRONTEND": 1}}, "Rust front end cannot"),
        ({"pipeline_parallel_size": 2}, "Set VLLM_PP_LAYER_PARTITION"),
    ],
)
def test_options_that_would_part_the_model_from_its_enclave_are_refused(
    refusal, wide_llama, options, words
):
    assert words in refusal(wide_llama[1], **options)


def test_an_untested_release_serves_other_models_but_a_package_only_if_allowed(vllm, wide_llama):
    def start(model, **settings):
        with vllm(QUICK).process(**settings) as engine:
            engine.claim_version("0.99.1")
            engine.start(str(model), **vllm(QUICK).options)
            return engine.generate([prompt(4)], 3)[0]["tokens"]

    with pytest.raises(Raised, match=r"tested with vLLM 0\.32, .* and this is vLLM 0\.99\.1"):
        start(wide_llama[1])
    assert start(wide_llama[1], SEMIOPEN_ALLOW_UNTESTED_VLLM=1) == start(wide_llama[0])


def test_a_hub_id_is_served_at_the_revision_asked_for(
    hub_client, hub, wide_llama, wide_stock, request, monkeypatch
):
    pushed = semiopen.push(wide_llama[1], "acme/wide", endpoint=hub.url, token=hub.token)
    repo = hub.repos["acme/wide"]
    repo.commit(repo.files() | {"tokenizer.json": repo.files()["tokenizer.json"] + b" "})
    forks = Forks(NEWEST, HF_HUB_OFFLINE=0, HF_ENDPOINT=hub.url, HF_TOKEN=hub.token)
    request.addfinalizer(forks.close)
    with forks.engine("acme/wide", revision=pushed.commit) as engine:
        assert engine.generate([prompt(9)], 4)[0]["tokens"] == greedy(wide_stock, prompt(9), 4)
        assert engine.describe()["name"] == "acme/wide"
    with (
        pytest.raises(Raised, match=r"IntegrityError: .*tokenizer\.json"),
        forks.engine("acme/wide"),
    ):
        pass
