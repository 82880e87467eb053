"""save_pretrained, and what is checked when a derived package is loaded."""

import hashlib
import json
import shutil

import peft
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import semiopen
from semiopen import IntegrityError, SealedError, SemiOpenModel
from semiopen.cli import main
from support.deployment import deployed
from support.hub import Hub
from support.hub_client import isolated_client
from support.tiny import make_tokenizer
from support.training import logits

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
    with isolated_client(tmp_path / "hf-home"), Hub() as hub:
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
        (setting(LIST, format_version=2), "Upgrade semiopen"),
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
