"""The enclave's cache is an optimisation: losing it, or abusing ours, never gives wrong tokens."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, StaticCache

import semiopen
from support.processes import enclave_process
from support.tiny import AtStep, generated, left_padded, prompts


@pytest.fixture(params=["torch", "onnx"])
def model(request, vendor_home):
    return request.getfixturevalue(f"{request.param}_model")


def lose_states(model):
    """The enclave drops a client's states with its connection."""
    model._stitch.boundary._disconnect()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_lost_states_are_replayed(model, dtype, options):
    loaded = semiopen.SemiOpenModel.from_pretrained(model.name_or_path, dtype=dtype)
    expected = generated(loaded, left_padded(), **options)
    losing = [AtStep({1, 5, 6}, lambda: lose_states(loaded))]
    assert generated(loaded, left_padded(), stopping_criteria=losing, **options) == expected


def test_a_killed_enclave_is_replaced_mid_generation(model, stock):
    before = enclave_process(model)
    killing = [AtStep({4}, before.kill)]
    assert generated(model, prompts(), stopping_criteria=killing) == generated(stock, prompts())
    assert enclave_process(model).pid != before.pid


@torch.no_grad()
def test_selecting_repeating_cropping_and_remasking_match_stock_before_and_after_a_loss(
    model, stock
):
    def run(each, lose):
        ids = prompts(3, 12)
        cache = each(ids[:, :8], use_cache=True).cache
        cache.batch_select_indices(torch.tensor([2, 0]))
        cache.batch_repeat_interleave(2)
        cache.crop(-3)
        mask = torch.ones(4, 8, dtype=torch.long)
        mask[1, 2] = 0  # Hides a token that was visible when it was cached.
        each(prompts(4, 2, seed=3), attention_mask=mask[:, :7], cache=cache)
        lose()
        return each(prompts(4, 1, seed=4), attention_mask=mask, cache=cache).logits

    expected = run(stock, lambda: None)
    torch.testing.assert_close(run(model, lambda: None), expected)
    torch.testing.assert_close(run(model, lambda: lose_states(model)), expected)


def test_a_static_cache_can_be_allocated_early_and_reset(model, stock):
    cache = StaticCache(model.config, 32)
    cache.early_initialization(1, 2, 8, torch.float32, torch.device("cpu"))
    for seed in (1, 2):
        ids = prompts(seed=seed)
        assert generated(model, ids, cache=cache) == generated(stock, ids)
        cache.reset()


@torch.no_grad()
def test_a_saved_cache_continues(model, stock):
    ids, file = prompts(), io.BytesIO()
    torch.save(model(ids[:, :6], use_cache=True).cache, file)
    file.seek(0)
    assert generated(model, ids, cache=torch.load(file, weights_only=False)) == generated(
        stock, ids
    )


@torch.no_grad()
def test_foreign_and_rebuilt_caches_are_refused(model, stock):
    ours = model(prompts(), use_cache=True).cache
    altered = copy.deepcopy(ours)
    altered.layers[0].keys = altered.layers[0].keys.flip(-1)
    for cache in (stock(prompts(), use_cache=True).cache, DynamicCache(iter(ours)), altered):
        with pytest.raises(semiopen.SealedError, match="another model or batch, or was rebuilt"):
            model(prompts(1, 1), cache=cache)


@torch.no_grad()
def test_a_state_is_released_with_the_last_cache_that_needs_it(model):
    cache = model(prompts(), use_cache=True).cache
    handle = cache.layers[0]._semiopen_history._state.handle
    twin = copy.deepcopy(cache)
    del cache
    gc.collect()
    assert handle not in model._stitch.boundary._released
    del twin
    gc.collect()
    assert handle in model._stitch.boundary._released


def test_threads_do_not_see_each_others_tokens(model, stock):
    inputs = [prompts(1, 4 + seed % 5, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda ids: generated(model, ids), inputs))
    assert actual == [generated(stock, ids) for ids in inputs]
