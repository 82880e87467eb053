"""Each family, through a real enclave process, against the stock model."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import semiopen
from support.engines import load_on, pack_for
from support.tiny import (
    FAMILIES,
    WINDOW,
    generated,
    left_padded,
    make_model,
    prompts,
    save_model,
)

pytestmark = pytest.mark.slow

# The family, the engine, and how many of the four layers are sealed.
CASES = [f"{family} torch 2" for family in FAMILIES]
CASES += [f"{family} onnx 2" for family in ("llama", "mistral", "phi", "qwen2", "gpt2")]
CASES += ["gemma3_text torch 4", "llama onnx 4"]


@dataclass
class Pair:
    engine: str
    sealed: int
    source: Path
    package: Path
    stock: torch.nn.Module
    stitched: torch.nn.Module


@pytest.fixture(scope="module", params=CASES)
def pair(request, vendor_home, tmp_path_factory):
    family, engine, sealed = request.param.split()
    folder = tmp_path_factory.mktemp(family)
    # The home is shared, and would take another depth of one name or weights for a new version.
    source = save_model(folder / f"depth-{sealed}", family, seed=0 if sealed == "2" else 40)
    package = pack_for(engine, source, folder / "package", int(sealed))
    stock = AutoModelForCausalLM.from_pretrained(source)
    return Pair(engine, int(sealed), source, package, stock, load_on(engine, package))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_is_an_instance_of_the_stock_class_with_its_names(pair):
    assert isinstance(pair.stitched, type(pair.stock))
    assert isinstance(pair.stitched, semiopen.SemiOpenModel)
    stock, stitched = pair.stock.state_dict(), pair.stitched.state_dict()
    sealed = [f".{index}." for index in range(pair.sealed)]
    assert stitched.keys() == {name for name in stock if not any(part in name for part in sealed)}
    assert all(torch.equal(tensor, stock[name]) for name, tensor in stitched.items())


@pytest.mark.parametrize("use_cache", [True, False])
def test_logits_match(pair, use_cache):
    ids = prompts(2, 3 * WINDOW)
    assert_close(
        pair.stitched(ids, use_cache=use_cache).logits, pair.stock(ids, use_cache=use_cache).logits
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_match_with_padding(pair, side):
    inputs = {k: v if side == "left" else v.flip(1) for k, v in left_padded().items()}
    real = inputs["attention_mask"].bool()
    assert_close(pair.stitched(**inputs).logits[real], pair.stock(**inputs).logits[real])


def test_logits_match_for_packed_sequences(pair):
    inputs = {
        "input_ids": prompts(1, 9),
        "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]),
        "use_cache": False,
    }
    assert_close(pair.stitched(**inputs).logits, pair.stock(**inputs).logits)


DECODING = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beam": {"num_beams": 3, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "static cache, beam": {"cache_implementation": "static", "num_beams": 2},
    "static cache, chunked": {"cache_implementation": "static", "prefill_chunk_size": 4},
}


@pytest.mark.parametrize(
    ("mode", "padded"), [("greedy", False), ("static cache", False), *((m, True) for m in DECODING)]
)
def test_tokens_match(pair, mode, padded):
    inputs = left_padded() if padded else prompts()
    expected = generated(pair.stock, inputs, **DECODING[mode])
    assert generated(pair.stitched, inputs, **DECODING[mode]) == expected


def test_tokens_match_with_prompt_lookup(pair):
    ids = prompts(1, 5).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 4, "max_new_tokens": 20}
    assert generated(pair.stitched, ids, **options) == generated(pair.stock, ids, **options)


def test_tokens_match_with_an_assistant_and_as_one(pair):
    other = make_model("llama", seed=5)
    other.generation_config.assistant_confidence_threshold = 0
    expected = generated(pair.stock, prompts())
    assert generated(pair.stitched, prompts(), assistant_model=other) == expected
    assert generated(pair.stock, prompts(), assistant_model=pair.stitched) == expected


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_copies_of_a_cache_continue_apart(pair, kind):
    def continuations(model):
        cache = DynamicCache(config=model.config)
        if kind == "static":
            cache = StaticCache(model.config, 40)
        prefix = prompts(1, 8)
        with torch.no_grad():
            model(prefix, cache=cache)
        copies = [copy.deepcopy(cache), copy.deepcopy(cache), cache]
        return [
            generated(model, torch.cat([prefix, prompts(1, 3, seed=n)], 1), cache=each)
            for n, each in enumerate(copies)
        ]

    assert continuations(pair.stitched) == continuations(pair.stock)


def test_a_cache_is_reused_for_a_second_turn(pair):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        first = torch.tensor(generated(model, prompts(), cache=cache))
        return generated(model, torch.cat([first, prompts(1, 4, seed=2)], 1), cache=cache)

    assert two_turns(pair.stitched) == two_turns(pair.stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tokens_match_in_half_precision(pair, dtype):
    stock = AutoModelForCausalLM.from_pretrained(pair.source, dtype=dtype)
    stitched = semiopen.SemiOpenModel.from_pretrained(pair.package, dtype=dtype)
    assert stitched.dtype == dtype
    # ONNX computes in fp32, so it is held only to the closeness of the logits, below.
    for mode in ("greedy", "sampled", "beam", "no cache") if pair.engine == "torch" else ():
        expected = generated(stock, left_padded(), **DECODING[mode])
        assert generated(stitched, left_padded(), **DECODING[mode]) == expected, mode

    # A static cache pads attention to its full size and the enclave does not, so rounding differs,
    # as it does between the stock model's own two caches.
    actual, expected = (
        model(prompts(), cache=StaticCache(model.config, 40)).logits for model in (stitched, stock)
    )
    assert (actual - expected).abs().mean() < 8 * torch.finfo(dtype).eps * expected.abs().mean()


def test_hidden_states_keep_their_indexes(pair):
    expected = pair.stock(prompts(), output_hidden_states=True).hidden_states
    actual = pair.stitched(prompts(), output_hidden_states=True).hidden_states
    assert len(actual) == len(expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if 0 < index < pair.sealed:
            assert ours is None
        else:
            assert_close(ours, theirs)


def test_all_below_the_seal_is_frozen_and_the_rest_trains(pair):
    model = copy.deepcopy(pair.stitched)
    model(prompts(), labels=prompts()).loss.backward()
    below = ("embed_tokens", "embed_in", "embed_positions", "project_in", "wte", "wpe")
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == any(part in name for part in below), name
