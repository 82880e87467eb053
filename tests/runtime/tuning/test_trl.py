"""TRL's trainers, and the fine-tuning example, against the stock model with its bottom frozen."""

import json
import math
import re
import runpy
import sys
import zlib

import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer

from semiopen import SealedError, SemiOpenModel
from support.paths import ROOT
from support.tiny import make_tokenizer, prompts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("model")]

EXAMPLE = ROOT / "examples/fine_tune.py"
BOTTOM = ("model.embed_tokens.", "model.layers.0.", "model.layers.1.")
STEPS = 3
# Uneven lengths, so that a batch is padded or holds several examples in a row.
PAIRS = [(f"Count to {n}:", "".join(f" {i + 1}" for i in range(n))) for n in range(1, 13)]
COMPLETIONS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
PREFERENCES = [{"prompt": p, "chosen": a, "rejected": " I would rather not"} for p, a in PAIRS]
METHODS = {
    "sft": (SFTTrainer, SFTConfig, COMPLETIONS),
    "dpo": (DPOTrainer, DPOConfig, PREFERENCES),
    "cpo": (CPOTrainer, CPOConfig, PREFERENCES),
}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def stitched(package):
    return SemiOpenModel.from_pretrained(package)


@pytest.fixture
def frozen(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(BOTTOM))
    return model


@pytest.fixture
def make_trainer(tmp_path):
    def make(method, model, lora=False, **settings):
        trainer_class, config_class, rows = METHODS[method]
        defaults = {
            "max_steps": STEPS,
            "per_device_train_batch_size": 2,
            # Adam would turn a rounding error in a gradient near zero into a whole step.
            "optim": "sgd",
            "learning_rate": 0.1,
            "bf16": False,
            "use_cpu": True,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "remove_unused_columns": method != "cpo",
        }
        whole = isinstance(model, torch.nn.Module) and not isinstance(model, SemiOpenModel)
        adapters = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            exclude_modules=r"model\.layers\.[01]\..*" if whole else None,
        )
        return trainer_class(
            model,
            args=config_class(str(tmp_path), **defaults | settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=None if isinstance(model, str) else make_tokenizer(),
            peft_config=adapters if lora else None,
        )

    return make


def train(trainer):
    """The loss at each step, and the change in every trainable tensor."""
    trainable = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
    for name, parameter in trainable.items():
        if "lora_A" in name:  # Its random start would depend on how many layers came before.
            seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            torch.nn.init.normal_(parameter, std=0.2, generator=seeded)
    start = {name: parameter.detach().clone() for name, parameter in trainable.items()}
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: trainable[name].detach() - start[name] for name in start}


def assert_same_training(ours, theirs):
    (losses, updates), (expected_losses, expected_updates) = train(ours), train(theirs)
    assert len(losses) == STEPS
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    torch.testing.assert_close(updates, expected_updates, atol=1e-6, rtol=0)
    assert all(update.abs().max() > 1e-5 for update in updates.values())
    return losses


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="padded"),
        pytest.param({"packing": True, "max_length": 64}, id="packed"),
        pytest.param({"bf16": True}, id="bf16"),
        pytest.param(
            {"lora": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
            id="lora-reentrant",
        ),
    ],
)
def test_sft_trains_as_on_the_stock_model(make_trainer, stitched, frozen, settings):
    assert_same_training(
        make_trainer("sft", stitched, **settings), make_trainer("sft", frozen, **settings)
    )


def test_sft_given_the_path_trains_a_stitched_model(make_trainer, package, frozen):
    trainer = make_trainer("sft", str(package), trust_remote_code=True)
    assert isinstance(trainer.model, SemiOpenModel)
    assert_same_training(trainer, make_trainer("sft", frozen))


def test_full_dpo_rebuilds_a_stitched_reference(make_trainer, stitched, frozen):
    # Syncing writes to every tensor of the reference, the frozen embedding included.
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2}
    trainer = make_trainer("dpo", stitched, trust_remote_code=True, **settings)
    assert isinstance(trainer.ref_model, SemiOpenModel)
    losses = assert_same_training(trainer, make_trainer("dpo", frozen, **settings))
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)


def test_full_dpo_without_the_stub_builds_no_reference_with_random_layers(make_trainer, stitched):
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        make_trainer("dpo", stitched)


def test_dpo_with_lora_needs_no_reference_and_no_stub(make_trainer, stitched, frozen):
    trainer = make_trainer("dpo", stitched, lora=True)
    assert trainer.ref_model is None
    losses = assert_same_training(trainer, make_trainer("dpo", frozen, lora=True))
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)


