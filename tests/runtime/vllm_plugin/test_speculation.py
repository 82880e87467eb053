"""Drafts from n-grams, which the enclave computes and must forget again if they are rejected."""

import itertools

import pytest

from support.under_vllm.models import greedy, prompt
from support.under_vllm.releases import AS_ON_A_GPU, NEWEST, QUICK

pytestmark = pytest.mark.system

NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
NGRAMS |= {"prompt_lookup_min": 1}


@pytest.fixture(scope="module")
def prompts(wide_stock):
    """A random model has no reason to repeat itself, but its own text comes closest."""
    openings = [prompt(20, seed) for seed in range(40)]
    texts = [opening + greedy(wide_stock, opening, 60) for opening in openings]

    def repeats(text):
        pairs = list(itertools.pairwise(text))
        return sum(pair in pairs[:index] for index, pair in enumerate(pairs) if index >= 68)

    return [text[:68] for text in sorted(texts, key=repeats)[-2:]] + [prompt(2)]


@pytest.mark.parametrize(("release", "settings"), [(QUICK, {}), (NEWEST, {AS_ON_A_GPU: 1})])
def test_speculation_gives_the_stock_tokens(vllm, wide_llama, prompts, release, settings):
    found = []
    for model in wide_llama:
        with vllm(release).engine(model, settings, speculative_config=NGRAMS) as engine:
            found.append([each["tokens"] for each in engine.generate(prompts, 12)])
            drafted = engine.counted("spec_decode_num_draft_tokens")
            assert 0 < engine.counted("spec_decode_num_accepted_tokens") < drafted
            assert engine.describe()["is_async"] == bool(settings)
    assert found[1] == found[0]
