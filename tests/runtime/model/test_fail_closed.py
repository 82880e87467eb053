"""A package never runs with random, missing or unverified weights, and leaks no sealed ones."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import semiopen
from semiopen import SemiOpenModel
from support.processes import enclave_process
from support.tiny import FAMILIES, generated, prompts, save_model


def is_sealed(name):
    return ".layers.0." in name or ".layers.1." in name or ".h.0." in name or ".h.1." in name


def excerpts(tensor):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return [data[:32], data[len(data) // 2 :][:32], data[-32:]]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_file_holds_a_sealed_tensor_and_stock_loaders_raise(family, tmp_path):
    source = save_model(tmp_path / "source", family)
    weights = load_file(source / "model.safetensors")
    # Source repos often hold their weights a second time.
    torch.save(weights, source / "pytorch_model.bin")
    for name in ("original/consolidated.safetensors", "LICENSE.safetensors"):
        (source / name).parent.mkdir(exist_ok=True)
        shutil.copy(source / "model.safetensors", source / name)
    package = semiopen.pack(source, tmp_path / "package", layers=2).output

    everything = b"".join(path.read_bytes() for path in package.rglob("*") if path.is_file())
    assert 0 < sum(map(is_sealed, weights)) < len(weights)
    for name, tensor in weights.items():
        assert [part in everything for part in excerpts(tensor)] == [not is_sealed(name)] * 3, name

    concrete = type(AutoModelForCausalLM.from_pretrained(source))
    for loader in (AutoModelForCausalLM, concrete):
        with pytest.raises(RuntimeError, match=r"mismatched|conversion"):
            loader.from_pretrained(package)


def test_the_stitched_model_holds_no_sealed_tensor(model, source):
    cache = model(prompts(), use_cache=True).cache
    held = [*model.parameters(), *model.buffers(), *(layer.keys for layer in cache.layers)]
    held += [v for m in model.modules() for v in vars(m).values() if isinstance(v, torch.Tensor)]
    everything = b"".join(tensor.detach().contiguous().numpy().tobytes() for tensor in held)
    for name, tensor in load_file(source / "model.safetensors").items():
        assert (excerpts(tensor)[0] in everything) != is_sealed(name), name


def test_trust_remote_code_gives_the_stitched_model(model, package, stock):
    loaded = AutoModelForCausalLM.from_pretrained(
        package, trust_remote_code=True, dtype=torch.float32
    )
    assert isinstance(loaded, SemiOpenModel)
    assert isinstance(loaded, LlamaForCausalLM)
    assert generated(loaded, prompts()) == generated(stock, prompts())
    assert enclave_process(loaded) is enclave_process(model)


def test_a_missing_key_is_named(package, new_home):
    with (
        pytest.warns(semiopen.SemiOpenWarning, match="is unchecked"),
        pytest.raises(semiopen.MissingKeyError, match="has no key for seal"),
    ):
        SemiOpenModel.from_pretrained(package)


def test_the_vendor_key_must_be_the_signer(model, package, tmp_path, monkeypatch):
    right, wrong = tmp_path / "right.pem", tmp_path / "wrong.pem"
    right.write_text(semiopen.KeyStore().public_key())
    other = semiopen.KeyStore(tmp_path / "other")
    other.create()
    wrong.write_text(other.public_key())

    with warnings.catch_warnings():
        warnings.simplefilter("error", semiopen.SemiOpenWarning)
        SemiOpenModel.from_pretrained(package, vendor_key=right)
    with pytest.raises(semiopen.SignerError, match=r"is signed by .* but the vendor key"):
        SemiOpenModel.from_pretrained(package, vendor_key=wrong)
    monkeypatch.setenv("SEMIOPEN_VENDOR_KEY", str(wrong))
    with pytest.raises(semiopen.SignerError):
        AutoModelForCausalLM.from_pretrained(package, trust_remote_code=True)


def test_a_change_to_any_file_is_refused_by_name(model, package_copy):
    paths = sorted(package_copy.iterdir())
    assert len(paths) >= 10
    for path in paths:
        original = path.read_bytes()
        middle = len(original) // 2
        path.write_bytes(original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :])
        with pytest.raises((semiopen.IntegrityError, semiopen.FormatError), match=path.name):
            SemiOpenModel.from_pretrained(package_copy)
        path.unlink()
        with pytest.raises((semiopen.IntegrityError, semiopen.SourceError), match=path.name):
            SemiOpenModel.from_pretrained(package_copy)
        path.write_bytes(original)


def test_a_newer_format_asks_for_an_upgrade(package_copy):
    path = package_copy / "semiopen.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(semiopen.NewerFormatError, match=r"version 99.*Upgrade semiopen"):
        SemiOpenModel.from_pretrained(package_copy)


def test_the_enclave_checks_the_shard_itself(source, tmp_path):
    package = semiopen.pack(source, tmp_path / "package", layers=1).output
    model = SemiOpenModel.from_pretrained(package)
    shard = package / "sealed.safetensors"
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1
    shard.write_bytes(data)
    enclave_process(model).kill()
    with pytest.raises(semiopen.IntegrityError, match="failed authentication"):
        model(prompts())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"variant": "fp16"}, "variant"),
        ({"use_safetensors": False}, "use_safetensors"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
    ],
)
def test_options_that_would_part_the_model_from_its_enclave_are_refused(
    model, package, options, named
):
    with pytest.raises(semiopen.SealedError, match=named):
        SemiOpenModel.from_pretrained(package, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("attention_bias", True), ("transformers_weights", "x/y.safetensors"), ("is_causal", False)],
)
def test_a_changed_config_cannot_bring_in_other_weights_or_masks(model, package, name, value):
    config = AutoConfig.from_pretrained(package)
    setattr(config, name, value)
    with pytest.raises(semiopen.SealedError, match=name):
        SemiOpenModel.from_pretrained(package, config=config, ignore_mismatched_sizes=True)


def test_a_model_built_from_the_config_does_not_run(model):
    with pytest.raises(semiopen.EnclaveError, match="has no enclave"):
        type(model)(model.config)(prompts())


def test_ordinary_options_pass_through(model, package, stock):
    loaded = SemiOpenModel.from_pretrained(
        package, device_map="cpu", attn_implementation="eager", use_cache=False, pad_token_id=2
    )
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert generated(loaded, prompts()) == generated(stock, prompts())
