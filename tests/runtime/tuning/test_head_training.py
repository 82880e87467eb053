"""Training classifiers, reward models and embedders, against stock ones with a frozen bottom."""

import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, DataCollatorWithPadding
from trl import RewardConfig, RewardTrainer

from semiopen import SealedError, SemiOpenModel
from support.tiny import make_tokenizer, prompts
from support.training import assert_same_weights, examples, frozen_twin, logits, losses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("model")]

OPEN_LAYERS = {"target_modules": r"(model\.)?layers\.[23]\..*(q|down)_proj"}


def classifier(folder, **options):
    torch.manual_seed(0)
    auto = AutoModelForSequenceClassification
    return auto.from_pretrained(folder, trust_remote_code=True, **options)


def test_a_classifier_trains_resumes_and_reloads(tied, tmp_path):
    source, package = tied
    settings = {
        "id2label": {0: "red", 1: "green", 2: "blue"},
        "problem_type": "multi_label_classification",
        "pad_token_id": 2,
    }
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"
    data = [row | {"labels": [n % 2 * 1.0, n % 3 / 2, 1.0]} for n, row in enumerate(examples())]
    run = {"collator": DataCollatorWithPadding(tokenizer), "data": data}
    ours, theirs = classifier(package, **settings), frozen_twin(classifier(source, **settings))
    expected = losses(theirs, tmp_path / "stock", **run)
    found = losses(ours, tmp_path, **run, save_strategy="steps", save_steps=2)
    assert found == pytest.approx(expected, abs=1e-5)
    assert_same_weights(ours, theirs)

    resumed = classifier(package, **settings)
    losses(resumed, tmp_path / "again", resume=str(tmp_path / "checkpoint-2"), **run)
    assert_same_weights(resumed, theirs)
    reloaded = classifier(tmp_path / "checkpoint-4")
    assert_same_weights(reloaded, theirs)
    assert {name: getattr(reloaded.config, name) for name in settings} == settings


@pytest.mark.parametrize("lora", [False, True])
def test_a_reward_model_trains_from_the_path(package, source, tmp_path, monkeypatch, lora):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    rows = [{"chosen": "yes " * n, "rejected": f"no {n}"} for n in range(1, 9)]

    def trained(folder):
        settings = RewardConfig(
            str(tmp_path / folder.name),
            trust_remote_code=True,
            max_steps=3,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = RewardTrainer(
            str(folder),
            args=settings,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(task_type="SEQ_CLS", **OPEN_LAYERS) if lora else None,
        )
        if folder == source and not lora:
            stack = trainer.model.model
            for frozen in (stack.embed_tokens, *stack.layers[:2]):
                frozen.requires_grad_(False)
        before = logits(trainer.model)
        trainer.train()
        assert (logits(trainer.model) - before).abs().max() > 1e-3
        return trainer

    ours, expected = trained(package), logits(trained(source).model)
    ours.save_model(str(tmp_path / "saved"))
    for model in (ours.model, classifier(tmp_path / "saved", num_labels=1)):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_an_embedder_trains_with_lora_and_reloads(package, source, tmp_path):
    def states(model):
        return model(input_ids=prompts(4)).last_hidden_state[:, -1]

    def trained(folder):
        bare = AutoModel.from_pretrained(folder, trust_remote_code=True)
        torch.manual_seed(0)
        model = get_peft_model(bare, LoraConfig(task_type="FEATURE_EXTRACTION", **OPEN_LAYERS))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (1 - torch.cosine_similarity(*states(model).chunk(2))).mean().backward()
            optimizer.step()
        return model

    ours, expected = trained(package), states(trained(source))
    ours.save_pretrained(tmp_path / "adapter")
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    bare = SemiOpenModel.from_pretrained(package, head="bare")
    assert (states(bare) - expected).abs().max() > 1e-3
    for model in (
        PeftModel.from_pretrained(bare, tmp_path / "adapter"),
        AutoModel.from_pretrained(tmp_path / "adapter", trust_remote_code=True),
        AutoModel.from_pretrained(tmp_path / "merged", trust_remote_code=True),
    ):
        torch.testing.assert_close(states(model), expected, atol=1e-4, rtol=0)


def test_a_bare_model_refuses_adapters_at_or_below_the_seal(package, source, tmp_path):
    def bare():
        return SemiOpenModel.from_pretrained(package, head="bare")

    everywhere = LoraConfig(target_modules=["q_proj"])
    get_peft_model(AutoModel.from_pretrained(source), everywhere).save_pretrained(tmp_path)
    with pytest.raises(SealedError, match=r"these weights hold .*layers\.0\."):
        PeftModel.from_pretrained(bare(), tmp_path)
    with pytest.raises(SealedError, match=r"these weights hold .*layers\.0\."):
        bare().load_adapter(tmp_path)
    for target in ("layers.1.mlp.up_proj", "embed_tokens"):
        with pytest.raises(SealedError, match=target):
            get_peft_model(bare(), LoraConfig(target_modules=["q_proj", target]))