def test_simpo_trains_as_on_the_stock_model(make_trainer, stitched, frozen):
    simpo = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0}
    assert_same_training(
        make_trainer("cpo", stitched, **simpo), make_trainer("cpo", frozen, **simpo)
    )


def test_a_chat_template_that_adds_tokens_is_refused(make_trainer, stitched, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<turn>"])
    tokenizer.save_pretrained(tmp_path / "template")
    with pytest.raises(SealedError, match="resized"):
        make_trainer("sft", stitched, chat_template_path=str(tmp_path / "template"))


@torch.no_grad()
def logits(model):
    return model.eval()(prompts()).logits


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_what_the_trainer_saves_reloads_with_the_same_logits(
    make_trainer, stitched, model, package, tmp_path, lora
):
    trainer = make_trainer("sft", stitched, lora=lora)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    if lora:
        base = SemiOpenModel.from_pretrained(package)
        reloaded = PeftModel.from_pretrained(base, tmp_path / "saved")
    else:
        reloaded = SemiOpenModel.from_pretrained(tmp_path / "saved", allow_derived=True)
    assert torch.equal(logits(reloaded), logits(trainer.model))
    assert not torch.allclose(logits(reloaded), logits(model), atol=1e-3)


def test_dpo_on_a_saved_fine_tune_takes_that_as_its_reference(make_trainer, stitched, tmp_path):
    with torch.no_grad():
        stitched.lm_head.weight.mul_(2)
    stitched.save_pretrained(tmp_path / "saved")
    tuned = SemiOpenModel.from_pretrained(tmp_path / "saved", allow_derived=True)
    trainer = make_trainer("dpo", tuned, trust_remote_code=True)
    assert torch.equal(logits(trainer.ref_model), logits(stitched))


@pytest.fixture
def run_example(package, tmp_path, monkeypatch):
    def run(lines, *options):
        data = tmp_path / "data.jsonl"
        data.write_text("\n".join(lines))
        arguments = [EXAMPLE, package, data, "-o", tmp_path / "adapter", *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    return run


def test_the_example_learns_and_compares_with_the_open_model(run_example, source, capsys):
    lines = [json.dumps({"question": prompt, "answer": answer}) for prompt, answer in PAIRS]
    run_example(lines, "--compare", source, "--steps", 4, "--learning-rate", 0.01)
    printed = capsys.readouterr().out
    ours, theirs = (
        tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) before, (\S+) after", printed)
    )
    assert "10 to train on, 2 held out" in printed
    assert "Reloaded, it writes:\nQuestion: Count to" in printed
    assert ours[1] < ours[0] == theirs[0]
    ratio, kept = re.search(r"losses: (\S+)\n.*kept: (\S+)%", printed).groups()
    assert float(ratio) == pytest.approx(ours[1] / theirs[1], abs=1e-3)
    gains = ours[0] - ours[1], theirs[0] - theirs[1]
    assert float(kept) == pytest.approx(100 * gains[0] / gains[1], abs=0.2)


_TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.mark.parametrize(
    ("row", "unscored", "scored"),
    [
        ({"question": "Hi", "answer": "Yo"}, "Question: Hi\nAnswer:", " Yo</s>"),
        ({"prompt": "Hi", "completion": "Yo"}, "Hi", "Yo</s>"),
        ({"prompt": _TURNS[:1], "completion": _TURNS[1:]}, "[user]Hi[assistant]", "Yo"),
        ({"messages": _TURNS}, "[user]Hi[assistant]", "Yo"),
        ({"text": "Hi"}, "", "Hi</s>"),
    ],
)
def test_the_example_scores_only_the_answer_in_each_layout(tmp_path, row, unscored, scored):
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(row)}\n\n" * 2)
    tokenizer = make_tokenizer()
    example, _ = runpy.run_path(str(EXAMPLE))["read_examples"](
        tmp_path / "data.jsonl", tokenizer, 64
    )
    assert tokenizer.decode(example["input_ids"]) == unscored + scored
    assert example["labels"] == [-100] * len(unscored) + tokenizer.encode(scored)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input": "Hi"}', "line 2: expected an object with question and answer"),
        ('{"messages": ["Hi", {"role": "assistant", "content": "Yo"}]}', "line 2: expected"),
        ("Hi,Yo", "line 2: this is not JSON"),
        ("", "at least two examples"),
    ],
)
def test_the_example_says_what_is_wrong_with_a_data_file(run_example, line, message):
    with pytest.raises(SystemExit, match=message):
        run_example(['{"text": "Hi"}', line])
