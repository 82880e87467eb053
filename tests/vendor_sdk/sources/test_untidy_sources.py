"""Sources as training tools leave them, and the same verdict on a model from every command."""

import base64
import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

import semiopen
from semiopen import SemiOpenModel, SemiOpenWarning, UnsupportedModelError
from support import meta_llama
from support.tiny import generated, prompts, save_model

pytestmark = pytest.mark.slow

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


@pytest.fixture
def pack(tmp_path):
    return lambda folder: semiopen.pack(folder, tmp_path / "out", layers=2).output


def rewrite(folder, change):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def remove_tokenizer(folder):
    for path in (*folder.glob("tokenizer*"), folder / "chat_template.jinja"):
        path.unlink()


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.module.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_a_wrappers_prefix_makes_no_difference(folder, pack, package, wrapped):
    rewrite(folder, lambda weights: {wrapped(name): t for name, t in weights.items()})
    torch.testing.assert_close(load_file(pack(folder) / SHARD), load_file(package / SHARD))


def test_an_unknown_prefix_is_shown(folder, pack):
    rewrite(folder, lambda weights: {f"student.{name}": t for name, t in weights.items()})
    with pytest.raises(semiopen.SourceError, match=r"no place for, such as student\."):
        pack(folder)


def test_entries_of_a_bin_that_are_no_tensors_are_passed_over(folder, pack, package):
    weights = load_file(folder / "model.safetensors")
    extra = {"model.layers.0.self_attn._extra_state": None, "step": 7}
    torch.save(weights | extra, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(load_file(pack(folder) / SHARD), load_file(package / SHARD))


@pytest.mark.parametrize(
    "setting",
    [
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"return_dict": False},
        {"use_cache": False},
    ],
    ids=str,
)
def test_a_setting_left_on_in_the_config_stops_nothing(folder, pack, stock, setting):
    edit_json(folder / "config.json", **setting)
    model = SemiOpenModel.from_pretrained(pack(folder))
    assert generated(model, prompts()) == generated(stock, prompts())


def tekken(folder):
    words = ["<unk>", "<s>", "</s>"]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 259, "default_num_special_tokens": 3}
    fields = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": w, "is_control": True} for n, w in enumerate(words)
        ],
    }
    remove_tokenizer(folder)
    (folder / "tekken.json").write_text(json.dumps(fields))


def versioned(folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")
    edit_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])


def sentencepiece(folder):
    remove_tokenizer(folder)
    meta = meta_llama.save(folder.with_name("meta"), meta_llama.make_weights(), 1)
    shutil.copy(meta / "tokenizer.model", folder / "spiece.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPTSw3Tokenizer"}')


def only_bytes(folder):
    remove_tokenizer(folder)
    ByT5Tokenizer(extra_ids=0).save_pretrained(folder)


@pytest.mark.parametrize("form", [tekken, versioned, sentencepiece, only_bytes])
def test_a_tokenizer_in_any_form_reaches_the_customer_and_their_fine_tune(form, pack, tmp_path):
    family = "mistral" if form is tekken else "llama"
    folder = save_model(tmp_path / "source", family, vocab_size=512)
    form(folder)
    expected = AutoTokenizer.from_pretrained(folder)("Hello, world")
    assert len(expected.input_ids) > 3
    assert semiopen.select(folder, max_samples=2).samples_used == 2
    chat = semiopen.Chat(pack(folder))
    chat.model.save_pretrained(tmp_path / "tuned")
    for tokenizer in (chat.tokenizer, AutoTokenizer.from_pretrained(tmp_path / "tuned")):
        assert tokenizer("Hello, world").input_ids == expected.input_ids


def test_a_missing_tokenizer_is_reported_by_pack_and_doctor(folder, pack):
    remove_tokenizer(folder)
    (folder / "tokenizer_notes.txt").touch()
    with pytest.warns(SemiOpenWarning, match="has no tokenizer"):
        findings = semiopen.doctor(pack(folder)).findings
    assert [each.status for each in findings if "no tokenizer" in each.message] == ["warning"]


@pytest.mark.parametrize(
    "setting",
    [
        {"stop_strings": ["e"]},
        {"num_beams": 3},
        {"num_beams": 2, "num_return_sequences": 2},
        {"return_dict_in_generate": True, "output_scores": True},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
def test_chat_follows_the_generation_config(folder, pack, setting):
    edit_json(folder / "generation_config.json", _from_model_config=False, **setting)
    stock, tokenizer = (a.from_pretrained(folder) for a in (AutoModelForCausalLM, AutoTokenizer))
    chat = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {"max_new_tokens": 8, "return_dict_in_generate": False, "tokenizer": tokenizer}
    reply = stock.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    answer = "".join(semiopen.Chat(pack(folder)).reply("Hi", max_new_tokens=8))
    assert answer == tokenizer.decode(reply, skip_special_tokens=True)


@pytest.mark.parametrize(
    "copied",
    [
        lambda tensor: tensor.clone(),
        lambda tensor: (tensor * -0.5).bfloat16(),
        lambda tensor: tensor + 0.02 * torch.randn_like(tensor),
    ],
    ids=["exact", "scaled and cast", "tuned since"],
)
def test_an_open_twin_of_a_sealed_matrix_draws_a_warning(folder, pack, copied):
    name = "model.layers.{}.mlp.down_proj.weight"
    rewrite(folder, lambda weights: weights | {name.format(3): copied(weights[name.format(1)])})
    with pytest.warns(SemiOpenWarning, match="sealed layer 1 recur in open layer 3"):
        pack(folder)


def test_zeros_and_twins_on_one_side_give_nothing_away(folder, pack, new_home):
    def change(weights):
        for layer in range(4):
            weights[f"model.layers.{layer}.self_attn.o_proj.weight"].zero_()
        name = "model.layers.{}.mlp.up_proj.weight"
        return weights | {name.format(n + 1): weights[name.format(n)].clone() for n in (0, 2)}

    rewrite(folder, change)
    with warnings.catch_warnings(action="error", category=SemiOpenWarning):
        pack(folder)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised by awq"),
    ],
)
def test_every_command_refuses_what_pack_refuses(tmp_path, monkeypatch, family, settings, cause):
    folder = save_model(tmp_path / "source", family, **settings)
    monkeypatch.chdir(tmp_path)
    for command in (semiopen.pack, semiopen.plan_pack, semiopen.audit):
        with pytest.raises(UnsupportedModelError, match=cause) as refusal:
            command(folder, layers=1)
        assert "docs/" not in str(refusal.value)
    with pytest.raises(UnsupportedModelError, match=cause):
        semiopen.select(folder)


def test_a_start_that_every_recurrent_layer_shares_is_no_twin(tmp_path):
    source = save_model(tmp_path / "source", "mamba")
    with warnings.catch_warnings(action="error", category=SemiOpenWarning):
        assert semiopen.pack(source, tmp_path / "out", layers=1, name="mamba").layers == 1


def test_a_name_that_cannot_be_one_is_refused_in_words(source, tmp_path):
    with pytest.raises(semiopen.FormatError, match=r"'name': it must not .* a line break"):
        semiopen.pack(source, tmp_path / "out", layers=1, name="a\nb")
