"""save_pretrained, and what is checked when a derived package is loaded."""

import copy
import hashlib
import itertools
import json
import os
import shutil
import warnings
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaForSequenceClassification,
)

import semiopen
from semiopen import IntegrityError, SealedError, SemiOpenModel
from semiopen.cli import main
from support.deployment import deployed
from support.hub import LoopbackHub
from support.hub_client import isolated_client
from support.killing import contents, killed_at
from support.tiny import make_tokenizer, prompts
from support.training import logits

pytestmark = pytest.mark.slow

LIST = "semiopen-derived.json"


@pytest.fixture
def tuned(ours):
    with torch.no_grad():
        ours.model.layers[3].mlp.up_proj.weight.mul_(1.5)
    return ours


@pytest.fixture
def saved(tuned, tmp_path):
    tuned.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def list_again(folder):
    """As anyone can who hands on a fine-tune."""

    def rehash(listing):
        for name in listing["files"]:
            listing["files"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()

    edit_json(folder / LIST, rehash)


def test_a_layers_tensor_for_which_the_model_has_no_place_is_not_dropped(tuned, tmp_path):
    tuned.model.layers[3].self_attn.indexer = torch.nn.Linear(2, 2, bias=False)
    tuned.save_pretrained(tmp_path / "saved")
    with pytest.raises(IntegrityError, match=r"no place for model\.layers\.3\.self_attn\.indexer"):
        SemiOpenModel.from_pretrained(tmp_path / "saved")


def test_it_reloads_with_the_same_logits_and_the_vendors_seal(saved, tuned, model, package):
    assert not logits(tuned).equal(logits(model))
    for load in (SemiOpenModel, AutoModelForCausalLM):
        assert logits(load.from_pretrained(saved, trust_remote_code=True)).equal(logits(tuned))
    for name in ("sealed.safetensors", "semiopen.json", "model.sig", "modeling_semiopen.py"):
        assert (saved / name).read_bytes() == (package / name).read_bytes()
    assert AutoTokenizer.from_pretrained(saved).chat_template == make_tokenizer().chat_template
    assert tuned.config.architectures == ["SemiOpenModel"]
    assert (semiopen.verify(saved).open_weights, semiopen.verify(saved).ok) == ("derived", True)


def test_stock_loaders_fail_rather_than_run_random_layers(saved):
    assert not list(saved.rglob("model.safetensors"))
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=False)


def test_it_needs_the_same_licence_and_holds_no_secret(source, stock, tmp_path, monkeypatch):
    with deployed(tmp_path, source) as deployment:
        _, license = deployment.issue()
        deployment.start_broker()
        monkeypatch.setenv("SEMIOPEN_HOME", str(deployment.customer_home))
        model = SemiOpenModel.from_pretrained(deployment.package, license=license)
        model.save_pretrained(tmp_path / "saved")
        expected = logits(model)
        assert logits(SemiOpenModel.from_pretrained(tmp_path / "saved", license=license)).equal(
            expected
        )
        # A tool that knows only the path gets the enclave that this process already uses.
        by_path = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
        assert logits(by_path).equal(expected)
        with pytest.raises(semiopen.MissingKeyError):
            SemiOpenModel.from_pretrained(tmp_path / "saved")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "saved").iterdir())
    holder_key = json.loads(license.read_text())["holder_private_key"].encode()
    sealed_row = stock.model.layers[0].mlp.up_proj.weight[0].detach().numpy().tobytes()
    open_row = stock.model.layers[2].mlp.up_proj.weight[0].detach().numpy().tobytes()
    assert open_row in stored
    for secret in (sealed_row, bytes(tmp_path), holder_key):
        assert secret not in stored


