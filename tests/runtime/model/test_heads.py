"""Classifiers and bare models on a package, against the stock classes."""

import copy
import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import semiopen
from semiopen import SealedError, SemiOpenError, SemiOpenModel
from semiopen.formats.files import sha256_file
from semiopen.formats.package.derived import AUTO_CLASSES
from support.paths import TESTS
from support.tiny import left_padded, prompts, save_model
from support.training import logits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("model")]

OTHER_HEADS = [head for head in AUTO_CLASSES if head != "causal-lm"]
LIST = "semiopen-derived.json"


def load(head, folder, **options):
    auto = getattr(transformers, AUTO_CLASSES[head])
    return auto.from_pretrained(folder, **{"trust_remote_code": True} | options)


@torch.no_grad()
def answer(model):
    batch = left_padded()
    first = model.eval()(**batch)[0]
    is_by_token = first.shape[:2] == batch["input_ids"].shape
    return first[batch["attention_mask"].bool()] if is_by_token else first


def assert_same(ours, theirs):
    torch.testing.assert_close(answer(ours), answer(theirs), atol=1e-4, rtol=0)


def assert_loads_and_saves(head, package, source, stock, folder):
    ours, theirs = load(head, package), load(head, source)
    assert isinstance(ours, type(theirs))
    # Stock Llama for questions finds none of its body in a causal checkpoint.
    theirs.base_model.load_state_dict(stock.base_model.state_dict())
    if head != "bare":
        body = f"{ours.base_model_prefix}."
        fresh = {n: t for n, t in ours.state_dict().items() if not n.startswith(body)}
        theirs.load_state_dict(fresh, strict=False)
    assert_same(ours, theirs)
    ours.save_pretrained(folder)
    assert semiopen.verify(folder).ok
    assert_same(load(head, folder), theirs)
    assert_same(SemiOpenModel.from_pretrained(folder), theirs)
    with pytest.raises(RuntimeError, match="mismatched"):
        load(head, folder, trust_remote_code=False)


@pytest.fixture(scope="module")
def classifier(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    load("sequence-classification", package, num_labels=3).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("head", OTHER_HEADS)
def test_each_head_gives_the_stock_answer_and_reloads(head, package, source, stock, tmp_path):
    assert_loads_and_saves(head, package, source, stock, tmp_path)
    assert_same(load("bare", tmp_path), stock.model)


@pytest.mark.system
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "mixtral"])
def test_other_families_do_too(family, tmp_path):
    source = save_model(tmp_path / family, family)
    package = semiopen.pack(source, tmp_path / "package", layers=2).output
    stock, causal = load("causal-lm", source), load("causal-lm", package)
    for head in OTHER_HEADS:
        if (family, head) == ("opt", "token-classification"):
            with pytest.raises(semiopen.UnsupportedModelError, match="no AutoModelForToken"):
                load(head, package)
        else:
            assert_loads_and_saves(head, package, source, stock, tmp_path / head)
    assert_same(causal, stock)


@pytest.mark.system
def test_a_tied_embedding_that_is_stored_under_the_heads_name_is_found(tmp_path):
    source = save_model(tmp_path / "head-only", "qwen2")
    stock, tensors = load("causal-lm", source), load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").clone()
    save_file(tensors, tmp_path / "renamed", {"format": "pt"})
    (tmp_path / "renamed").replace(source / "model.safetensors")
    package = semiopen.pack(source, tmp_path / "package", layers=2).output
    causal = load("causal-lm", package)
    for head in ("bare", "question-answering"):
        assert_loads_and_saves(head, package, source, stock, tmp_path / head)
    assert_same(causal, stock)


