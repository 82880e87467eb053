"""transformers' Trainer, against the stock model with the same parts frozen."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

import semiopen
from semiopen import SemiOpenModel
from support.tiny import prompts, save_model
from support.training import (
    Counting,
    assert_same_weights,
    frozen_twin,
    logits,
    losses,
    trainer,
)

pytestmark = pytest.mark.slow


def checkpointing(reentrant):
    options = {"use_reentrant": reentrant}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


RECIPES = {
    "plain": {},
    "reentrant checkpointing": checkpointing(True),
    "non-reentrant checkpointing": checkpointing(False),
    "accumulation": {"gradient_accumulation_steps": 2},
    "bf16 autocast": {"bf16": True},
    "packed": {"collator": DataCollatorWithFlattening()},
    "workers": {"dataloader_num_workers": 2},
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_losses_and_updates_match_stock_with_one_call_a_batch(
    ours, theirs, model, tmp_path, recipe
):
    sent = Counting(ours)
    assert losses(ours, tmp_path, **recipe) == pytest.approx(losses(theirs, tmp_path, **recipe))
    assert_same_weights(ours, theirs)
    assert sent.calls == 4 * recipe.get("gradient_accumulation_steps", 1)
    moved = {n for n, p in ours.named_parameters() if not p.equal(model.get_parameter(n))}
    assert moved == {n for n, _ in ours.named_parameters()} - {"model.embed_tokens.weight"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_enclave_follows_autocast(model, stock, dtype):
    with torch.autocast("cpu", dtype):
        lowered, expected = (m(prompts(), output_hidden_states=True) for m in (model, stock))
    assert lowered.hidden_states[2].equal(expected.hidden_states[2])
    plain = model(prompts(), output_hidden_states=True)
    assert not lowered.hidden_states[2].equal(plain.hidden_states[2])


def test_the_enclave_has_no_dropout(package):
    dropping = SemiOpenModel.from_pretrained(package, attention_dropout=0.5).train()
    one, other = (dropping(prompts(), output_hidden_states=True).hidden_states for _ in "12")
    assert one[2].equal(other[2])
    assert not one[3].equal(other[3])


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neox"])
def test_resuming_from_shards_gives_the_unbroken_run(family, package, model, tmp_path):
    if family != "llama":
        source = save_model(tmp_path / "source", family)
        package = semiopen.pack(source, tmp_path / "package", layers=2).output
    whole, resumed = (SemiOpenModel.from_pretrained(package) for _ in "12")
    recipe = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    whole.save_pretrained = functools.partial(whole.save_pretrained, max_shard_size="20KB")
    expected = losses(whole, tmp_path / "run", **recipe)
    checkpoint = tmp_path / "run/checkpoint-2"
    assert len(list(checkpoint.glob("model-0*.safetensors"))) > 2
    assert losses(resumed, tmp_path / "again", str(checkpoint), **recipe) == expected
    assert_same_weights(resumed, whole, atol=0)
    reloaded = SemiOpenModel.from_pretrained(tmp_path / "run/checkpoint-4")
    torch.testing.assert_close(logits(reloaded), logits(whole))


def test_the_best_checkpoint_is_loaded_at_the_end(ours, theirs, tmp_path):
    recipe = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    # The highest loss counts as best, so that the best is not simply the last.
    recipe |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    for name, each in (("ours", ours), ("theirs", theirs)):
        running = trainer(each, tmp_path / name, **recipe)
        running.train()
        assert running.state.best_global_step < 4
    assert_same_weights(ours, theirs)


def test_a_tied_head_is_frozen_with_all_else_below_layer_0(tied, tmp_path):
    ours = SemiOpenModel.from_pretrained(tied[1])
    theirs = frozen_twin(AutoModelForCausalLM.from_pretrained(tied[0]))
    frozen = {name for name, parameter in ours.named_parameters() if not parameter.requires_grad}
    assert frozen == {"transformer.wte.weight", "transformer.wpe.weight"}
    assert ours.lm_head.weight is ours.transformer.wte.weight
    assert losses(ours, tmp_path) == pytest.approx(losses(theirs, tmp_path))
    assert_same_weights(ours, theirs)


def test_an_untied_head_trains_and_is_saved(tied, tmp_path):
    ours = SemiOpenModel.from_pretrained(tied[1], tie_word_embeddings=False)
    theirs = frozen_twin(AutoModelForCausalLM.from_pretrained(tied[0]))
    theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.clone())
    theirs.config.tie_word_embeddings = False
    assert losses(ours, tmp_path) == pytest.approx(losses(theirs, tmp_path))
    assert_same_weights(ours, theirs)
    assert not ours.lm_head.weight.equal(ours.transformer.wte.weight)
    ours.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(
        logits(SemiOpenModel.from_pretrained(tmp_path / "saved")), logits(ours)
    )


def test_unfreezing_the_embedding_is_refused_in_training_only(ours, model, tmp_path):
    ours.requires_grad_(True)
    with pytest.raises(semiopen.SealedError, match=r"embed_tokens\.weight cannot be trained"):
        losses(ours, tmp_path)
    assert logits(ours).equal(logits(model))


def test_replacing_the_embedding_is_refused(ours):
    ours.set_input_embeddings(torch.nn.Embedding(259, 32))
    with pytest.raises(semiopen.SealedError, match="cannot be adapted or replaced"):
        logits(ours)


def test_noise_on_the_embedding_is_refused(ours, tmp_path):
    with pytest.raises(semiopen.SealedError, match="neftune_noise_alpha"):
        losses(ours, tmp_path, neftune_noise_alpha=5.0)


def test_a_copy_trains_apart_from_its_original(ours, model, tmp_path):
    before = logits(model)
    losses(ours, tmp_path)
    assert logits(model).equal(before)
    assert not logits(ours).equal(before)


def test_the_enclave_follows_a_change_of_dtype(ours, stock):
    assert logits(ours.to(torch.bfloat16)).dtype == torch.bfloat16
    expected = logits(copy.deepcopy(stock).to(torch.bfloat16))
    torch.testing.assert_close(logits(ours), expected, atol=0.1, rtol=0)


def test_a_device_map_may_offload_open_layers(package, model, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"lm_head": "disk", "model.layers.3": "disk"}
    places |= {f"model.layers.{index}": "cpu" for index in range(3)}
    for device_map in ("auto", places):
        placed = SemiOpenModel.from_pretrained(
            package, device_map=device_map, offload_folder=tmp_path / "offload"
        )
        torch.testing.assert_close(logits(placed), logits(model))
    assert placed.lm_head.weight.is_meta
    placed.save_pretrained(tmp_path / "saved")
    assert logits(SemiOpenModel.from_pretrained(tmp_path / "saved")).equal(logits(model))


@pytest.mark.parametrize("whole", [False, True], ids=["each open layer", "whole"])
def test_compiled_open_layers_give_the_same_gradients(ours, theirs, whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for part in [ours] if whole else ours.model.layers[2:]:
        part.compile(backend=backend)
    for each in (ours, theirs):
        each(input_ids=prompts(), labels=prompts(), use_cache=False).loss.backward()
    assert any("linear" in graph.code for graph in graphs)
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_open_layers_train_on_a_gpu(ours, theirs, tmp_path):
    expected = losses(theirs, tmp_path, use_cpu=False)
    assert losses(ours, tmp_path, use_cpu=False) == pytest.approx(expected, abs=1e-3)
    assert ours.device.type == "cuda"