def test_someone_elses_fine_tune_loads_only_when_allowed(saved, tuned, monkeypatch):
    edit_json(saved / "generation_config.json", lambda fields: fields.update(allow_derived=True))
    list_again(saved)
    with pytest.raises(IntegrityError, match="allow_derived=True"):
        SemiOpenModel.from_pretrained(saved)
    assert logits(SemiOpenModel.from_pretrained(saved, allow_derived=True)).equal(logits(tuned))
    assert CliRunner().invoke(main, ["verify", str(saved)]).exit_code == 1
    result = CliRunner().invoke(main, ["verify", str(saved), "--allow-derived", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["open_weights"]) == (0, "derived")
    monkeypatch.setenv("SEMIOPEN_ALLOW_DERIVED", "0")
    assert not semiopen.verify(saved).ok
    monkeypatch.setenv("SEMIOPEN_ALLOW_DERIVED", "1")
    assert semiopen.verify(saved).ok


def test_another_home_has_no_record_of_it(saved, new_home):
    assert any("did not save" in failure for failure in semiopen.verify(saved).failures)


def test_it_loads_from_a_hub(saved, tuned, tmp_path):
    with isolated_client(tmp_path / "hf-home"), LoopbackHub() as hub:
        hub.seed("acme/tuned", {path.name: path.read_bytes() for path in saved.iterdir()})
        loaded = SemiOpenModel.from_pretrained("acme/tuned", endpoint=hub.url, token=hub.token)
        with pytest.raises(semiopen.SourceError, match="saved fine-tune"):
            semiopen.push(saved, "acme/tuned", endpoint=hub.url, token=hub.token)
    assert logits(loaded).equal(logits(tuned))


@pytest.mark.parametrize(
    "name",
    [
        "sealed.safetensors",
        "modeling_semiopen.py",
        "model-00001-of-00001.safetensors",
        "model-stem.safetensors",
        "config.json",
        "model.safetensors",
        "extra.py",
    ],
)
def test_a_changed_or_added_file_is_refused(saved, name):
    with (saved / name).open("ab") as file:
        file.write(b" ")
    with pytest.raises(IntegrityError, match=name):
        SemiOpenModel.from_pretrained(saved, allow_derived=True)


def other_embedding(folder):
    tensors = load_file(folder / "model-stem.safetensors")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model-stem.safetensors")


def setting(name, **changes):
    return lambda folder: edit_json(folder / name, lambda fields: fields.update(changes))


def index_entry(folder):
    change = {"model.norm.weight": "../other.safetensors"}
    edit_json(folder / "model.safetensors.index.json", lambda f: f["weight_map"].update(change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (other_embedding, "embedding is not the vendor's"),
        (index_entry, "names a file that was not saved"),
        (setting("config.json", rms_norm_eps=0.1), "rms_norm_eps cannot be changed"),
        (setting("config.json", auto_map={"AutoModelForCausalLM": "a/b--c.D"}), "other code"),
        (setting("config.json", quantization_config={"quant_method": "fp8"}), "bitsandbytes"),
        (setting("config.json", attn_implementation="a/kernel"), "other code"),
        (setting("tokenizer_config.json", auto_map={"AutoTokenizer": ["a/b--c.D"]}), "names code"),
        (setting(LIST, vendor_config="{}"), "config that the vendor signed"),
        (setting(LIST, package_id="0" * 32), "tuned on package 000"),
        (setting(LIST, format_version=99), "Upgrade semiopen"),
    ],
)
def test_a_new_list_of_hashes_cannot_change_what_is_the_vendors(saved, change, cause):
    change(saved)
    list_again(saved)
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        SemiOpenModel.from_pretrained(saved, allow_derived=True)
    assert CliRunner().invoke(main, ["verify", str(saved), "--allow-derived"]).exit_code == 1


def test_a_second_embedding_under_another_name_is_refused(saved):
    shard = saved / "model-00001-of-00001.safetensors"
    save_file(load_file(shard) | {"embed_tokens.weight": torch.zeros(259, 32)}, saved / "new")
    (saved / "new").replace(shard)
    list_again(saved)
    with pytest.raises(IntegrityError, match="embedding is not the vendor's"):
        SemiOpenModel.from_pretrained(saved, allow_derived=True)


def test_what_would_not_load_whole_is_never_saved(saved, tuned, tied):
    with pytest.raises(SealedError, match="Save the whole model"):
        tuned.model.save_pretrained(saved)
    with pytest.raises(SealedError, match="lacks lm_head"):
        tuned.save_pretrained(saved, state_dict={"model.norm.weight": torch.ones(32)})
    with pytest.raises(SealedError, match="holds a package"):
        SemiOpenModel.from_pretrained(tied[1]).save_pretrained(saved)
    peft.get_peft_model(tuned, peft.LoraConfig())
    with pytest.raises(SealedError, match="merge_and_unload"):
        tuned.save_pretrained(saved)
    assert semiopen.verify(saved).ok


def test_the_users_other_files_survive(saved, tuned):
    (saved / "run_config.json").write_text("{}")
    tuned.save_pretrained(saved)
    assert semiopen.verify(saved).ok
    (saved / "model-ema.safetensors").touch()
    with pytest.raises(SealedError, match="model-ema"):
        tuned.save_pretrained(saved)
    assert (saved / "run_config.json").exists()


@pytest.mark.parametrize("tokenizer_first", [False, True])
def test_the_users_own_tokenizer_is_kept(tuned, tmp_path, tokenizer_first):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "mine"
    for each in (tokenizer, tuned) if tokenizer_first else (tuned, tokenizer):
        each.save_pretrained(tmp_path)
    assert semiopen.verify(tmp_path).ok
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine"


@pytest.mark.parametrize("save_jinja_files", [True, False])
def test_none_of_the_vendors_tokenizer_files_overrides_the_users(
    source, tmp_path, save_jinja_files
):
    vendors, folder = make_tokenizer(), shutil.copytree(source, tmp_path / "source")
    vendors.chat_template = {"default": "plain", "tool_use": "tools"}
    vendors.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>", "pad_token": "<pad>"}')
    package = semiopen.pack(folder, tmp_path / "package", layers=2).output
    SemiOpenModel.from_pretrained(package).save_pretrained(tmp_path / "saved")
    own = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (own.chat_template, own.eos_token) == (vendors.chat_template, "</s>")
    own.chat_template, own.eos_token, own.pad_token = "mine", "<s>", "</s>"
    own.save_pretrained(tmp_path / "saved", save_jinja_files=save_jinja_files)
    again = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (again.chat_template, again.eos_token, again.pad_token) == ("mine", "<s>", "</s>")


def test_a_link_in_someones_fine_tune_brings_none_of_ones_files_along(saved, package, tmp_path):
    (tmp_path / "vocab.txt").write_text("diary")
    (saved / "vocab.txt").symlink_to(tmp_path / "vocab.txt")
    (saved / "chat_template.jinja").symlink_to(package / "chat_template.jinja")
    model = SemiOpenModel.from_pretrained(saved)
    assert model._vendor_files.tokenizer_files == [
        *("chat_template.jinja", "tokenizer.json", "tokenizer_config.json")
    ]
    with pytest.warns(semiopen.SemiOpenWarning, match="not copied: 'vocab.txt'"):
        copied = contents(semiopen.reseal(saved, package, tmp_path / "copy").output)
    assert "chat_template.jinja" in copied
    assert b"diary" not in copied.values()


def prune_top(model):
    del model.model.layers[3]
    model.config.num_hidden_layers = 3


def narrow_mlp(model):
    model.model.layers[3].mlp.up_proj = torch.nn.Linear(32, 8, bias=False)


def fill_the_seal(model):
    model.model.layers[0] = copy.deepcopy(model.model.layers[3])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (prune_top, "lacks model.layers.3"),
        (narrow_mlp, r"has shape \[8, 32\], not \[48, 32\]"),
        (fill_the_seal, "place of a sealed tensor"),
        (lambda m: m.model.layers.append(copy.deepcopy(m.model.layers[3])), "vendor's model lacks"),
        (lambda m: m.model.layers.insert(3, torch.compile(m.model.layers.pop(3))), "lacks"),
        (lambda m: setattr(m.config, "quantization_config", {"quant_method": "hqq"}), "bitsand"),
    ],
)
def test_a_model_that_would_not_load_is_refused_and_the_last_save_stays(
    saved, tuned, change, cause
):
    before = contents(saved)
    change(tuned)
    with pytest.raises(SealedError, match=cause):
        tuned.save_pretrained(saved)
    assert contents(saved) == before


