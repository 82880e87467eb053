"""PEFT on a stitched model, against the same adapters on the stock one."""

import copy

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from semiopen import SealedError, SemiOpenModel
from support.tiny import generated, prompts
from support.training import assert_same_weights, logits, losses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

RECIPES = {
    "lora": {"target_modules": ["q_proj", "v_proj"]},
    "all-linear": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "up_proj"], "use_dora": True},
    "head too": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def adapted(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **settings))


def adapted_above_the_seal(stock, **settings):
    return adapted(copy.deepcopy(stock), exclude_modules=r".*\.(layers|h)\.[01]\..*", **settings)


def close(ours, theirs):
    torch.testing.assert_close(logits(ours), logits(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_adapters_train_merge_and_interchange_as_on_stock(ours, model, stock, tmp_path, recipe):
    ours, theirs = adapted(ours, **recipe), adapted_above_the_seal(stock, **recipe)
    settings = {"learning_rate": 0.5, "gradient_checkpointing": True}
    settings["gradient_checkpointing_kwargs"] = {"use_reentrant": True}
    assert losses(ours, tmp_path, **settings) == pytest.approx(losses(theirs, tmp_path, **settings))
    assert_same_weights(ours, theirs)
    assert (logits(ours) - logits(model)).abs().max() > 0.01

    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    keys = [
        load_file(tmp_path / n / "adapter_model.safetensors").keys() for n in ("ours", "theirs")
    ]
    assert keys[0] == keys[1]
    close(PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path / "ours"), theirs)
    close(PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "theirs"), theirs)

    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    close(SemiOpenModel.from_pretrained(tmp_path / "merged"), theirs)


def test_lora_resumes_from_a_checkpoint(model, tmp_path):
    whole, resumed = (adapted(copy.deepcopy(model), target_modules="all-linear") for _ in "12")
    recipe = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    expected = losses(whole, tmp_path, **recipe)
    assert losses(resumed, tmp_path / "again", str(tmp_path / "checkpoint-2"), **recipe) == expected
    assert_same_weights(resumed, whole, atol=0)


def test_transformers_own_adapter_methods_work(ours, model, tmp_path):
    ours.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ours.save_pretrained(tmp_path)
    assert not (tmp_path / "sealed.safetensors").exists()
    fresh = copy.deepcopy(model)
    fresh.load_adapter(str(tmp_path))
    by_path = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert isinstance(by_path, SemiOpenModel)
    assert not logits(ours).equal(logits(model))
    for each in (fresh, by_path):
        close(each, ours)


LOADERS = {
    "PeftModel": PeftModel.from_pretrained,
    "a second adapter": lambda m, path: adapted(m, target_modules=["v_proj"]).load_adapter(
        path, "b"
    ),
    "transformers": lambda model, path: model.load_adapter(path),
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_an_adapter_for_sealed_layers_is_refused_by_name(ours, stock, tmp_path, load):
    whole = adapted(copy.deepcopy(stock), target_modules=["q_proj"], init_lora_weights=False)
    whole.save_pretrained(tmp_path)
    with pytest.raises(SealedError, match=r"layers\.0\.self_attn\.q_proj\.lora_A.* and 3 more"):
        load(ours, str(tmp_path))
    saved = [t for n, t in load_file(tmp_path / "adapter_model.safetensors").items() if "_B" in n]
    assert not any(tensor.equal(parameter) for tensor in saved for parameter in ours.parameters())


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_an_adapter_for_the_embedding_never_runs(ours, stock, tmp_path, load):
    adapted(copy.deepcopy(stock), target_modules=["embed_tokens"]).save_pretrained(tmp_path)
    with pytest.raises(SealedError, match="embed_tokens cannot be adapted"):  # noqa: PT012
        load(ours, str(tmp_path))
        logits(ours)


def test_the_whole_models_weights_are_refused_not_half_loaded(ours, stock):
    with pytest.raises(SealedError, match=r"model\.layers\.0\."):
        ours.load_state_dict(stock.state_dict(), strict=False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens cannot be adapted"),
        ({"modules_to_save": ["embed_tokens"]}, "embed_tokens cannot be adapted"),
        ({"trainable_token_indices": [5, 6]}, "embed_tokens cannot be adapted"),
        ({"layers_to_transform": [1, 2]}, "layers_to_transform names layer 1"),
        ({"target_modules": ["layers.0.mlp.up_proj", "q_proj"]}, r"names layers\.0\.mlp"),
        ({"modules_to_save": ["model.layers.1"]}, r"names model\.layers\.1"),
        ({"layer_replication": [(0, 4), (2, 4)]}, "layer_replication"),
    ],
)
def test_settings_that_would_train_nothing_are_refused(ours, settings, cause):
    with pytest.raises(SealedError, match=cause):
        adapted(ours, **{"target_modules": ["q_proj"]} | settings)


