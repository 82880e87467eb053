"""Each study, against the same figures got another way."""

import json

import pytest
import torch
from click.testing import CliRunner
from scipy import stats
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.cli import main
from semiopen.vendor_sdk.audit.report.summary import correlations
from support.tiny import make_tokenizer
from support.victim import sentences

pytestmark = pytest.mark.slow

QUICK = {"queries": "1k", "learning_rate": 1e-2}


@pytest.fixture
def study(world, small, tmp_path, new_home):
    def run(name, **options):
        return semiopen.study(name, world / "victim", tmp_path / name, **small | QUICK | options)

    return run


def column(report, name):
    return [row[report.study.columns.index(name)] for row in report.study.rows]


def ratios(report):
    return [run.ratio for run in report.runs]


def test_depth(study, audit):
    assert column(study("depth"), "ratio") == ratios(audit(layers=[1, 2], attacks="sem", **QUICK))


def test_window(study, audit):
    report = study("window", window=2)
    specs = ["layers:0-1", "layers:1-2", "layers:2-3"]
    expected = ratios(audit(deployments=specs, attacks="sem", **QUICK))
    assert (column(report, "first layer"), column(report, "ratio")) == ([0, 1, 2], expected)
    jump, layer = max((expected[n] - expected[n - 1], n) for n in (1, 2))
    assert report.study.statistics["transition_layer"] == (layer if jump >= 0.1 else None)


def test_epsilon(study, world):
    epsilons = [0.01, 0.6]
    chosen = [
        semiopen.select(world / "victim", epsilon=e, data=world / "text.txt") for e in epsilons
    ]
    assert column(study("epsilon", epsilons=epsilons), "layers") == [s.layers for s in chosen]
    assert chosen[1].layers == 1


def test_queries(study):
    report = study("queries", layers=1, queries=["4k", 0, 512])
    assert column(report, "query tokens") == [0, 512, 4000]
    none, few, many = column(report, "ratio")
    assert none < few < many


def test_dd_against_adr(study):
    report = study("dd")
    dd, adr = column(report, "DD"), column(report, "ADR")
    assert len(dd) == len(report.runs) == 5
    assert report.study.statistics["pearson"] == pytest.approx(stats.pearsonr(dd, adr).statistic)


def test_ties_share_their_rank():
    xs, ys = [1.0, 2.0, 2.0, 5.0, 9.0], [3.0, 3.0, 1.0, 0.5, 0.7]
    assert correlations(xs, ys)["spearman"] == pytest.approx(stats.spearmanr(xs, ys).statistic)
    assert correlations(xs, [1.0] * 5)["pearson"] is None


def test_amplification(world, tmp_path, new_home):
    text = " ".join(sentences(2, seed=3))
    (tmp_path / "held.txt").write_text(text)
    command = ["study", "amplification", world / "victim", "--eval", tmp_path / "held.txt"]
    result = CliRunner().invoke(main, [*map(str, command), "-o", str(tmp_path), "--json"])
    ids = torch.tensor([make_tokenizer().encode(text + "\n")])
    model = AutoModelForCausalLM.from_pretrained(world / "victim").requires_grad_(False)
    clean = model(ids, output_hidden_states=True).hidden_states
    generator = torch.Generator().manual_seed(20)
    for _, parameter in sorted(model.model.layers[0].named_parameters()):
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
    noisy = model(ids, output_hidden_states=True).hidden_states
    errors = [row[1] for row in json.loads(result.stdout)["study"]["rows"]]
    assert errors[:3] == pytest.approx(
        [(noisy[n] - clean[n]).norm().item() for n in (1, 2, 3)], rel=1e-3
    )


def test_tuning(study, tmp_path):
    (tmp_path / "new.txt").write_text("\n".join(sentences(120, seed=4)).upper())
    others = ["sap-dp:1", "full"]
    report = study("tuning", layers=[1, 3], deployments=others, data=tmp_path / "new.txt")
    shallow, deep, no_head, full = column(report, "gain kept")
    # The head learns nearly all of this text, so the two depths come out in either order.
    assert min(shallow, deep) > no_head + 0.05
    assert no_head > 0.2
    assert (shallow, deep, full) == (pytest.approx(1, abs=0.1), pytest.approx(1, abs=0.1), 0)
    assert report.study.statistics["open_loss"] < report.study.statistics["loss_before"] - 1


def test_an_option_of_another_study_is_refused(study):
    with pytest.raises(semiopen.SemiOpenError, match="window would do nothing"):
        study("depth", window=2)
