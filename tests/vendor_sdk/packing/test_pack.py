import json
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import semiopen
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.vendor_sdk.packing import open_shards
from support.killing import killed_at
from support.processes import cli
from support.spec_reader import read_shard
from support.tiny import generated, left_padded, make_model, prompts, save_model


@pytest.fixture
def source_copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def raw(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def test_every_tensor_is_byte_identical_in_the_shard_that_the_index_names(tmp_path, monkeypatch):
    monkeypatch.setattr(open_shards, "_MAX_SHARD_BYTES", 30_000)
    source = save_model(tmp_path / "source", "mixtral", torch.bfloat16, max_shard_size="20KB")
    parts = list(source.glob("*.safetensors"))
    weights = {name: tensor for path in parts for name, tensor in load_file(path).items()}
    result = semiopen.pack(source, tmp_path / "package", layers=1)
    key = semiopen.KeyStore()._keyring.seal(result.manifest.seal_id)[1]
    sealed = read_shard(result.output / "sealed.safetensors", key)

    index = json.loads((result.output / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == weights.keys()
    assert min(len(parts), len(set(index.values()))) > 3
    for name, file in index.items():
        if ".layers.0." in name:
            assert file == "sealed.safetensors"
            assert sealed.pop(name) == ("BF16", list(weights[name].shape), raw(weights[name]))
        else:
            assert raw(load_file(result.output / file)[name]) == raw(weights[name])
    assert sealed.keys() == {"__semiopen__.config", "__semiopen__.stem.model.embed_tokens.weight"}


def test_side_files_are_copied_by_allow_list(source_copy, tmp_path):
    (source_copy / "README.md").write_text("---\nlicense: mit\n---\n# Original card\n")
    for name in (
        "LICENSE",
        "LICENSE-2.0.txt",
        "license.json",
        "license_key.txt",
        "license-acme",
        "notes.txt",
        "key.pem",
        "train.py",
    ):
        (source_copy / name).write_text(name)
    with pytest.warns(semiopen.SemiOpenWarning, match="left out: license-acme, license.json"):
        package = semiopen.pack(source_copy, tmp_path / "package", layers=1).output
    assert sorted(path.name for path in package.iterdir()) == [
        "LICENSE",
        "LICENSE-2.0.txt",
        "README.md",
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
        "model.sig",
        "modeling_semiopen.py",
        "sealed.safetensors",
        "semiopen.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    card = (package / "README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\n")
    assert card.index("# Original card") < card.index("not been audited")
    config = AutoConfig.from_pretrained(package)
    assert (config.model_type, config.architectures) == ("llama", ["SemiOpenModel"])
    assert AutoTokenizer.from_pretrained(package).chat_template
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in package.iterdir())


def test_the_key_store_records_each_seal_and_the_package_holds_no_key(source, tmp_path, new_home):
    first = semiopen.pack(source, tmp_path / "a", layers=1)
    with pytest.warns(semiopen.SemiOpenWarning, match="already shipped open in tiny-llama 1"):
        second = semiopen.pack(source, tmp_path / "b", layers=3, name="Tiny", version="v2")
    assert (first.signer_is_new, second.signer_is_new, second.signer) == (True, False, first.signer)
    one, two = semiopen.KeyStore().catalog().seals.values()
    assert (one.name, one.version, one.sealed_layers) == ("tiny-llama", "1", 1)
    assert (two.name, two.version, two.sealed_layers) == ("Tiny", "v2", 3)
    assert one.source_sha256 == two.source_sha256
    assert one.package_id != two.package_id

    stored = json.loads((new_home / "keys/keystore.json").read_text())["unlocked"]["secrets"]
    everything = b"".join(path.read_bytes() for path in first.output.iterdir())
    secrets = semiopen.KeyStore()._keyring.read().secrets
    assert len(secrets) == 4
    for name, secret in secrets.items():
        for form in (secret, secret.hex().encode(), stored[name].encode()):
            assert form not in everything


def test_signer_admits_no_other_key_and_creates_none(source, tmp_path, new_home):
    with pytest.raises(semiopen.SignerError, match="it has none"):
        semiopen.pack(source, tmp_path / "out", layers=1, signer="ab" * 32)
    fingerprint, is_new = semiopen.KeyStore().create()
    assert is_new
    with pytest.raises(semiopen.SignerError, match=fingerprint):
        semiopen.pack(source, tmp_path / "out", layers=1, signer="ab" * 32)
    assert not (tmp_path / "out").exists()
    assert (
        semiopen.pack(source, tmp_path / "out", layers=1, signer=fingerprint).signer == fingerprint
    )


def test_an_output_is_replaced_only_when_asked_and_only_if_it_is_a_package(source_copy, tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    first = semiopen.pack(source_copy, output, layers=1).manifest
    with pytest.raises(semiopen.SemiOpenError, match="holds a package already"):
        semiopen.pack(source_copy, output, layers=1)
    assert semiopen.inspect(output) == first
    second = semiopen.pack(source_copy, output, layers=2, overwrite=True).manifest
    assert semiopen.verify(output).manifest == second
    assert first.seal_id in semiopen.KeyStore().catalog().seals

    (output / "keys.backup").write_text("mine")
    with pytest.raises(semiopen.SemiOpenError, match=r"keys\.backup.* would be lost"):
        semiopen.pack(source_copy, output, layers=1, overwrite=True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("mine")
    for precious in (tmp_path / "notes", tmp_path / "notes/thesis.txt", source_copy, tmp_path):
        with pytest.raises(semiopen.SemiOpenError, match=r"never replaced|would hold"):
            semiopen.pack(source_copy, precious, layers=1, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "out", "source"]


def test_the_key_is_on_disk_before_the_package_has_its_name(source, tmp_path, monkeypatch):
    rename, seen = Path.rename, []

    def watched(folder, output):
        stored = json.loads((semiopen.KeyStore().home / "keys/keystore.json").read_text())
        seal_id = semiopen.inspect(folder).seal_id
        seen.append((seal_id in stored["unlocked"]["secrets"], output.exists()))
        rename(folder, output)

    monkeypatch.setattr(Path, "rename", watched)
    semiopen.pack(source, tmp_path / "out", layers=1)
    assert seen == [(True, False)]


def test_a_kill_leaves_no_package_and_no_plaintext_and_the_next_run_cleans_up(source, tmp_path):
    def die(step, done, total):
        if step.startswith("Writing") and done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def pack():
        os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path)
        semiopen.pack(source, tmp_path / "out", layers=2, progress=die)

    assert killed_at(None, pack)
    assert not (tmp_path / "out").exists()
    (leftover,) = tmp_path.glob(".out.*")
    assert (leftover / "sealed.safetensors").exists()
    everything = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for name, tensor in load_file(source / "model.safetensors").items():
        if ".layers.0." in name or ".layers.1." in name:
            assert raw(tensor)[:32] not in everything

    semiopen.pack(source, tmp_path / "out", layers=2)
    assert not leftover.exists()


def test_a_write_that_fails_keeps_the_old_package_and_leaves_nothing_else(
    source, package_copy, monkeypatch
):
    # Bytecode would be left cut short, and break every later import of its module.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def limit_file_size():  # The kernel then fails writes part-way, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = semiopen.inspect(package_copy)
    arguments = ("pack", source, "--layers", 2, "-o", package_copy, "--overwrite")
    result = cli(*arguments, check=False, preexec_fn=limit_file_size)
    assert "File too large" in result.stderr
    assert list(package_copy.parent.iterdir()) == [package_copy]
    assert semiopen.verify(package_copy).ok
    assert semiopen.inspect(package_copy) == before


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bert", "encoder-only"),
        ("distilbert", "encoder-only"),
        ("t5", "encoder-decoder"),
        ("bart", "encoder-decoder"),
        ("qwen2_vl", "multimodal"),
    ],
)
def test_other_kinds_of_model_are_refused_from_the_config_alone(family, reason, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path / "source")
    with pytest.raises(semiopen.UnsupportedModelError, match=reason):
        semiopen.pack(tmp_path / "source", tmp_path / "out", layers=1)


def test_bidirectional_attention_is_refused(tmp_path):
    source = save_model(tmp_path / "source", "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(semiopen.UnsupportedModelError, match="not causal"):
        semiopen.pack(source, tmp_path / "out", layers=1)


def test_a_split_that_changes_the_logits_is_refused(source, tmp_path, monkeypatch):
    run = TorchEngine.run

    def ignoring_padding(self, tokens, *rest):
        return run(self, type(tokens)(tokens.ids, tokens.positions, None), *rest)

    monkeypatch.setattr(TorchEngine, "run", ignoring_padding)
    with pytest.raises(semiopen.UnsupportedModelError, match="its results change by up to"):
        semiopen.pack(source, tmp_path / "out", layers=1)
    assert not any(tmp_path.iterdir())


def test_a_family_with_tuple_outputs_works_by_the_same_mechanism(tmp_path):
    source = save_model(tmp_path / "source", "bloom")
    stitched = semiopen.SemiOpenModel.from_pretrained(
        semiopen.pack(source, tmp_path / "out", layers=2).output
    )
    stock = AutoModelForCausalLM.from_pretrained(source)
    for options in ({}, {"num_beams": 2}, {"use_cache": False}):
        assert generated(stitched, left_padded(), **options) == generated(
            stock, left_padded(), **options
        )


def test_a_tied_embedding_stored_only_as_the_head_reaches_the_enclave(tmp_path):
    source = save_model(tmp_path / "source", "qwen2")
    edit_weights(source, lambda w: w.update({"lm_head.weight": w.pop("model.embed_tokens.weight")}))
    result = semiopen.pack(source, tmp_path / "out", layers=1)
    assert list(result.manifest.stem_tensors) == ["lm_head.weight"]
    stitched = semiopen.SemiOpenModel.from_pretrained(result.output)
    assert generated(stitched, prompts()) == generated(make_model("qwen2"), prompts())
    assert not stitched.get_input_embeddings().weight.requires_grad


def test_unused_tensors_are_left_out_and_listed(source_copy, tmp_path):
    extra = {"ema.layers.0.weight": torch.ones(3), "model.layers.0.rotary.inv_freq": torch.ones(3)}
    edit_weights(source_copy, lambda weights: weights.update(extra))
    with pytest.warns(semiopen.SemiOpenWarning, match=r"1 tensors .* such as ema\.layers"):
        result = semiopen.pack(source_copy, tmp_path / "out", layers=1)
    assert sorted(result.manifest.dropped_tensors) == sorted(extra)
    assert b"ema.layers" not in (result.output / "model-00001-of-00001.safetensors").read_bytes()


DAMAGE = {
    "lacks 1 of its model's tensors": lambda f: edit_weights(f, lambda w: w.pop("lm_head.weight")),
    "config.json implies": lambda f: edit_config(f, intermediate_size=64),
    "not finite": lambda f: edit_weights(f, lambda w: w["model.norm.weight"].fill_(torch.nan)),
    "its header describes": lambda f: os.truncate(f / "model.safetensors", 50_000),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "tokenizer cannot be loaded": lambda f: os.truncate(f / "tokenizer.json", 500),
    "would be published": lambda f: (f / "LICENSE").symlink_to("model.safetensors"),
    "not beside it": lambda f: edit_config(f, transformers_weights="../other.safetensors"),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "runs no custom code": lambda f: edit_config(f, model_type="home_made"),
    "needs custom code": lambda f: edit_config(
        f, architectures=["Mine"], auto_map={"AutoModelForCausalLM": "mine.Mine"}
    ),
    "quantised": lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_source_is_refused_with_its_cause(source_copy, tmp_path, cause):
    DAMAGE[cause](source_copy)
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        semiopen.pack(source_copy, tmp_path / "out", layers=1)
    assert list(tmp_path.iterdir()) == [source_copy]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": 0}, "from 1 to 4"),
        ({"layers": 5}, "from 1 to 4"),
        ({"layers": 1, "epsilon": 0.1}, "would do nothing"),
        ({"layers": 1, "name": "a\nb"}, "name"),
        ({"layers": 1, "revision": "v1"}, "no revisions"),
    ],
)
def test_bad_options_are_named(source, tmp_path, options, cause):
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        semiopen.pack(source, tmp_path / "out", **options)


def test_a_package_is_no_source(package, tmp_path):
    with pytest.raises(semiopen.SourceError, match="is a package already"):
        semiopen.pack(package, tmp_path / "out", layers=1)


def test_the_weights_that_the_config_names_are_the_ones_packed(source_copy, tmp_path):
    shutil.copy(source_copy / "model.safetensors", source_copy / "new.safetensors")
    edit_weights(source_copy, lambda weights: weights["model.norm.weight"].zero_())
    edit_config(source_copy, transformers_weights="new.safetensors")
    output = semiopen.pack(source_copy, tmp_path / "out", layers=1).output
    assert load_file(output / "model-00001-of-00001.safetensors")["model.norm.weight"].all()


def test_a_repos_own_copy_of_a_stock_class_draws_a_warning(source_copy, tmp_path):
    edit_config(source_copy, auto_map={"AutoModelForCausalLM": "mine.LlamaForCausalLM"})
    with pytest.warns(semiopen.SemiOpenWarning, match="not run or compared"):
        semiopen.pack(source_copy, tmp_path / "out", layers=1)


def test_a_bare_gpt2_vocabulary_is_loaded_by_the_configs_family(tmp_path):
    folder = save_model(tmp_path / "source", "gpt2")
    AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert semiopen.select(folder, max_samples=2).samples_used == 2
