"""Packing and auditing an adapter, as a vendor does."""

import json
import shutil
from collections import Counter

import pytest
from transformers import AutoTokenizer

import semiopen
from semiopen.vendor_sdk.sources import checkpoint
from support.adapters import edit_json, save_adapter
from support.processes import cli
from support.tiny import VOCABULARY, generated, left_padded, make_tokenizer, save_model
from support.victim import save_base_and_victim

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SMALL = {"length": 32, "eval_tokens": 256, "queries": "1k"}


@pytest.fixture(scope="module")
def tuned(source, tmp_path_factory):
    """An adapter that leaves layer 0 alone, with a token, a template and a licence of its own."""
    folder = tmp_path_factory.mktemp("tuned")
    base, adapter = shutil.copytree(source, folder / "public"), folder / "adapter"
    model = save_adapter(adapter, base, tokens=VOCABULARY + 1, layers_to_transform=[1, 2, 3])
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0].content }}<end>"
    tokenizer.save_pretrained(adapter)
    (base / "LICENSE").write_text("The base's terms.")
    (adapter / "LICENSE").write_text("Our terms.")
    return adapter, base, model.merge_and_unload()


def test_an_adapter_packs_as_the_merged_model(tuned, tmp_path):
    (adapter, base, expected), package = tuned, tmp_path / "out"
    run = cli("pack", adapter, "--layers", 2, "-o", package, "--json")
    assert json.loads(run.stdout)["base"] == str(base)
    assert "can copy the sealed layers from it" in run.stderr
    assert "ends a text with <end>" in run.stderr
    model = semiopen.SemiOpenModel.from_pretrained(package)
    assert generated(model, left_padded()) == generated(expected, left_padded())

    chat = AutoTokenizer.from_pretrained(package).apply_chat_template([{"content": "Hi"}])
    assert chat["input_ids"][-1] == VOCABULARY
    assert (package / "LICENSE").read_text() == "Our terms."
    assert (package / "THIRD_PARTY_LICENSE").read_text() == "The base's terms."
    assert "library_name: transformers" in (package / "README.md").read_text()
    assert not any(str(base.parent).encode() in path.read_bytes() for path in package.iterdir())


def test_the_vendor_is_told_when_the_base_holds_the_sealed_layers(tuned, tmp_path):
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone")
    run = cli("pack", adapter, "--base", tuned[1], "--layers", 1, "--dry-run")
    assert str(tuned[1]) in run.stdout
    assert "this seal protects nothing" in run.stderr


def test_an_audit_tries_the_base_unless_it_is_private(tuned, tmp_path, new_home):
    report = semiopen.audit(tuned[0], tmp_path / "a", layers=1, attacks="skip", **SMALL)
    assert [run.agreement for run in report.runs if run.attack == "donor"] == [1]
    assert any("protects nothing" in caveat for caveat in report.caveats)
    options = {"layers": 1, "attacks": "skip", "private_base": True}
    report = semiopen.audit(tuned[0], tmp_path / "b", **options, **SMALL)
    assert [run.attack for run in report.runs] == ["skip"]


@pytest.mark.system
def test_sealing_by_an_audit_fails_where_the_base_gives_the_layers_away(tmp_path, new_home):
    save_base_and_victim(tmp_path)
    save_adapter(tmp_path / "adapter", tmp_path / "base", layers_to_transform=[3])
    options = {"layers": 3, "max_recovery": 0.9, "attacks": "donor", "data": tmp_path / "text.txt"}
    with pytest.raises(semiopen.RecoveryError, match="100"):
        semiopen.pack(tmp_path / "adapter", tmp_path / "out", **options, **SMALL)


def test_the_base_is_fetched_at_its_own_revision(tuned, hub, hub_client, tmp_path):
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base", revision="v1")
    hub.seed("acme/base", tuned[1], tag="v1")
    hub.seed("acme/base", {"config.json": b"{}"})
    commit = hub.seed("acme/tuned", adapter, tag="v7")
    options = {"endpoint": hub.url, "cache_dir": tmp_path / "cache", "revision": "v7", "layers": 2}
    plan = semiopen.plan_pack("acme/tuned", tmp_path / "out", **options)
    assert not any(name.endswith(".safetensors") for name in hub.downloads())
    files = adapter / "adapter_model.safetensors", tuned[1] / "model.safetensors"
    assert plan.download_bytes == sum(path.stat().st_size for path in files)
    result = semiopen.pack("acme/tuned", tmp_path / "out", **options)
    assert (result.base, result.manifest.version) == ("acme/base", commit)