def test_a_new_head_starts_and_is_reported_as_in_stock(package, source, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    loaded = []
    for folder in (source, package):
        caplog.clear()
        torch.manual_seed(0)
        with caplog.at_level(logging.WARNING, "transformers"):
            model, info = load("sequence-classification", folder, output_loading_info=True)
        assert any("score.weight" in line and "MISSING" in line for line in caplog.text.split("\n"))
        loaded.append((model.score.weight.tolist(), info))
    assert loaded[0] == loaded[1]


@pytest.mark.parametrize(
    ("dropped", "head"),
    [
        ("score.weight", "sequence-classification"),
        ("model.norm.weight", "token-classification"),
        ("model.norm.weight", "bare"),
    ],
)
def test_no_other_weight_may_be_missing(classifier, tmp_path, dropped, head):
    folder = shutil.copytree(classifier, tmp_path / "copy")
    shard = "model-00001-of-00001.safetensors"
    kept = {name: t for name, t in load_file(classifier / shard).items() if name != dropped}
    save_file(kept, folder / shard, {"format": "pt"})
    listing = json.loads((folder / LIST).read_text())
    listing["files"][shard] = sha256_file(folder / shard)
    (folder / LIST).write_text(json.dumps(listing))
    with pytest.raises(semiopen.IntegrityError, match=dropped.removeprefix("model.")):
        load(head, folder, allow_derived=True, ignore_mismatched_sizes=True)


def test_a_trained_head_is_replaced_only_on_request(classifier):
    with pytest.raises(SemiOpenError, match=r"\[3, 32\], and this model needs \[5, 32\]"):
        load("sequence-classification", classifier, num_labels=5)
    anew = load("sequence-classification", classifier, num_labels=5, ignore_mismatched_sizes=True)
    assert answer(anew).shape == (3, 5)


@pytest.mark.parametrize(("name", "value"), [("head", "reward"), ("num_labels", "2")])
def test_a_bad_option_is_named(classifier, name, value):
    with pytest.raises(SemiOpenError, match=f"{name}.'{value}'"):
        SemiOpenModel.from_pretrained(classifier, **{name: value})


def test_a_classifier_predicts_tokens_only_through_a_tied_head(classifier, tied, tmp_path):
    for loader in (lambda folder: load("causal-lm", folder), semiopen.Chat):
        with pytest.raises(SemiOpenError, match="has no output head"):
            loader(classifier)
    source, package = tied
    load("sequence-classification", package, problem_type="regression").save_pretrained(tmp_path)
    causal = load("causal-lm", tmp_path)
    assert_same(causal, AutoModelForCausalLM.from_pretrained(source))

    assert json.loads((tmp_path / LIST).read_text())["format_version"] == 2
    causal.save_pretrained(tmp_path)  # The first release must be able to load this one.
    assert json.loads((tmp_path / LIST).read_text())["format_version"] == 1
    assert "problem_type" not in json.loads((tmp_path / "config.json").read_text())


def test_no_stock_class_runs_a_bare_fine_tune_on_random_bottom_layers(package, tmp_path):
    load("bare", package).save_pretrained(tmp_path)
    for head in AUTO_CLASSES:
        with pytest.raises(RuntimeError, match="mismatched"):
            load(head, tmp_path, trust_remote_code=False)


def test_a_bare_model_is_guarded_even_when_its_forward_is_called_directly(package, stock):
    bare = copy.deepcopy(load("bare", package))
    ours = bare.forward(prompts(), output_hidden_states=True).hidden_states
    theirs = stock.model(prompts(), output_hidden_states=True).hidden_states
    assert ours[1] is None
    torch.testing.assert_close(ours[2:], theirs[2:], atol=1e-4, rtol=0)
    with pytest.raises(SealedError, match="inputs_embeds"):
        bare.forward(inputs_embeds=torch.zeros(1, 2, 32))
    with pytest.raises(SealedError, match="Sealed layers cannot"):
        bare.load_state_dict(stock.model.state_dict(), strict=False)
    bare.embed_tokens.weight.add_(1)
    with pytest.raises(SealedError, match=r"embed_tokens\.weight was changed"):
        bare.forward(prompts())


def test_a_reseal_keeps_the_head(source, tmp_path):
    package = semiopen.pack(source, tmp_path / "first", layers=2, name="resealed-head").output
    ours = load("question-answering", package)
    ours.save_pretrained(tmp_path / "saved")
    expected = answer(ours)
    rekeyed = semiopen.rekey(package, tmp_path / "second").output
    semiopen.reseal(tmp_path / "saved", rekeyed)
    torch.testing.assert_close(answer(SemiOpenModel.from_pretrained(tmp_path / "saved")), expected)


def test_a_client_without_heads_is_told_to_upgrade(package, stock, monkeypatch):
    todays = SemiOpenModel.from_pretrained.__func__
    older = classmethod(lambda cls, path, **options: todays(cls, path, **options))
    monkeypatch.setattr(SemiOpenModel, "from_pretrained", older)
    assert_same(load("causal-lm", package), stock)
    for auto in (AutoModel, AutoModelForSequenceClassification):
        with pytest.raises(SealedError, match="Upgrade semiopen"):
            auto.from_pretrained(package, trust_remote_code=True)


def test_a_package_of_the_first_release_takes_a_head_by_name(tmp_path, monkeypatch):
    release = shutil.copytree(TESTS / "vectors/release-0.1", tmp_path / "release")
    for path in release.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.setenv("SEMIOPEN_HOME", str(release / "home"))
    ours = SemiOpenModel.from_pretrained(release / "package", head="sequence-classification")
    ours.save_pretrained(tmp_path / "saved")
    assert_same(SemiOpenModel.from_pretrained(tmp_path / "saved"), ours)
    found = logits(load("causal-lm", tmp_path / "saved"))  # Its head is tied.
    torch.testing.assert_close(found, logits(load("causal-lm", release / "package")))
