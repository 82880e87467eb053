import math
import random
from statistics import mean

import pytest
import torch

import semiopen
from semiopen.runtime.architecture.skeleton import Skeleton
from semiopen.vendor_sdk.solid import scoring
from semiopen.vendor_sdk.solid.stopping import ERROR_RATE, looks, sign_is_settled
from support.plain_solid import dd_by_seed, in_scoring_order
from support.tiny import FAMILIES, make_model, make_tokenizer, save_model

pytestmark = pytest.mark.slow

WORDS = ["river", "stone", "light", "paper", "green", "under", "seven", "music"]


def sentences(count):
    generator = random.Random(3)
    return [f"{n} " + " ".join(generator.choices(WORDS, k=3 + n % 5)) for n in range(count)]


def write(path, texts):
    path.write_text("\n".join(texts))
    return path


@pytest.fixture(scope="module")
def texts():
    return sentences(120)


@pytest.fixture(scope="module")
def data(texts, tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "samples.txt", texts)


@pytest.fixture(scope="module")
def trained(texts, tmp_path_factory):
    """A model that has learnt enough for every depth to stay short of a random model's loss."""
    folder = tmp_path_factory.mktemp("trained")
    model, tokenizer = make_model(), make_tokenizer()
    batch = tokenizer(texts[:48], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    # A loud embedding still carries each token through random layers.
    model.get_input_embeddings().weight.data *= 15
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(trained, texts):
    """DD at depths 1 to 3, and of the whole model."""
    return [mean(dd_by_seed(trained, texts, depth)) for depth in (1, 2, 3, None)]


def plain_choice(plain, epsilon):
    return next((n for n, dd in enumerate(plain[:-1], 1) if dd >= (1 - epsilon) * plain[-1]), None)


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_dd_matches_the_plain_implementation(family, tmp_path):
    source, texts = save_model(tmp_path / "source", family), sentences(6)
    result = semiopen.select(source, data=write(tmp_path / "data.txt", texts), exact=True)
    assert result.dd_full_by_seed == pytest.approx(dd_by_seed(source, texts, None), abs=1e-4)
    assert result.depths[0].dd_by_seed == pytest.approx(dd_by_seed(source, texts, 1), abs=1e-4)


@pytest.mark.parametrize("tight_memory", [False, True])
def test_every_depth_matches_whether_or_not_prefixes_are_kept(
    trained, data, plain, tight_memory, monkeypatch
):
    if tight_memory:
        monkeypatch.setattr(scoring, "_KEPT_PREFIX_BYTES", 300_000)
        monkeypatch.setattr(scoring, "_BLOCK_BYTES", 200_000)
    result = semiopen.select(trained, data=data, epsilon=0, exact=True)
    assert result.layers is plain_choice(plain, 0) is None
    assert [*result.dd, result.dd_full] == pytest.approx(plain, abs=1e-4)
    assert (result.samples_read, result.samples_used) == (120, 120)


def test_both_modes_choose_the_plain_depth_on_either_side_of_each_threshold(trained, data, plain):
    chosen = set()
    for dd in plain[:-1]:
        for epsilon in (1 - dd / plain[-1] + shift for shift in (-0.002, 0.002)):
            expected = plain_choice(plain, epsilon)
            chosen.add(expected)
            for exact in (False, True):
                assert (
                    semiopen.select(trained, data=data, epsilon=epsilon, exact=exact).layers
                    == expected
                )
    assert len(chosen) >= 3


def test_a_clear_case_stops_early_with_the_plain_figures_for_those_samples(trained, data, texts):
    result = semiopen.select(trained, data=data, epsilon=0.9)
    assert (result.layers, result.samples_read, result.samples_used) == (1, 120, 32)
    expected = dd_by_seed(trained, in_scoring_order(texts)[:32], 1)
    assert result.depths[0].dd_by_seed == pytest.approx(expected, abs=1e-4)


def test_a_depth_that_is_unsettled_at_the_cap_is_not_chosen(trained, data, texts):
    scored = in_scoring_order(texts)[:40]
    dd, full = (mean(dd_by_seed(trained, scored, depth)) for depth in (1, None))
    result = semiopen.select(trained, data=data, epsilon=1 - dd / full + 1e-4, max_samples=40)
    first = result.depths[0]
    assert first.dd > first.threshold
    assert (first.verdict, first.samples) == ("unsettled", 40)
    assert result.layers != 1


def test_the_same_samples_in_any_order_give_the_same_answer(trained, data, texts, tmp_path):
    torch.manual_seed(1)
    first = semiopen.select(trained, data=data, epsilon=0.2)
    torch.manual_seed(2)
    state = torch.get_rng_state()
    assert (
        semiopen.select(trained, data=write(tmp_path / "r.txt", texts[::-1]), epsilon=0.2) == first
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_at_most_one_layer_is_ever_in_memory(trained, data, monkeypatch):
    resident = []
    put = Skeleton.put

    def counting_put(self, tensors):
        filled = put(self, tensors)
        layers = self.stack.layers
        resident.append(sum(any(not p.is_meta for p in layer.parameters()) for layer in layers))
        return filled

    monkeypatch.setattr(Skeleton, "put", counting_put)
    semiopen.select(trained, data=data, epsilon=0)
    assert max(resident) == 1


def test_pack_writes_nothing_when_no_depth_qualifies(trained, data, plain, tmp_path, new_home):
    with pytest.raises(semiopen.NoDepthError) as raised:
        semiopen.pack(trained, tmp_path / "out", data=data, epsilon=0, exact=True)
    needed = [math.ceil((1 - dd / plain[-1]) * 1000) / 1000 for dd in plain[:-1]]
    assert ", ".join(f"{n}: {e:.3f}" for n, e in enumerate(needed, 1)) in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert not semiopen.KeyStore().catalog().roots

    result = semiopen.pack(trained, tmp_path / "out", data=data, epsilon=min(needed), exact=True)
    assert result.layers == plain_choice(plain, min(needed))
    assert semiopen.inspect(result.output).selection.epsilon == min(needed)


def test_small_models_and_cut_samples_draw_warnings(source, tmp_path):
    with pytest.warns(semiopen.SemiOpenWarning) as caught:
        semiopen.select(source, data=write(tmp_path / "d.txt", ["a b" * 200, "short"]), epsilon=0.5)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "under 1B parameters" in messages
    assert "1 of 2 samples are cut to their first 256 tokens" in messages


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 1}, "epsilon must be"),
        ({"epsilon": -0.1}, "epsilon must be"),
        ({"epsilon": math.nan}, "epsilon must be"),
        ({"max_samples": 0}, "max_samples"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_bad_settings_are_named(source, options, cause):
    with pytest.raises(semiopen.SemiOpenError, match=cause):
        semiopen.select(source, **options)


@pytest.mark.parametrize("length_spread", [0, 0.8])
def test_repeated_looks_seldom_settle_a_tie(length_spread):
    """With no true difference, and with sample lengths as skewed as real text's."""
    generator = random.Random(0)
    trials, wrong, naive = 2000, 0, 0
    for _ in range(trials):
        margins = [
            generator.gauss(0, 1) * generator.lognormvariate(0, length_spread) for _ in range(512)
        ]
        prefixes = [margins[:count] for count in looks(512)]
        wrong += any(sign_is_settled(prefix, 1) for prefix in prefixes)
        naive += any(abs(sum(p)) > 2.81 * math.hypot(*p) for p in prefixes)
    # A fixed-size test at the same level, repeated at each look, does break the bound.
    assert wrong / trials <= ERROR_RATE / 2 < naive / trials