def test_a_base_that_cannot_take_the_adapter_is_refused(tuned, package, tmp_path):
    adapter, base, _ = tuned
    quantised = shutil.copytree(base, tmp_path / "quantised")
    edit_json(quantised / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    both = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    for source, given, reason in (
        (adapter, quantised, "quantised.*--base"),
        (adapter, package, "a package already"),
        (adapter, adapter, "an adapter too"),
        (base, base, "takes no base"),
        (both, None, "may have it merged already"),
    ):
        with pytest.raises(semiopen.SemiOpenError, match=reason):
            semiopen.plan_pack(source, tmp_path / "out", base=given)


@pytest.fixture
def kin(tmp_path):
    base = save_model(tmp_path / "base")
    for name, modules in (("one", ["q_proj"]), ("other", ["v_proj"])):
        save_adapter(tmp_path / name, base, target_modules=modules)
    return tmp_path


@pytest.mark.parametrize(("first", "second"), [("base", "one"), ("one", "base"), ("one", "other")])
def test_kin_do_not_ship_open_what_the_other_seals(kin, first, second):
    semiopen.pack(kin / first, kin / "deep", layers=3)
    with pytest.raises(semiopen.SemiOpenError, match=f"{first} 1 seals 3 layers") as refusal:
        semiopen.pack(kin / second, kin / "shallow", layers=1)
    assert "--name" not in refusal.value.hint
    semiopen.pack(save_model(kin / "stranger", seed=9), kin / "shallow", layers=1)


@pytest.mark.parametrize("second", ["base", "other"])
def test_no_tensor_is_read_twice_to_be_hashed(kin, second, monkeypatch):
    save_base_and_victim(kin)  # An audit needs a model that predicts something.
    semiopen.pack(kin / "one", kin / "first", layers=2)
    hashed, real = [], checkpoint.tensor_sha256
    monkeypatch.setattr(checkpoint, "tensor_sha256", lambda t: hashed.append(t) or real(t))
    audit = {"max_recovery": 0.99, "attacks": "table", "private_base": second == "other", **SMALL}
    semiopen.pack(kin / second, kin / "second", layers=2, data=kin / "text.txt", **audit)
    # An adapter's model is one checkpoint, and its base is another.
    counts = Counter(tensor.spec.name for tensor in hashed)
    assert set(counts.values()) == {1 if second == "base" else 2}


def test_what_has_shipped_of_a_private_base_counts_as_known(kin):
    semiopen.pack(kin / "base", kin / "shallow", layers=1)
    options = {"layers": 3, "attacks": "table", "private_base": True, **SMALL}
    report = semiopen.audit(kin / "one", kin / "audit", **options)
    assert any("were packed at depth 1" in caveat for caveat in report.caveats)
    with pytest.warns(semiopen.SemiOpenWarning, match="already shipped open in base 1"):
        semiopen.pack(kin / "one", kin / "deep", layers=3)


def test_a_backup_remembers_an_adapters_base(kin, monkeypatch):
    semiopen.pack(kin / "one", kin / "deep", layers=3)
    (kin / "passphrase").write_text("a long enough passphrase")
    cli("keys", "backup", kin / "backup", "--passphrase-file", kin / "passphrase")
    monkeypatch.setenv("SEMIOPEN_HOME", str(kin / "new-home"))
    cli("keys", "restore", kin / "backup", "--passphrase-file", kin / "passphrase")
    with pytest.raises(semiopen.SemiOpenError, match="seals 3 layers"):
        semiopen.pack(kin / "base", kin / "out", layers=1, passphrase_file=kin / "passphrase")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"layers_to_transform": [0]}, "leaves that module out"),
        ({"layers_to_transform": 0}, "leaves that module out"),
        ({"exclude_modules": ["q_proj"]}, "leaves that module out"),
        ({"use_dora": True}, "use_dora does not agree"),
        ({"r": 10**400}, "bad pattern or number"),
        ({"base_model_name_or_path": "b" * 300}, "base of .* cannot be used"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(kin, edit, reason):
    edit_json(kin / "one/adapter_config.json", **edit)
    with pytest.raises(semiopen.SemiOpenError, match=reason):
        semiopen.plan_pack(kin / "one", kin / "out")


def test_no_path_of_the_vendors_ships_in_a_card_or_a_checkpoint(kin):
    shutil.copytree(kin / "other", kin / "one/checkpoint-1")
    card = f"---\nbase_model:\n- {kin / 'base'}\n---\n# Caf\xe9\n\nTuned from {kin / 'base'}.\n"
    (kin / "one/README.md").write_bytes(card.encode("cp1252"))
    (kin / "one/notes.md").write_text("Notes.")
    package = semiopen.pack(kin / "one", kin / "out", layers=1, include="*").output
    files = [path for path in package.rglob("*") if path.is_file()]
    assert package / "notes.md" in files
    assert not [path for path in files if str(kin).encode() in path.read_bytes()]


def test_trusting_an_adapter_runs_no_code_of_the_base_that_it_names(kin):
    (kin / "base/words.py").write_text(f"open({str(kin / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": ["words.Words", None]}}
    edit_json(kin / "base/tokenizer_config.json", **own)
    (kin / "base/tokenizer.json").unlink()
    with pytest.raises(semiopen.SemiOpenError, match="name it as --base"):
        semiopen.plan_pack(kin / "one", kin / "out", trust_remote_code=True)
    assert not (kin / "ran").exists()
