"""The layouts that vendors really have."""

import json
import os
import shutil
import zipfile
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

import semiopen
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.vendor_sdk.samples import default_samples
from semiopen.vendor_sdk.sealing import parity
from semiopen.vendor_sdk.sources import meta_layout
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel
from support import meta_llama
from support.processes import cli_json
from support.tiny import FAMILIES, generated, make_model, prompts, save_model


def digest(result):
    return semiopen.KeyStore().catalog().seals[result.manifest.seal_id].source_sha256


@pytest.fixture
def meta(tmp_path):
    return meta_llama.save(tmp_path / "meta", meta_llama.make_weights(), parts=2)


def test_metas_layout_in_two_parts_gives_the_logits_of_an_independent_llama(meta, tmp_path):
    (meta / "LICENSE.txt").write_text("terms")
    result = semiopen.pack(meta, tmp_path / "out", epsilon=0.5)
    assert result.manifest.dropped_tensors == ["rope.freqs"]
    assert (result.output / "LICENSE.txt").exists()
    model = semiopen.SemiOpenModel.from_pretrained(result.output)
    ids = prompts(1, 20)
    expected = meta_llama.logits(meta_llama.make_weights(), ids[0])
    torch.testing.assert_close(model(ids).logits[0], expected, atol=1e-4, rtol=0)
    assert (model.generation_config.bos_token_id, model.generation_config.eos_token_id) == (1, 2)

    whole = meta_llama.save(tmp_path / "whole", meta_llama.make_weights(), parts=1)
    assert digest(semiopen.pack(whole, tmp_path / "other", layers=1)) == digest(result)


def test_the_converted_tokenizer_agrees_with_sentencepiece(meta, tmp_path):
    ours = AutoTokenizer.from_pretrained(semiopen.pack(meta, tmp_path / "out", layers=1).output)
    theirs = SentencePieceProcessor(model_file=str(meta / "tokenizer.model"))
    for text in (*default_samples(), " leading", "a  b   c ", "\n\ttab", "Ünï 字 🙂", ""):
        ids = theirs.encode(text, add_bos=True)
        assert ours(text).input_ids == ids
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids)


@pytest.mark.parametrize(
    ("params", "width"),
    [
        ({"dim": 4096, "n_heads": 32, "multiple_of": 256}, 11008),
        ({"dim": 5120, "n_heads": 40, "multiple_of": 256}, 13824),
        ({"dim": 8192, "n_heads": 64, "multiple_of": 4096, "ffn_dim_multiplier": 1.3}, 28672),
    ],
)
def test_the_published_sizes_of_llama_2(params, width):
    fields = meta_layout.config_fields({**params, "n_layers": 2, "vocab_size": -1}, 32000)
    assert (fields["intermediate_size"], fields["vocab_size"]) == (width, 32000)


def edit_params(folder, **fields):
    (folder / "params.json").write_text(json.dumps(meta_llama.PARAMS | fields))


META_DAMAGE = {
    "consolidated.00.pth is missing": lambda f: (f / "consolidated.00.pth").unlink(),
    "a part is missing": lambda f: (f / "consolidated.01.pth").unlink(),
    "cut short or damaged": lambda f: os.truncate(f / "consolidated.01.pth", 9000),
    "one folder up": lambda f: (f / "tokenizer.model").unlink(),
    "not a SentencePiece model": lambda f: (f / "tokenizer.model").write_text("IQ== 0\n"),
    "is not a SentencePiece": lambda f: (f / "tokenizer.model").write_text(""),
    "Git LFS pointer": lambda f: (f / "tokenizer.model").write_text("version https://git-lfs.x"),
    "no Llama 1 or 2": lambda f: edit_params(f, use_scaled_rope=True),
    "no positive number for dim": lambda f: edit_params(f, dim="wide"),
}


@pytest.mark.parametrize("cause", META_DAMAGE)
def test_a_bad_meta_source_is_refused_with_its_cause(meta, tmp_path, cause):
    META_DAMAGE[cause](meta)
    with pytest.raises(semiopen.SourceError, match=cause):
        semiopen.pack(meta, tmp_path / "out", layers=1)