def test_a_stock_head_around_the_stitched_layers_is_not_saved(tuned, stock, tmp_path):
    head = LlamaForSequenceClassification(stock.config)
    head.save_pretrained(tmp_path / "plain")
    head.model = tuned.model
    with pytest.raises(SealedError, match="random bottom layers"):
        head.save_pretrained(tmp_path / "stitched")
    assert not (tmp_path / "stitched").exists()


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_kill_at_any_point_of_a_second_save_leaves_one_whole(
    saved, tuned, tmp_path, monkeypatch, has_hard_links
):
    def head(folder):
        assert semiopen.verify(folder).ok
        shards = map(load_file, folder.glob("model-0*.safetensors"))
        return next(shard["lm_head.weight"] for shard in shards if "lm_head.weight" in shard)

    def refuse(*_, **__):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    old, outcomes = head(saved), set()
    tuned.lm_head.weight.data += 1
    for step in itertools.count(0, 1 if has_hard_links else 3):
        folder = shutil.copytree(saved, tmp_path / str(step))
        if not killed_at(step, partial(tuned.save_pretrained, folder, max_shard_size="50KB")):
            break
        if (whole := folder / ".semiopen-saved").exists():
            with pytest.raises(IntegrityError, match=f"is whole in {whole}"):
                semiopen.verify(folder)
            assert head(whole).equal(old + 1)
            SemiOpenModel.from_pretrained(whole).save_pretrained(folder)
            assert not whole.exists()
            outcomes.add("recovered")
        outcomes.add("old" if head(folder).equal(old) else head(folder).equal(old + 1))
    assert outcomes == {"old", "recovered", True}


