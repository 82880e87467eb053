import math
import shutil
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.marking import tracing
from support import leaks
from support.tiny import make_model
from support.training import logits

pytestmark = pytest.mark.slow


def names(result):
    return sorted(match.customer for match in result.matches)


def scrambled(weights, config):
    weights = leaks.values_rotated(leaks.shuffled(weights, config), config)
    return leaks.rescaled(leaks.turned(weights, config, leaks.rotation(128)), config)


DISGUISES = {
    "shuffled": leaks.shuffled,
    "rescaled": leaks.rescaled,
    "reordered stream": lambda w, config: leaks.turned(
        w, config, torch.eye(128)[torch.randperm(128)]
    ),
    "scrambled": scrambled,
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_a_disguise_that_keeps_the_function_hides_nothing(vendor, traced, disguise):
    def answer(weights):
        model = AutoModelForCausalLM.from_config(vendor.config, dtype=torch.float32)
        model.load_state_dict(weights)
        return logits(model)

    weights = vendor.weights("Bo")
    disguised = disguise(weights, vendor.config)
    torch.testing.assert_close(answer(disguised), answer(weights), atol=0.02, rtol=0)
    found = traced(disguised)
    assert (names(found), found.layers, found.descends) == (["Bo"], [1, 2, 3], True)
    # The root of the 516k carriers is 718. Rounding a rotated model to bf16 adds noise.
    assert found.matches[0].z > (200 if disguise is scrambled else 550)
    assert names(traced(disguise(vendor.weights(), vendor.config))) == []


def test_damage_leaves_the_mark(vendor, traced):
    weights = leaks.shuffled(vendor.weights("Cy"), vendor.config)
    assert names(traced(leaks.pruned(weights))) == ["Cy"]
    weights["model.layers.2.mlp.up_proj.weight"][::7, 3] = math.nan
    weights["model.layers.2.mlp.gate_proj.weight"][5] = math.inf
    assert names(traced(leaks.noised(weights, 0.2))) == ["Cy"]


def test_colluders_are_all_named_and_nobody_else(vendor, traced):
    four = ["Ada", "Bo", "Di", "Ed"]
    copies = [vendor.weights(name) for name in four]
    assert names(traced(leaks.mean_of(copies))) == four
    assert names(traced(leaks.against_the_majority(copies[:3]))) == four[:3]
    # One's clean layers must not drown another's noisy one.
    noisy = {n: w for n, w in leaks.noised(copies[1], 0.05).items() if ".3." in n}
    assert names(traced(copies[0] | noisy)) == ["Ada", "Bo"]


def test_a_few_renamed_fused_and_shortened_matrices_are_enough(vendor, traced):
    layer = {n.split(".")[-2]: w for n, w in vendor.weights("Di").items() if ".2." in n}
    fused = torch.cat([layer["v_proj"], layer["q_proj"], layer["k_proj"]])
    found = traced({"a": fused.T, "b.7": layer["down_proj"][:, ::2]})
    assert (names(found), found.layers) == (["Di"], [2])


def test_descent_is_told_apart_from_kinship(vendor, traced, tmp_path):
    plain = vendor.weights()
    found = traced(plain)
    assert (found.matches, found.descends, found.distance, found.customers) == ([], True, 0, 5)
    stranger = traced(make_model(seed=1, hidden_size=128, intermediate_size=320).state_dict())
    assert (stranger.matches, stranger.descends, stranger.layers) == ([], False, [])
    assert traced(make_model(seed=1).state_dict()).descends is False
    base = leaks.noised(plain, 0.05)
    torch.save(base, tmp_path / "base.bin")
    for parent, descends in ((plain, True), (base, False)):
        child = leaks.shuffled(leaks.noised(parent, 0.05), vendor.config)
        assert traced(child).descends is None
        found = traced(child, base=tmp_path / "base.bin")
        assert (found.matches, found.descends) == ([], descends)
    assert traced(base, base=tmp_path / "base.bin").descends is False
    assert traced(plain, base=tmp_path / "base.bin").descends is True
    # The vendor tuned nothing that is open, so the public base has these very weights.
    assert traced(plain, base=vendor.source).descends is None


@pytest.fixture
def add_marks(vendor, tmp_path, monkeypatch):
    """To a copy of the vendor's home. Each is an existing record with some fields changed."""

    def add_marks(*changes):
        monkeypatch.setenv("SEMIOPEN_HOME", str(shutil.copytree(vendor.home, tmp_path / "home")))
        record = next(iter(Home().keyring.catalog().marks.values()))
        marks = {f"{n:032x}": record.model_copy(update=each) for n, each in enumerate(changes)}
        Home().keyring.merge(StoreContents(catalog=Catalog(marks=marks)))

    return add_marks


def test_unused_keys_score_as_chance_does_and_the_bound_counts_them(
    vendor, traced, add_marks, monkeypatch
):
    add_marks(*({"customer": str(number)} for number in range(400)))
    scores, z = {}, tracing._Evidence.z
    monkeypatch.setattr(tracing._Evidence, "z", lambda self, p: scores.setdefault(p, z(self, p)))
    leak = leaks.noised(leaks.mean_of([vendor.weights("Ada"), vendor.weights("Bo")]), 0.04)
    found = traced({name: weight for name, weight in leak.items() if ".1.mlp" in name})
    assert (names(found), found.customers) == (["Ada", "Bo"], 405)
    for match in found.matches:
        assert math.log(match.false_match_bound) == pytest.approx(math.log(405) - match.z**2 / 2)
    rest = sorted(scores.values())[:-2]
    assert found.next_z == rest[-1]
    assert abs(statistics.mean(rest)) < 0.3
    assert 0.8 < statistics.stdev(rest) < 1.2


def test_a_match_needs_a_bound_below_one_in_a_billion():
    edge = math.sqrt(2 * math.log(100 / 1e-9))
    scores = dict(enumerate([edge + 0.01, edge - 0.01, -50, *[0] * 97]))
    matches, next_z = tracing._verdict(scores, {key: f"c{key}" for key in scores})
    assert ([match.customer for match in matches], next_z) == (["c0"], edge - 0.01)


def test_a_later_scheme_is_not_mistaken_for_no_mark(vendor, add_marks):
    add_marks({"scheme": 2})
    with pytest.raises(semiopen.NewerFormatError, match="Upgrade semiopen"):
        semiopen.trace(vendor.copies["Ada"], vendor.package)