def as_bin(source, folder, form):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights, path = load_file(source / "model.safetensors"), folder / "pytorch_model.bin"
    if form == "sharded":
        weight_map = {name: f"part-{n % 3}.bin" for n, name in enumerate(weights)}
        for file in set(weight_map.values()):
            torch.save({k: v for k, v in weights.items() if weight_map[k] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    elif form == "transposed":
        torch.save({k: v.t().contiguous().t() for k, v in weights.items()}, path)
    else:
        torch.save(weights, path, _use_new_zipfile_serialization=form != "before zip")
    if form == "zipped again":
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, data in members.items():
                new.writestr(name, data)
    return folder


@pytest.mark.parametrize("form", ["single", "sharded", "transposed", "before zip", "zipped again"])
def test_a_bin_checkpoint_gives_the_same_open_shard_and_weights(source, package, tmp_path, form):
    result = semiopen.pack(as_bin(source, tmp_path / "bin", form), tmp_path / "out", layers=2)
    shard = "model-00001-of-00001.safetensors"
    torch.testing.assert_close(
        load_file(result.output / shard), load_file(package / shard), atol=0, rtol=0
    )
    assert digest(result) == digest(SimpleNamespace(manifest=semiopen.inspect(package)))


def test_an_old_gpt2_bin_with_no_prefix_and_stale_buffers_generates_as_stock(tmp_path):
    folder, stock = save_model(tmp_path / "source", "gpt2"), make_model("gpt2")
    (folder / "model.safetensors").unlink()
    stale = {
        f"h.{n}.attn.{name}": torch.ones(1) for n in range(4) for name in ("bias", "masked_bias")
    }
    torch.save(stock.transformer.state_dict() | stale, folder / "pytorch_model.bin")
    result = semiopen.pack(folder, tmp_path / "out", layers=2)
    assert sorted(result.manifest.dropped_tensors) == sorted(stale)
    model = semiopen.SemiOpenModel.from_pretrained(result.output)
    assert generated(model, prompts()) == generated(stock, prompts())


def test_a_pickle_that_holds_code_is_refused_unrun(source, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = as_bin(source, tmp_path / "bin", "single")
    torch.save({"lm_head.weight": MakesFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(semiopen.SourceError, match="could run its code"):
        semiopen.pack(folder, tmp_path / "out", layers=1)
    assert not (tmp_path / "ran").exists()


def test_a_custom_tokenizer_runs_only_when_trusted_and_ships_as_data(source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "mine.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Mine(transformers.PreTrainedTokenizerFast): pass\n"
    )
    path = folder / "tokenizer_config.json"
    custom = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | custom))
    with pytest.raises(semiopen.UnsupportedModelError, match="--trust-remote-code"):
        semiopen.pack(folder, tmp_path / "out", layers=1)
    assert not (tmp_path / "ran").exists()
    output = semiopen.pack(folder, tmp_path / "out", layers=1, trust_remote_code=True).output
    assert (tmp_path / "ran").exists()
    assert "mine" not in (output / "tokenizer_config.json").read_text().lower()
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (output, source))
    assert (ours("Hi!"), ours.chat_template) == (theirs("Hi!"), theirs.chat_template)


def test_gguf_is_refused_with_advice(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "model.gguf").write_text("{}")
    with pytest.raises(semiopen.UnsupportedModelError, match="unquantised"):
        semiopen.pack(tmp_path / "source", tmp_path / "out", layers=1)


def test_quantised_tensors_are_refused_though_the_config_is_silent(source, tmp_path):
    path = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.int8)}, path)
    with pytest.raises(semiopen.UnsupportedModelError, match="quantised to I8"):
        semiopen.pack(path.parent, tmp_path / "out", layers=1)


def test_too_little_disk_is_refused_before_any_scoring(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    steps = []
    with pytest.raises(
        semiopen.SemiOpenError, match=r"has 1.0 kB free, which is [\d.]+ kB less than"
    ):
        semiopen.pack(source, tmp_path / "out", progress=lambda *step: steps.append(step))
    assert steps == []


def test_a_dry_run_writes_nothing_and_foretells_the_sizes(
    source, package, stock, tmp_path, new_home
):
    plan = cli_json("pack", source, "--layers", 2, "--dry-run", cwd=tmp_path)
    assert not any(tmp_path.iterdir())
    assert (plan["parameters"], plan["download_bytes"]) == (stock.num_parameters(), 0)
    sizes = {path.name: path.stat().st_size for path in package.glob("*.safetensors")}
    assert plan["sealed_bytes"] == pytest.approx(sizes["sealed.safetensors"], rel=0.05)
    assert plan["package_bytes"] == pytest.approx(sum(sizes.values()), rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_for_large_models_skips_repeated_layers_yet_catches_a_bad_split(
    family, tmp_path, monkeypatch
):
    source = save_model(tmp_path / "source", family, torch.bfloat16)
    monkeypatch.setattr(parity, "MAX_EXHAUSTIVE_PARAMETERS", 0)
    loaded, parts = StreamedModel.loaded, set()
    monkeypatch.setattr(StreamedModel, "loaded", lambda m, part: parts.add(part) or loaded(m, part))
    semiopen.pack(source, tmp_path / "good", layers=1)
    assert parts == {None, 0, 1} | {"gemma2": {2}, "gemma3_text": {3}}.get(family, set())

    run = TorchEngine.run
    monkeypatch.setattr(
        TorchEngine,
        "run",
        lambda self, tokens, *rest: run(self, type(tokens)(tokens.ids, None, None), *rest),
    )
    with pytest.raises(semiopen.UnsupportedModelError, match="results change by"):
        semiopen.pack(source, tmp_path / "bad", layers=1)
