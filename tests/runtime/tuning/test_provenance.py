"""Adapters and checkpoints from one package, offered to another with the same keys."""

import copy
import json
import warnings

import pytest
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights

from semiopen import SemiOpenModel, SourceError, WrongPackageError, pack, reseal
from support.training import logits, losses

BOTH = r"tuned on tiny-llama 1 \(package \w+\), but this model is later v2"


def lora(**settings):
    return LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)


def by_peft(model, folder, **settings):
    get_peft_model(model, lora(**settings)).save_pretrained(folder)


def by_transformers(model, folder):
    model.add_adapter(lora())
    model.save_pretrained(folder)


def as_a_later_adapter(model, folder):
    wrapped = get_peft_model(model, lora(), adapter_name="first")
    wrapped.add_adapter("default", lora())
    wrapped.save_pretrained(folder, selected_adapters=["default"])


SAVERS = {
    "peft": lambda model, folder: by_peft(model, folder, task_type="CAUSAL_LM"),
    "peft with no task": by_peft,
    "transformers": by_transformers,
    "a later adapter": as_a_later_adapter,
}
LOADERS = {
    "peft": PeftModel.from_pretrained,
    "a later adapter": lambda m, path: get_peft_model(m, lora()).load_adapter(path, "second"),
    "transformers": lambda model, path: model.load_adapter(path),
    "transformers with a config": lambda m, path: m.load_adapter(path, peft_config=lora()),
    "transformers with a config and tensors": lambda m, path: m.load_adapter(
        path, peft_config=lora(), adapter_state_dict=load_peft_weights(path, device="cpu")
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_an_adapter_loads_only_on_its_own_package(model, later_model, tmp_path, save, load):
    save(copy.deepcopy(model), tmp_path)
    load(copy.deepcopy(model), str(tmp_path))
    with pytest.raises(WrongPackageError, match=BOTH):
        load(copy.deepcopy(later_model), str(tmp_path))


def test_ones_own_config_hides_no_mark_in_a_hub_repo(model, later_model, tmp_path, monkeypatch):
    folder = tmp_path / "models--acme--adapter/snapshots" / ("a" * 40)
    by_peft(copy.deepcopy(model), folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def load():
        other = copy.deepcopy(later_model)
        cached = {"cache_dir": str(tmp_path), "revision": folder.name, "local_files_only": True}
        other.load_adapter("acme/adapter", peft_config=lora(), download_kwargs=cached)
        return other

    with pytest.raises(WrongPackageError, match=BOTH):
        load()
    (folder / "adapter_config.json").unlink()
    assert not logits(load()).equal(logits(later_model))


def test_an_adapter_refused_while_loading_keeps_no_lease(site, later_model, tmp_path, monkeypatch):
    by_peft(copy.deepcopy(later_model), tmp_path / "adapter")
    license_id, license = site.issue(tokens=100, lease_tokens=100)
    site.start_broker()

    def once_leased(model, *arguments, load=SemiOpenModel.load_adapter, **options):
        model._stitch.boundary.connect()
        assert site.state(license_id).spent == 100
        load(model, *arguments, **options)

    monkeypatch.setattr(SemiOpenModel, "load_adapter", once_leased)
    with pytest.raises(WrongPackageError) as kept:  # As a notebook keeps the last error.
        site.load(license=license, adapter_kwargs={"_adapter_model_path": tmp_path / "adapter"})
    assert site.state(license_id).spent == 0, kept


def test_an_adapter_needs_no_reseal_and_the_mark_troubles_no_stock_model(
    model, stock, rekeyed, tmp_path
):
    adapted = get_peft_model(copy.deepcopy(model), lora(task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path)
    moved = PeftModel.from_pretrained(SemiOpenModel.from_pretrained(rekeyed), tmp_path)
    assert logits(moved).equal(logits(adapted))
    with pytest.raises(SourceError, match="an adapter, which holds no seal"):
        reseal(tmp_path, rekeyed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path)
    assert not any("Unexpected keyword" in str(each.message) for each in caught)


@pytest.mark.parametrize("by_variable", [False, True])
def test_asked_for_it_loads_and_is_saved_as_the_new_packages(
    model, later_model, later_package, tmp_path, monkeypatch, by_variable
):
    by_peft(copy.deepcopy(model), tmp_path / "old", task_type="CAUSAL_LM")
    monkeypatch.setenv("SEMIOPEN_ALLOW_OTHER_PACKAGE", str(by_variable))
    base = SemiOpenModel.from_pretrained(later_package, allow_other_package=not by_variable)
    adapted = PeftModel.from_pretrained(base, tmp_path / "old")
    assert not logits(adapted).equal(logits(later_model))
    adapted.save_pretrained(tmp_path / "new")
    again = PeftModel.from_pretrained(copy.deepcopy(later_model), tmp_path / "new")
    assert logits(again).equal(logits(adapted))


def test_one_config_object_serves_two_packages(model, later_model, tmp_path):
    config = lora(task_type="CAUSAL_LM")
    bases = {"1": model, "v2": later_model}
    adapted = {name: get_peft_model(copy.deepcopy(base), config) for name, base in bases.items()}
    for version, each in adapted.items():
        each.save_pretrained(tmp_path / version)
        saved = json.loads((tmp_path / version / "adapter_config.json").read_text())
        mark = saved["auto_mapping"]["semiopen"]
        assert (mark["version"], [*mark]) == (version, ["name", "package_id", "version"])


def test_trainer_resumes_across_seals_but_not_across_packages(
    model, later_model, source, rekeyed, tmp_path
):
    recipe = {"save_strategy": "steps", "save_steps": 2}
    expected = losses(copy.deepcopy(model), tmp_path, **recipe)
    resume = (tmp_path / "again", str(tmp_path / "checkpoint-2"))
    assert losses(SemiOpenModel.from_pretrained(rekeyed), *resume, **recipe) == expected
    # The same embedding, so that nothing but the package's id can tell them apart.
    twin = pack(source, tmp_path / "twin", layers=2).output
    for other in (SemiOpenModel.from_pretrained(twin), copy.deepcopy(later_model)):
        with pytest.raises(WrongPackageError, match="checkpoint was tuned on another package"):
            losses(other, *resume, **recipe)