def test_ctrl_c_between_the_renames_completes_the_save(saved, tuned, monkeypatch):
    replace, calls = Path.replace, itertools.count()

    def interrupted(self, target):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    tuned.lm_head.weight.data += 1
    with pytest.raises(KeyboardInterrupt):
        tuned.save_pretrained(saved)
    assert logits(SemiOpenModel.from_pretrained(saved)).equal(logits(tuned))


def test_a_narrower_dtype_keeps_the_vendors_embedding(tuned, stock, tmp_path):
    tuned.to(torch.bfloat16).save_pretrained(tmp_path)
    embedding = load_file(tmp_path / "model-stem.safetensors")["model.embed_tokens.weight"]
    assert embedding.equal(stock.model.embed_tokens.weight)
    assert SemiOpenModel.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_it_saves_over_itself_and_after_its_folder_has_gone(tuned, tmp_path):
    tuned.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    (tmp_path / "first/notes.txt").write_text("mine")
    again = SemiOpenModel.from_pretrained(tmp_path / "first")
    again.save_pretrained(tmp_path / "first")
    assert semiopen.verify(tmp_path / "first").ok
    assert (tmp_path / "first/notes.txt").read_text() == "mine"
    shutil.rmtree(tmp_path / "first")
    again.save_pretrained(tmp_path / "second")
    assert logits(SemiOpenModel.from_pretrained(tmp_path / "second")).equal(logits(tuned))


def test_another_model_is_never_overwritten(tuned, package_copy, source, tmp_path):
    plain = shutil.copytree(source, tmp_path / "plain")
    for folder, cause in ((package_copy, "holds a package"), (plain, "model.safetensors")):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(SealedError, match=cause):
            tuned.save_pretrained(folder)
        assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_failed_save_leaves_the_earlier_one(saved, tuned):
    with pytest.raises(ValueError, match="nonsense|not"):  # noqa: RUF043
        tuned.save_pretrained(saved, max_shard_size="nonsense")
    assert semiopen.verify(saved).ok
    assert not list(saved.glob(".*"))


def test_a_path_that_cannot_be_a_folder_is_named(tuned, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(semiopen.SemiOpenError, match=r"stopped at .*file"):
        tuned.save_pretrained(tmp_path / "file")


def test_changes_that_cannot_reach_the_enclave_are_reported_and_left_out(tuned, tmp_path):
    expected = logits(tuned)
    tuned.model.embed_tokens.weight.data[5] += 1
    tuned.config.rms_norm_eps, tuned.config.pad_token_id = 0.1, 7
    with pytest.warns(semiopen.SemiOpenWarning) as caught:
        tuned.save_pretrained(tmp_path)
    said = " ".join(str(warning.message) for warning in caught)
    assert "embed_tokens.weight was changed" in said
    assert "rms_norm_eps is not saved" in said
    reloaded = SemiOpenModel.from_pretrained(tmp_path)
    assert logits(reloaded).equal(expected)
    assert reloaded.config.pad_token_id == 7


@pytest.mark.parametrize("option", ["variant", "push_to_hub", "distributed_checkpoint"])
def test_other_layouts_are_refused(tuned, tmp_path, option):
    with pytest.raises(SealedError, match=option):
        tuned.save_pretrained(tmp_path, **{option: "yes"})
    assert not any(tmp_path.iterdir())


def test_a_part_that_will_not_load_again_draws_a_warning(tuned, tmp_path):
    tuned.score = torch.nn.Linear(32, 1, bias=False)
    with pytest.warns(semiopen.SemiOpenWarning, match=r"score\.weight is saved, but"):
        tuned.save_pretrained(tmp_path)


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_a_4_bit_model_in_another_dtype_saves_and_runs_again(package, model, tmp_path, storage):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage
    )
    options = {"quantization_config": config, "dtype": "bfloat16", "device_map": "cpu"}
    quantised = SemiOpenModel.from_pretrained(package, **options)
    with warnings.catch_warnings(action="error", category=semiopen.SemiOpenWarning):
        quantised.save_pretrained(tmp_path)
    again = SemiOpenModel.from_pretrained(tmp_path, device_map="cpu")
    # In training mode, since some CPUs have a kernel for inference that needs wider layers.
    assert again.train()(prompts(2)).logits.equal(quantised.train()(prompts(2)).logits)
