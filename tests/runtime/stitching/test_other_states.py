"""Sealed layers that keep more than keys and values, against the stock model."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import semiopen
from semiopen.formats.wire.frames import Past, Tokens
from semiopen.runtime.architecture.kept_state import tensors_in
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from support.engines import opened
from support.released_shapes import RELEASED
from support.tiny import AtStep, generated, left_padded, prompts, save_model
from support.versions import is_transformers_before

pytestmark = pytest.mark.slow

_SETTINGS = {
    **RELEASED,
    "mamba": {"state_size": 8},
    "deepseek_v32": {
        **RELEASED["deepseek_v3"],
        "index_topk": 6,
        "index_head_dim": 8,
        "index_n_heads": 8,
    },
}
# Each has the number of layers sealed. Those after the first run with the system tests, for time.
CASES = ["qwen3_5_text 4"]
MORE_CASES = [
    *("lfm2 2", "llama4_text 2"),
    *("granitemoehybrid 2", "falcon_h1 2", "nemotron_h 3", "mamba 2", "mamba2 2"),
    *("gemma4_text 6", "gemma4_text/small 2", "deepseek_v32 2", "deepseek_v4 2"),
]


class Pair:
    def __init__(self, case, folder):
        name, depth = case.split()
        self.family, self.depth = name.partition("/")[0], int(depth)
        source = save_model(folder / case.replace("/", " "), self.family, **_SETTINGS[name])
        self.package = semiopen.pack(source, folder / "package", layers=self.depth).output
        self.stock = AutoModelForCausalLM.from_pretrained(source)
        self.stitched = semiopen.SemiOpenModel.from_pretrained(self.package)

    def agree(self, use):
        assert use(self.stitched) == use(self.stock)

    def tokens_used(self):
        boundary = self.stitched._stitch.boundary
        probe = type(boundary)(boundary.locator)
        probe.connect()
        return probe._connection.welcome.status.tokens_used


@pytest.fixture(
    scope="module",
    params=[*CASES, *(pytest.param(case, marks=pytest.mark.system) for case in MORE_CASES)],
)
def pair(request, vendor_home, tmp_path_factory):
    return Pair(request.param, tmp_path_factory.mktemp("pair"))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=1e-3)  # A wrong state gives 0.5.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False, "max_new_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=["greedy", "sampled", "beam", "no cache", "static"],
)
def test_tokens_match_with_left_padding(pair, options):
    if pair.family.startswith("deepseek") and "cache_implementation" in options:
        with pytest.raises(semiopen.SealedError, match="ready-made mask"):
            generated(pair.stitched, left_padded(), **options)
        return
    pair.agree(lambda model: generated(model, left_padded(), **options))


def test_copies_of_a_cache_go_on_apart_for_a_second_turn(pair):
    def second_turns(model):
        cache = DynamicCache(config=model.config)
        first = torch.tensor(generated(model, prompts(), cache=cache, max_new_tokens=3))
        return [
            generated(model, torch.cat([first, prompts(1, 4, seed)], 1), cache=each)
            for seed, each in enumerate([copy.deepcopy(cache), cache])
        ]

    pair.agree(second_turns)


def test_beams_survive_the_loss_of_the_enclave(pair):
    losing = AtStep({2, 5}, pair.stitched._stitch.boundary._disconnect)
    with pytest.warns(semiopen.SemiOpenWarning, match="lost a cache"):
        actual = generated(pair.stitched, left_padded(), num_beams=2, stopping_criteria=[losing])
    assert actual == generated(pair.stock, left_padded(), num_beams=2)


def test_rejected_guesses_are_undone_without_sending_the_history_again(pair):
    ids, options = prompts(1, 5).repeat(1, 3), {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}
    fed = []
    with pair.stock.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: fed.append(args[0].numel())
    ):
        expected = generated(pair.stock, ids, **options)
    assert sum(fed) > 15 + 20  # Some guesses were rejected.
    if pair.family == "mamba":  # Its stock scan forgets the state when it checks a guess.
        assert expected != generated(pair.stock, ids, max_new_tokens=20)
        return
    if is_transformers_before("5.26") and expected != generated(pair.stock, ids, max_new_tokens=20):
        pytest.skip("the stock model restores the wrong state when all guesses are rejected")
    before = pair.tokens_used()
    assert generated(pair.stitched, ids, **options) == expected
    # An indexer's state is reached again from the call before, and any other is still held.
    most = sum(fed) * (2 if pair.family.startswith("deepseek") else 1)
    assert sum(fed) <= pair.tokens_used() - before <= most


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.filterwarnings("ignore:The enclave had lost")
def test_a_recording_cache_is_cut_back_across_calls_and_reordered(pair, count, is_lost):
    if pair.family == "mamba":
        count = 2  # At the start of a call, its stock scan overwrites the state that it recorded.
    # The stock cache does not reorder the recurrent or compressed states that it has recorded.
    swaps_early = pair.family.startswith(("lfm2", "llama4", "gemma4", "deepseek_v32"))

    @torch.no_grad()
    def after_cutting(model):
        cache = DynamicCache(config=model.config)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for seed, length in enumerate((8, 2, 1)):
            model(prompts(2, length, seed), cache=cache)
            cache.reorder_cache(torch.tensor([1, 0] if swaps_early else [0, 1]))
        cache.crop(-count)
        cache.reorder_cache(torch.tensor([1, 0]))
        if is_lost and model is pair.stitched:
            model._stitch.boundary._disconnect()
        return torch.cat([model(prompts(2, 1, seed), cache=cache).logits for seed in (5, 6)])

    assert_close(after_cutting(pair.stitched), after_cutting(pair.stock))


def test_gradients_and_hidden_states_match(pair):
    batch = left_padded() | {"labels": left_padded()["input_ids"], "output_hidden_states": True}
    models = [copy.deepcopy(model).train() for model in (pair.stitched, pair.stock)]
    ours, theirs = (model(**batch) for model in models)
    (ours.loss + theirs.loss).backward()
    trained = {n: p.grad for n, p in models[0].named_parameters() if p.grad is not None}
    assert trained
    for name, gradient in trained.items():
        assert_close(gradient, models[1].get_parameter(name).grad)
    assert sum(state is None for state in ours.hidden_states) == pair.depth - 1
    real = batch["attention_mask"].bool()
    for one, other in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        if one is not None:
            assert_close(one[real], other[real])


def test_a_long_prompt_goes_in_pieces_only_where_that_is_exact(pair):
    engine = TorchEngine(opened(pair.package), pair.depth)
    inputs = left_padded(40)
    tokens = Tokens(
        inputs["input_ids"].int().numpy(), None, inputs["attention_mask"].bool().numpy()
    )
    whole, pieces = (
        torch.frombuffer(
            engine.run(tokens, "float32", None, False, piece)[0], dtype=torch.float32
        ).view(3, 40, -1)[inputs["attention_mask"].bool()]
        for piece in (40, 16)
    )
    is_exact = torch.allclose(whole, pieces, atol=1e-2, rtol=1e-2)
    assert engine.can_split(make_step(tokens, "float32", None, True, [])[0], tokens) == is_exact
    assert is_exact == (pair.family != "mamba")


def test_a_last_token_of_padding_stays_masked_in_pieces_and_while_recording(pair):
    ids, mask = prompts(2, 18), torch.ones(2, 18, dtype=torch.long)
    mask[0, 15:17] = 0
    first = Tokens(ids[:, :17].int().numpy(), None, mask[:, :17].bool().numpy())
    last = Tokens(ids[:, 17:].int().numpy(), None, mask.bool().numpy())
    engine = TorchEngine(opened(pair.package), pair.depth)
    states = [engine.run(first, "float32", None, True, piece)[1] for piece in (17, 16)]
    whole, pieces = (bytearray(engine.run(last, "float32", s, False)[0]) for s in states)
    assert_close(*(torch.frombuffer(each, dtype=torch.float32) for each in (whole, pieces)))

    @torch.no_grad()
    def recorded(model):
        cache = DynamicCache(config=model.config)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(ids[:, :17], attention_mask=mask[:, :17], cache=cache)
        new_mask = mask[:, -1:] if pair.family == "mamba" else mask
        return model(ids[:, 17:], attention_mask=new_mask, cache=cache).logits

    assert_close(recorded(pair.stitched), recorded(pair.stock))


def test_a_kept_state_holds_no_more_than_it_counts(pair):
    engine = TorchEngine(opened(pair.package), pair.depth)
    _, state = engine.run(Tokens(prompts(1, 200).int().numpy(), None, None), "float32", None, True)
    held = [tensor for layer in state.layers for tensor in tensors_in(vars(layer)) if tensor.ndim]
    assert 0 < sum(tensor.untyped_storage().nbytes() for tensor in held) <= state.nbytes


def test_the_enclave_refuses_to_crop_a_recurrence(pair):
    boundary, tokens = pair.stitched._stitch.boundary, Tokens(prompts().int().numpy(), None, None)
    width = 32 * getattr(pair.stock.config, "hc_mult", 1)
    _, state = boundary.step(tokens, "float32", width, None, keep=True)
    cropped = Past(state=state, rows=[0], length=4)
    if pair.family.startswith(("llama4", "gemma4")):
        assert len(boundary.step(tokens, "float32", width, cropped, keep=False)[0]) == 10 * 32 * 4
    else:
        with pytest.raises(semiopen.EnclaveError, match="cannot be cut back"):
            boundary.step(tokens, "float32", width, cropped, keep=False)
        with pytest.raises(semiopen.SealedError, match="bounds of packed sequences"):
            pair.stitched.base_model(prompts(), seq_idx=torch.zeros(1, 10, dtype=torch.int))


def test_the_first_release_is_told_that_it_is_too_old(pair):
    manifest = json.loads((pair.package / "semiopen.json").read_bytes())
    need = "per-layer-settings" if pair.family == "gemma4_text" else "other-state"
    assert (manifest["format_version"], manifest["needs"]) == (
        2,
        [need, *["streams"] * (pair.family == "deepseek_v4")],
    )


@pytest.mark.system
def test_an_indexer_pays_twice_for_no_long_prompt_unless_it_warns(vendor_home, tmp_path):
    pair = Pair("deepseek_v32 1", tmp_path)
    cache = DynamicCache(config=pair.stock.config)
    cache.activate_past_recording()
    with torch.no_grad():
        pair.stitched(prompts(1, 100), cache=cache)
        cache.crop(-2)
        pair.stitched(prompts(1, 1), cache=cache)
        assert pair.tokens_used() == 100 + 30 + 1
        cache.crop(-50)
        with pytest.warns(semiopen.SemiOpenWarning, match="counted, again"):
            pair.stitched(prompts(1, 1), cache=cache)