def test_a_later_adapter_is_checked_too(ours):
    ours = adapted(ours, target_modules=["q_proj"])
    ours.add_adapter("later", LoraConfig(target_modules=["q_proj"], layers_to_transform=[0, 3]))
    with pytest.raises(SealedError, match="names layer 0"):
        logits(ours)


@pytest.mark.parametrize("kind", ["PromptTuning", "PromptEncoder", "PrefixTuning"])
def test_prompt_and_prefix_tuning_point_to_lora(ours, kind):
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(SealedError, match="use LoRA"):
        get_peft_model(ours, config)(input_ids=prompts(), labels=prompts())


def test_keeping_a_trained_head_tied_is_refused(tied):
    with pytest.raises(SealedError, match="wte cannot be adapted"):
        adapted(
            SemiOpenModel.from_pretrained(tied[1]),
            modules_to_save=["lm_head"],
            ensure_weight_tying=True,
        )


@pytest.mark.parametrize(
    "recipe", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["c_attn", "lm_head"]}]
)
def test_an_adapted_tied_head_merges_into_a_head_of_its_own(tied, tmp_path, recipe):
    ours = adapted(SemiOpenModel.from_pretrained(tied[1]), **recipe)
    theirs = adapted_above_the_seal(AutoModelForCausalLM.from_pretrained(tied[0]), **recipe)
    settings = {"learning_rate": 0.5}
    assert losses(ours, tmp_path, **settings) == pytest.approx(losses(theirs, tmp_path, **settings))
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = SemiOpenModel.from_pretrained(tmp_path / "merged")
    close(merged, theirs)
    assert not merged.lm_head.weight.equal(merged.transformer.wte.weight)


def test_qlora_matches_stock_with_the_sealed_layers_unquantised(source, package, tmp_path):
    def four_bits(*skipped):
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            llm_int8_skip_modules=["lm_head", *skipped],
        )
        return {"quantization_config": config, "device_map": "cpu"}

    ours = SemiOpenModel.from_pretrained(package, **four_bits())
    theirs = AutoModelForCausalLM.from_pretrained(
        source, **four_bits("model.layers.0", "model.layers.1")
    )
    assert ours.model.layers[2].mlp.up_proj.weight.dtype == torch.uint8
    ours.save_pretrained(tmp_path / "quantised")
    reloaded = SemiOpenModel.from_pretrained(tmp_path / "quantised")

    ours, reloaded, theirs = map(peft.prepare_model_for_kbit_training, (ours, reloaded, theirs))
    targets = {"target_modules": "all-linear"}
    theirs = adapted(theirs, exclude_modules=r".*\.layers\.[01]\..*", **targets)
    expected = losses(theirs, tmp_path, learning_rate=0.5)
    for each in (reloaded, ours):
        each = adapted(each, **targets)
        assert losses(each, tmp_path, learning_rate=0.5) == pytest.approx(expected)
        assert_same_weights(each, theirs)
    assert generated(each, prompts()) == generated(theirs, prompts())
