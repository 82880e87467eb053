"""What recovery is a share of, and the depth that an audit recommends."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.vendor_sdk.audit.report.summary import by_measure
from semiopen.vendor_sdk.audit.running.campaign import Campaign
from support.tiny import make_model, make_tokenizer
from support.victim import sentences

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tuned(world, tmp_path_factory):
    """The base, with its layers alone tuned to shout."""
    folder, tokenizer = tmp_path_factory.mktemp("tuned"), make_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(world / "base")
    optimizer = torch.optim.AdamW(model.model.layers.parameters(), 3e-3)
    stream = torch.tensor(tokenizer.encode("\n".join(sentences(200, seed=2)).upper()))
    for rows in stream[: 30 * 8 * 32].view(30, 8, 32):
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_gain_is_the_share_of_the_stock_models_improvement(audit, world, tuned, tmp_path):
    text = " ".join(sentences(4, seed=9)).upper()
    (tmp_path / "held.txt").write_text(text)
    options = {"attacks": "donor", "donors": world / "base", "eval": tmp_path / "held.txt"}
    report = audit(tuned, layers=[1, 4], measure="gain", length=256, **options)
    ids = torch.tensor([make_tokenizer().encode(text + "\n")])
    whole, filled, base = map(AutoModelForCausalLM.from_pretrained, (tuned, tuned, world / "base"))
    filled.model.layers[0] = base.model.layers[0]
    best, stolen, before = (model(ids, labels=ids).loss.item() for model in (whole, filled, base))
    one, every = report.runs
    assert 0.05 < one.recovery == pytest.approx((before - stolen) / (before - best), abs=1e-3)
    assert every.recovery == pytest.approx(0, abs=1e-3)
    assert "of the model's improvement over its base model" in report.verdict[0]


def test_no_improvement_is_said_and_packs_nothing(audit, small, world, tmp_path):
    options = {"attacks": "donor", "donors": world / "victim", "measure": "gain"}
    report = audit(layers=1, **options)
    assert report.runs[0].recovery is None
    assert "no improvement to measure" in report.verdict[0]
    with pytest.raises(semiopen.SemiOpenError, match="no improvement to measure"):
        semiopen.pack(world / "victim", tmp_path / "package", max_recovery=0.5, **small | options)
    assert not (tmp_path / "package").exists()


def test_adr_gates_on_the_score_above_chance(small, world, tmp_path, new_home):
    lines = [line.rpartition(" ") for line in sentences(40, seed=5)]
    items = [{"query": start, "choices": ["qzx.", end], "gold": 1} for start, _, end in lines]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    options = small | {"attacks": "table", "eval": tmp_path / "quiz.jsonl", "layers": 1}
    report = semiopen.audit(
        world / "victim", tmp_path / "out", measure="adr", max_recovery=0.5, **options
    )
    (run,) = report.runs
    assert run.recovery == pytest.approx(2 * run.benchmarks[1].replica - 1) != run.ratio
    assert report.verdict[0].startswith("Fail. ")
    assert "benchmark scores above chance" in report.verdict[0]
    known = semiopen.pack(world / "victim", tmp_path / "package", layers=1).known_recovery
    assert (known.measure, known.recovery) == ("adr", run.recovery)

    text, easy = run.benchmarks
    unlucky = easy.model_copy(update={"corrected": -5.0})
    both = run.model_copy(update={"benchmarks": [text, easy, unlucky]})
    assert by_measure(both, "adr").recovery == easy.corrected / 2


@pytest.fixture
def leaky_donor(world, tmp_path):
    """It gives away the bottom two layers, and nothing above them."""
    victim, donor = AutoModelForCausalLM.from_pretrained(world / "victim"), make_model(seed=1)
    donor.model.layers[0], donor.model.layers[1] = victim.model.layers[:2]
    donor.save_pretrained(tmp_path / "donor")
    return {"attacks": "donor", "donors": tmp_path / "donor", "max_recovery": 0.99}


def test_an_audit_that_fails_looks_for_a_depth_that_will_do(audit, leaky_donor, world, tmp_path):
    report = audit(epsilon=0.6, **leaky_donor)
    advice = report.recommendation
    assert (advice.passes, advice.judged, advice.layers) == (False, 1, 3)
    assert report.verdict[0].startswith("Fail. With 1 of 4 layers sealed, a thief rebuilt 100.0%")
    assert report.verdict[1].startswith("Seal 3 of the 4 layers.")
    stock = AutoModelForCausalLM.from_pretrained(world / "victim")
    layer = sum(parameter.numel() for parameter in stock.model.layers[0].parameters())
    whole = 4 * layer + stock.lm_head.weight.numel()
    shares = [depth.enclave_share for depth in advice.depths]
    assert shares == pytest.approx([depth * layer / whole for depth in (1, 2, 3)])
    page = (tmp_path / "out/audit.html").read_text()
    assert page.index("Fail") < page.index("Seal 3 of the 4") < page.index("<svg")


@pytest.mark.parametrize(
    ("layers", "opening"),
    [(3, ["Pass. With 3", "Seal 3"]), ([1, 2], ["Fail. With 2", "No depth that was tried"])],
)
def test_only_the_depths_that_were_named_are_judged(audit, leaky_donor, layers, opening):
    verdict = audit(layers=layers, **leaky_donor).verdict
    assert all(map(str.startswith, verdict, opening))


def test_the_table_rules_depths_out_before_any_training(small, world, tmp_path, new_home):
    with pytest.raises(semiopen.RecoveryError, match="No depth will do"):
        semiopen.pack(world / "victim", tmp_path / "package", max_recovery=0.2, **small)
    runs = json.loads((tmp_path / "package-audit/audit.json").read_text())["runs"]
    assert [(run["deployment"], run["attack"]) for run in runs] == [
        (f"bottom:{depth}", "table") for depth in (1, 2, 3, 4)
    ]


def test_other_deployments_stay_in_the_verdict_and_bottom_layers_get_the_table(audit):
    options = {"deployments": ["layers:0-1", "darknetz"], "attacks": ["skip", "table"]}
    report = audit(layers=2, max_recovery=0.5, **options)
    tables = {run.deployment: run.ratio for run in report.runs if run.attack == "table"}
    assert tables["layers:0-1"] == tables["bottom:2"]
    assert any("with darknetz sealed" in sentence for sentence in report.verdict)


def test_the_headline_names_the_depth_that_shipped(audit, world, tmp_path):
    semiopen.pack(world / "victim", tmp_path / "package", layers=1)
    verdict = audit(layers=3, attacks="table", max_recovery=0.5).verdict
    assert "packed at depth 1," in verdict[1]


def test_a_depth_is_recommended_where_solid_finds_none(audit, leaky_donor, monkeypatch):
    monkeypatch.setattr(Campaign, "solid", _no_depth)
    assert audit(**leaky_donor).recommendation.layers == 3


def _no_depth(campaign, _, solid=Campaign.solid):
    return solid(campaign, 0.6).model_copy(update={"layers": None})


def test_a_thief_who_was_held_back_leaves_a_caveat(audit):
    assert "text ran out" in " ".join(audit(layers=1, attacks="table", queries="10M").caveats)
    assert "not start from the table" in " ".join(audit(layers=1, attacks="sem").caveats)
