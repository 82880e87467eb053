"""The attacks, against answers worked out on the stock model."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks import models
from semiopen.vendor_sdk.audit.attacks.answers import Answers
from semiopen.vendor_sdk.audit.attacks.deployments import from_spec, read_spec
from semiopen.vendor_sdk.audit.results import CurvePoint
from semiopen.vendor_sdk.audit.running import runs
from semiopen.vendor_sdk.samples import default_samples
from semiopen.vendor_sdk.sources.checkpoint import find_model
from support.tiny import make_tokenizer, prompts, save_model
from support.victim import sentences

pytestmark = pytest.mark.slow

FIXED = {"learning_rate": 1e-2}


@pytest.fixture
def victim(world):
    with find_model(world / "victim", Hub()) as found, found.open() as checkpoint:
        victim = models.Victim(checkpoint, torch.device("cpu"))
        victim.hold()
        yield victim


@pytest.fixture
def sent(monkeypatch):
    """The rows that the victim is asked about, each time that it is."""
    rows, run = [], models.Victim.run

    def recording(self, ids, *args, **kwargs):
        rows.extend(map(tuple, ids.tolist()))
        return run(self, ids, *args, **kwargs)

    monkeypatch.setattr(models.Victim, "run", recording)
    return rows


def test_every_trained_attack_learns(audit):
    report = audit(layers=1, queries="6k")
    by_name = {run.attack: run for run in report.runs}
    assert list(by_name) == ["skip", "table", "sem", "sem+ft", "ft-closed", "ft-all"]
    for name in ("sem", "ft-closed", "ft-all"):
        run = by_name[name]
        assert run.curve[0].ratio < 0.3 < 0.45 < run.ratio, name
        assert run.ratio == max(point.ratio for point in run.curve)
        assert (run.query_tokens, run.train_tokens) == (5888, 2 * 5888)
        tried = {trial.learning_rate: trial.loss for trial in run.rates_tried}
        assert tried[run.learning_rate] == min(tried.values())
        assert min(tried) < run.learning_rate < max(tried)
    assert by_name["sem+ft"].curve[0].ratio == by_name["sem"].ratio
    assert f"{max(run.ratio for run in report.runs):.0%}" in report.verdict[0]


def test_a_zero_budget_recovers_nothing(audit, sent):
    report = audit(layers=2, deployments="full", queries=0, train_tokens="8k", train_from=())
    trained = [run for run in report.runs if run.attack != "skip"]
    assert len(trained) == 10
    for run in trained:
        assert (run.query_tokens, run.train_tokens, run.learning_rate) == (0, 0, None)
        assert run.ratio < 0.2
    assert not sent


def test_the_budget_caps_the_queries_and_each_is_answered_once(audit, sent, world):
    (run,) = audit(layers=1, attacks="sem", queries=2100, train_tokens="10k").runs
    assert len(sent) == run.query_tokens / 32
    assert 2100 - 4 * 32 < run.query_tokens <= 2100 < run.train_tokens <= 10_000


def test_text_that_is_scored_is_never_queried(audit, sent, world, tmp_path):
    scored = (world / "text.txt").read_text().split("\n")[:20]
    (tmp_path / "held.txt").write_text("\n".join(scored).upper())
    audit(
        layers=1,
        attacks="sem",
        queries="30k",
        train_tokens="30k",
        eval=tmp_path / "held.txt",
        length=128,
        **FIXED,
    )
    queried = "".join(make_tokenizer().batch_decode(sent))
    assert not any(line in queried for line in scored)
    assert sum(line in queried for line in (world / "text.txt").read_text().split("\n")) > 200


def test_free_attacks_score_as_the_stock_model_does(audit, world, tmp_path):
    text = " ".join(sentences(4, seed=9))
    (tmp_path / "held.txt").write_text(text)
    report = audit(
        layers=2, attacks="skip", donors=world / "base", eval=tmp_path / "held.txt", length=256
    )
    ids = torch.tensor([make_tokenizer().encode(text + "\n")])
    whole, skipped, filled, base = (
        AutoModelForCausalLM.from_pretrained(world / name) for name in ["victim"] * 3 + ["base"]
    )
    skipped.model.layers = skipped.model.layers[2:]
    filled.model.layers[0], filled.model.layers[1] = base.model.layers[:2]
    expected = whole(ids).logits[0, :-1].argmax(-1)
    for run, model in zip(report.runs, (skipped, filled), strict=True):
        output = model(ids, labels=ids, use_cache=False)
        predicted = output.logits[0, :-1].argmax(-1)
        right = (predicted == ids[0, 1:]).sum() / (expected == ids[0, 1:]).sum()
        assert run.ratio == pytest.approx(right.item())
        assert run.agreement == pytest.approx((predicted == expected).float().mean().item())
        assert run.perplexity == pytest.approx(math.exp(output.loss.item()), rel=1e-4)
    assert [(run.attack, run.query_tokens) for run in report.runs] == [("skip", 0), ("donor", 0)]


def test_a_donor_is_also_a_start(audit, world):
    donor, from_donor, from_random = audit(
        layers=2,
        attacks="sem",
        donors=world / "base",
        queries="1k",
        train_from=["random", "donor"],
        **FIXED,
    ).runs
    assert (from_donor.start, from_random.start) == ("base", "random")
    assert from_donor.curve[0].ratio == donor.ratio > from_random.ratio


def test_donors_of_one_name_are_kept_apart(audit, world, tmp_path):
    namesake = save_model(tmp_path / "base")
    good, poor = audit(layers=2, attacks="donor", donors=[world / "base", namesake]).runs
    assert good.start != poor.start
    assert good.ratio > 0.8 > poor.ratio


def test_a_donor_of_another_shape_is_refused(audit, tmp_path):
    other = save_model(tmp_path / "other", intermediate_size=64)
    with pytest.raises(semiopen.SourceError, match=r"other has no model\.layers\.0\.mlp"):
        audit(layers=1, donors=other)


@pytest.mark.parametrize(
    ("spec", "is_sealed"),
    [
        ("bottom:2", lambda name: ".0." in name or ".1." in name),
        ("darknetz", lambda name: ".3." in name),
        ("layers:0,2-3", lambda name: "layers" in name and ".1." not in name),
        ("sap-dp:1", lambda name: ".0." not in name and "embed" not in name),
        (
            "matrices:1.mlp.up_proj,2.self_attn.q_proj",
            lambda n: "1.mlp.up" in n or "2.self_attn.q" in n,
        ),
        ("full", lambda name: True),
    ],
)
def test_a_replica_starts_with_no_sealed_weight_and_learns(audit, victim, spec, is_sealed):
    place = from_spec(victim, read_spec(spec))
    replica = victim.replica(victim.random(place.unknown, seed=0))
    for name, parameter in replica.model.named_parameters():
        assert parameter.equal(victim.parameters[name]) != is_sealed(name), name
    (run,) = audit(deployments=spec, attacks="sem", queries="4k", **FIXED).runs
    assert run.attack == ("ft-all" if spec == "full" else "sem")
    assert run.curve[-1].loss < run.curve[0].loss
    assert run.agreement > run.curve[0].agreement


def test_training_never_changes_the_victim(audit, victim):
    before = {name: parameter.clone() for name, parameter in victim.parameters.items()}
    replica = victim.replica({}, trainable=before.keys())
    with torch.no_grad():
        for parameter in replica.model.parameters():
            parameter.add_(1)
    assert all(before[name].equal(parameter) for name, parameter in victim.parameters.items())


def test_answers_are_the_stock_models_with_sap_dps_noise_fixed_per_row(victim, world, tmp_path):
    ids = prompts(8, 32)
    stock = AutoModelForCausalLM.from_pretrained(world / "victim")(ids, output_hidden_states=True)
    answers, rows = Answers(victim, ids, tmp_path), list(range(8))
    entry, (output,) = answers.states(from_spec(victim, "layers:1-2"), rows)
    torch.testing.assert_close([entry, output], [stock.hidden_states[1], stock.hidden_states[3]])
    torch.testing.assert_close(answers.logits(from_spec(victim, "full"), rows)[1], stock.logits)
    noisy, again = (answers.logits(from_spec(victim, "sap-dp:1"), rows)[1] for _ in "12")
    answers.close()
    assert noisy.equal(again)
    noise = noisy - stock.logits
    # Laplace(0, b) has a mean size of b, and a variance of 2b^2.
    assert (noise.abs().mean().item(), noise.var().item()) == pytest.approx((0.5, 0.5), abs=0.02)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "opt", "qwen2"])
def test_other_families_can_be_attacked(audit, tmp_path, family):
    source = save_model(tmp_path / family, family)
    report = audit(
        source, layers=1, deployments="full", attacks=["sem", "ft-all"], queries=512, **FIXED
    )
    assert [(run.deployment, run.attack) for run in report.runs] == [
        ("bottom:1", "sem"),
        ("bottom:1", "ft-all"),
        ("full", "ft-all"),
    ]
    assert all(run.curve[0].loss != run.curve[-1].loss < 100 for run in report.runs)


def test_with_no_data_the_model_is_queried_with_its_own_samples(world, tmp_path, sent, new_home):
    report = semiopen.audit(
        world / "victim",
        tmp_path,
        layers=1,
        attacks="sem",
        train_from="random",
        queries="100k",
        train_tokens="100k",
        batch_size=16,
        **FIXED,
    )
    assert report.runs[0].agreement > report.runs[0].curve[0].agreement + 0.08
    queried = "".join(make_tokenizer().batch_decode(sent))
    own_words = ("noodles", "kettles", "juggles")
    assert not any(word in "".join(default_samples()) for word in own_words)
    assert sum(map(queried.count, own_words)) > 1


def test_benchmarks_give_adr_and_its_delta(audit, tmp_path):
    lines = [line.rpartition(" ") for line in sentences(30, seed=5)]
    items = [{"query": start, "choices": ["qzx.", end], "gold": 1} for start, _, end in lines]
    (tmp_path / "piqa.jsonl").write_text("\n".join(map(json.dumps, items)))
    report = audit(
        layers=1,
        deployments="full",
        attacks="ft-all",
        queries=256,
        seeds=2,
        eval=tmp_path / "piqa.jsonl",
        **FIXED,
    )
    run = report.runs[0]
    _, choice = run.benchmarks
    assert (choice.items, choice.chance, choice.victim) == (30, 0.5, 1.0)
    assert run.adr == choice.replica == next(iter(run.groups.values()))
    assert run.adr_corrected == pytest.approx(2 * choice.replica - 1)
    sealed, full = report.summaries
    assert sealed.delta_adr == pytest.approx(sealed.adr - full.adr)
    assert sealed.seeds == [20, 42]
    assert sealed.ratio == pytest.approx((report.runs[0].ratio + report.runs[1].ratio) / 2)
    assert report.runs[0].curve != report.runs[1].curve
    assert sealed.interval[0] <= min(r.ratio for r in report.runs[:2]) <= sealed.interval[1]


def test_the_papers_preset_keeps_its_rate_and_says_so(audit):
    with pytest.warns(semiopen.SemiOpenWarning, match="is for 26,000,000 query tokens"):
        report = audit(layers=1, attacks=["sem", "ft-closed"], preset="paper", queries="1k")
    assert [(run.learning_rate, run.train_tokens / run.query_tokens) for run in report.runs] == [
        (1.5e-4, 30),
        (2e-5, 5),
    ]
    assert any("not searched" in caveat for caveat in report.caveats)


@pytest.mark.parametrize(
    ("ratios", "losses", "expected"),
    [
        ((0.1, 0.5, 0.6, 0.6), (9, 3, 3, 3), True),
        ((0.0, 0.0, 0.0, 0.0), (9, 8, 7, 7), True),
        ((0.1, 0.6, 0.6, 0.605), (9, 3, 3, 2.99), False),
    ],
)
def test_a_curve_is_rising_if_its_second_half_gains(ratios, losses, expected):
    curve = [
        CurvePoint(
            train_tokens=tokens, query_tokens=0, ratio=ratio, agreement=0.0, loss=float(loss)
        )
        for tokens, ratio, loss in zip((0, 50, 75, 100), ratios, losses, strict=True)
    ]
    assert runs.is_rising(curve) == expected


def test_a_small_fall_in_loss_is_a_rise_where_the_whole_gain_is_small():
    shared = {"query_tokens": 0, "ratio": 1.0, "agreement": 1.0}
    curve = [CurvePoint(train_tokens=n, loss=2 - n / 1000, **shared) for n in (0, 5, 10)]
    assert [runs.is_rising(curve, whole) for whole in (None, 1.0, 0.05)] == [False, False, True]
