"""A model that holds conversations pays for a prefix once, and gives the stock model's tokens."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import semiopen
from semiopen.runtime.client import connection
from semiopen.runtime.model.loading import reuse_prefixes
from support.released_shapes import RELEASED
from support.tiny import generated, left_padded, prompts, save_model


def charged(client, action):
    before = client.status().tokens_used
    action()
    return client.status().tokens_used - before


@pytest.fixture
def reusing(model):
    reusing = copy.deepcopy(model)
    reuse_prefixes(reusing)
    return reusing


def test_a_chats_later_turns_are_not_charged_for_its_history(package, model):
    chat, client = semiopen.Chat(package), model._stitch.boundary

    def turn(prompt):
        return charged(client, lambda: list(chat.reply(prompt, max_new_tokens=1, temperature=0)))

    assert turn("x" * 100) == len("[user][assistant]") + 100
    assert turn("y") <= len("[user]y[assistant]") + 3  # The reply may be a replacement character.


def test_a_plain_model_is_charged_in_full_each_time(model, reusing):
    client = model._stitch.boundary
    assert [charged(client, lambda: generated(reusing, prompts())) for _ in range(2)] == [21, 0]
    assert [charged(client, lambda: generated(model, prompts())) for _ in range(2)] == [21, 21]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_way_of_decoding_gives_the_stock_tokens(reusing, stock, options):
    first_padded = {name: value[:1] for name, value in left_padded().items()}
    for inputs in (prompts().repeat(1, 2), prompts(), first_padded):
        assert generated(reusing, inputs, **options) == generated(stock, inputs, **options)


def test_a_cache_can_go_on_as_a_batch_or_at_other_positions(reusing, stock):
    def logits(model, rows, **options):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            model(prompts(), cache=cache)
            cache.batch_repeat_interleave(rows)
            return model(prompts(rows, 2, seed=5), cache=cache, **options).logits

    for rows, options in ((2, {}), (1, {"position_ids": torch.tensor([[20, 30]])})):
        ours, theirs = (logits(each, rows, **options) for each in (reusing, stock))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_an_ended_generation_is_no_longer_live(reusing):
    for seed in range(3):
        generated(reusing, prompts(seed=seed))
    assert len(reusing._stitch.boundary._current[2]._lanes[0].prefixes.live) == 1


_DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": _DYNAMIC, "max_position_embeddings": 48}),
        ("qwen3_5_text", RELEASED["qwen3_5_text"]),
        ("mamba", {"state_size": 8}),
        ("opt", {}),
        ("gemma2", {}),
    ],
    ids=["dynamic rotary", "hybrid", "mamba", "opt", "sliding"],
)
def test_other_kinds_of_layer_give_the_stock_tokens_over_several_turns(tmp_path, family, settings):
    source = save_model(tmp_path / "source", family, **settings)
    model = semiopen.SemiOpenModel.from_pretrained(
        semiopen.pack(source, tmp_path / "package", layers=2).output
    )
    client, stock = reuse_prefixes(model).client, AutoModelForCausalLM.from_pretrained(source)
    ids = prompts(length=40)
    for turn in range(3):
        tokens = generated(model, ids)
        assert tokens == generated(stock, ids)
        ids = torch.cat([torch.tensor(tokens)[:, : -1 - turn], prompts(length=9, seed=turn)], 1)
    if "rope_parameters" not in settings:
        assert client.status().tokens_used <= 1.15 * ids.shape[1]


@pytest.mark.system
def test_under_protocol_1_a_scan_that_forgets_still_gives_the_stock_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "STEP_PROTOCOLS", (1,))
    source = save_model(tmp_path / "source", "mamba", state_size=8)
    model = semiopen.SemiOpenModel.from_pretrained(
        semiopen.pack(source, tmp_path / "package", layers=2).output
    )
    assert reuse_prefixes(model).client.protocol == 1
    ids, stock = prompts(length=40), AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=3e-3, rtol=1e-3)
