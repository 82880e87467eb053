"""Each of vLLM's features gives a package the tokens that it gives the plain model."""

import re

import pytest
from transformers import AutoModelForCausalLM

from support.adapters import save_adapter
from support.under_vllm.models import OPEN_LAYERS, assert_same, greedy, prompt, source_and_package
from support.under_vllm.releases import NEWEST, QUICK

pytestmark = pytest.mark.system

SET_UPS = [
    (QUICK, "vllm"),
    (QUICK, "transformers"),
    ("0.32-V2", "vllm"),
    ("0.35", "transformers"),
    (NEWEST, "vllm"),
    (NEWEST, "transformers"),
]
PATTERN = r"[a-z]{3}-[0-9]{2}"
SHARED = prompt(70)


def use_every_feature(engine, adapter):
    found = {}
    # There are more requests than places, and they end at different times.
    prompts = [prompt(length) for length in (1, 9, 4, 12, 2)]
    found["continuous batching"] = engine.generate(prompts, [2, 6, 3, 3, 4])
    found["chunked prefill"] = engine.generate([SHARED], 2)
    found["prefix caching"] = engine.generate([SHARED + prompt(3, seed) for seed in (1, 2)], 2)
    assert [each["cached"] for each in found["prefix caching"]] == [64, 64]
    before = engine.counted("num_preemptions")
    found["preemption"] = engine.generate([prompt(30, seed) for seed in range(4)], 6)
    assert engine.counted("num_preemptions") > before
    found["n above 1"] = engine.generate([prompt(8)], 4, n=3, temperature=2, seed=1)
    assert len({tuple(each["tokens"]) for each in found["n above 1"]}) > 1
    found["structured output"] = engine.generate([prompt(6)], 8, regex=PATTERN)
    assert re.search(f"{PATTERN}$", found["structured output"][0]["text"])
    found["an adapter"] = engine.generate([prompt(9)], 6, [adapter])
    assert found["an adapter"][0]["tokens"] != found["continuous batching"][1]["tokens"]
    return found


@pytest.fixture(scope="module", params=SET_UPS, ids="-".join)
def set_up(request):
    return request.param


@pytest.fixture(scope="module")
def models(set_up, wide_llama, tmp_path_factory):
    if set_up == (NEWEST, "vllm"):  # It leaves Llama to transformers, and has code for Mistral.
        return source_and_package(tmp_path_factory.mktemp("own"), "mistral", sliding_window=None)
    return wide_llama


@pytest.fixture(scope="module")
def results(set_up, vllm, models, tmp_path_factory):
    """The plain model's, and the package's."""
    (release, backend), adapter = set_up, tmp_path_factory.mktemp("adapter")
    save_adapter(adapter, models[0], layers_to_transform=OPEN_LAYERS)
    options = {
        "model_impl": backend,
        "enable_lora": True,
        "enable_prefix_caching": True,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "max_model_len": 128,
        "num_gpu_blocks_override": 7,
    }
    both = []
    for model in models:
        with vllm(release).engine(model, **options) as engine:
            both.append(use_every_feature(engine, adapter) | engine.describe())
    return both


@pytest.mark.parametrize(
    "feature",
    [
        *("continuous batching", "chunked prefill", "prefix caching", "preemption", "n above 1"),
        *("structured output", "an adapter"),
    ],
)
def test_a_feature_gives_the_stock_tokens(results, feature):
    stock, ours = results
    assert_same(ours[feature], stock[feature])


def test_stock_vllm_agrees_with_transformers(results, models):
    """Other tests compare with transformers, which is quicker to ask."""
    stock = AutoModelForCausalLM.from_pretrained(models[0])
    assert results[0]["chunked prefill"][0]["tokens"] == greedy(stock, SHARED, 2)
    assert results[0]["continuous batching"][1]["tokens"] == greedy(stock, prompt(9), 6)


def test_the_package_has_the_runner_and_backend_asked_for_and_no_sealed_layer(set_up, results):
    (release, backend), (stock, ours) = set_up, results
    assert (ours["is_v2"], ours["backend"]) == (release != QUICK, backend)
    assert (stock["layers_with_a_cache"], ours["layers_with_a_cache"]) == (4, len(OPEN_LAYERS))
    assert "semiopen" not in stock["worker"]
