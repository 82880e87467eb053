"""`pack --max-recovery`, and what `inspect` and `license issue` make of its result."""

import json
import warnings
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.cli import main
from semiopen.vendor_sdk.audit.report import summary
from support.deployment import SIMULATED
from support.tiny import make_model
from support.victim import sentences

pytestmark = pytest.mark.slow

QUICK = {"attacks": ["skip", "sem"], "queries": "1k", "learning_rate": 1e-2}


@pytest.fixture
def small(small, tmp_path):
    """Less text, since `pack` also fine-tunes on it."""
    (tmp_path / "text.txt").write_text("\n".join(sentences(100, seed=1)))
    return small | {"data": tmp_path / "text.txt"}


@pytest.fixture
def pack(world, small, tmp_path, new_home):
    def run(output="package", **options):
        return semiopen.pack(world / "victim", tmp_path / output, **small | QUICK | options)

    return run


def test_it_seals_the_fewest_layers_that_stay_under_the_limit(pack, audit, world, tmp_path):
    donor = AutoModelForCausalLM.from_pretrained(world / "victim")
    stranger = make_model(seed=1)
    stranger.model.layers[0] = donor.model.layers[0]  # So it gives away just the bottom layer.
    stranger.save_pretrained(tmp_path / "donor")
    report = audit(layers=[1, 2], deployments="full", donors=tmp_path / "donor", **QUICK)
    best = [max(r.ratio for r in report.runs if r.deployment == d.name) for d in report.deployments]
    assert best[0] >= 1 > best[1]
    result = pack(max_recovery=(1 + best[1]) / 2, donors=tmp_path / "donor")
    found = semiopen.inspect(result.output).audit
    assert (result.layers, found.recovery, found.floor) == (2, best[1], best[2])
    assert [depth.layers for depth in found.depths] == [1, 2]
    assert (found.still_rising, found.query_budget) == (True, None)
    assert semiopen.verify(result.output).ok
    assert (tmp_path / "package-audit/audit.html").exists()
    shown = CliRunner().invoke(main, ["inspect", str(result.output)]).stdout
    assert f"rebuilt {best[1]:.1%}" in shown
    assert "had not levelled off" in shown
    assert "Attacks not tried: table, sem+ft" in shown
    assert "safe" not in shown.lower()
    assert "not been audited" not in (result.output / "README.md").read_text()
    audits = {each.deployment: each for each in semiopen.list_packages().audits}
    two = audits[report.deployments[1].name]
    assert (two.ratio, two.package_ids) == (best[1], [result.manifest.package_id])
    assert audits[report.deployments[0].name].package_ids == []
    with pytest.warns(semiopen.SemiOpenWarning, match="gave no query budget"):
        issue(result.output, tmp_path / "license", 10)


def test_it_starts_at_the_depth_of_an_earlier_version(pack, world, tmp_path):
    semiopen.pack(world / "base", tmp_path / "earlier", layers=3, name="victim")
    assert [depth.layers for depth in pack(max_recovery=0.99).manifest.audit.depths] == [3]


def issue(package, path, tokens):
    terms = {"customer": "Acme", "expires": "1d", "tokens": tokens, **SIMULATED}
    return semiopen.Licensing().issue(package, path, **terms)


def test_it_says_so_when_no_depth_will_do(world, tmp_path, new_home):
    command = ["pack", world / "victim", "-o", tmp_path / "package", "--max-recovery", 0.5]
    command += ["--donor", world / "base", "--data", world / "text.txt", "--queries", "1k"]
    result = CliRunner().invoke(main, list(map(str, command)))
    assert result.exit_code == 1
    assert "No depth will do" in result.stderr
    assert not (tmp_path / "package").exists()
    rows = json.loads((tmp_path / "package-audit/audit.json").read_text())["study"]["rows"]
    assert [row[0] for row in rows] == [1, 2, 3, 4]
    assert all(row[1] > 0.5 for row in rows)


def test_allowances_of_all_customers_count_toward_the_budget(pack, tmp_path, monkeypatch):
    # On so little held-out text, noise would decide whether the curve has levelled off.
    monkeypatch.setattr("semiopen.vendor_sdk.audit.running.runs.is_rising", lambda *_: False)
    package = pack(
        max_recovery=0.9,
        layers=3,
        queries=128,
        train_tokens="4k",
        attacks="sem",
        learning_rate=None,
    ).output
    assert semiopen.inspect(package).audit.query_budget == 128
    with warnings.catch_warnings():
        warnings.simplefilter("error", semiopen.SemiOpenWarning)
        first = issue(package, tmp_path / "first", 100)
    with pytest.warns(semiopen.SemiOpenWarning, match="allow 130 tokens in all.* up to 128"):
        issue(package, tmp_path / "second", 30)
    with pytest.warns(semiopen.SemiOpenWarning, match="allow 135 tokens"):
        semiopen.Licensing().renew(first.terms.license_id, add_tokens=5)


def run(queries, ratio, rising=False, margin=0, searched=True, last_loss=1):
    sizes = {"queries": queries, "query_tokens": queries, "train_tokens": queries}
    curve = [SimpleNamespace(loss=loss) for loss in (9, last_loss)]
    how = {"attack": "sem", "start": "random", "rates_tried": [1] * searched, "curve": curve}
    interval = ratio and [ratio - margin, ratio + margin]
    found = {"recovery": ratio, "recovery_interval": interval, "still_rising": rising}
    return SimpleNamespace(**sizes, **how, **found)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([run(0, 0.1), run(10, 0.2), run(20, 0.5), run(30, 0.6)], 20),
        ([run(10, 0.2), run(20, 0.3, rising=True)], 10),
        ([run(10, 0.2), run(10, 0.3, rising=True)], None),
        ([run(0, 0.9), run(10, 0.2)], None),
        ([run(10, 0.6), run(20, 0.2)], None),
        ([run(0, 0.1)], None),
        ([run(10, None)], None),
        ([run(10, 0.49, margin=0.05)], None),
        ([run(10, 0.1, searched=False)], None),
        ([run(10, 0.1, last_loss=9)], None),
    ],
)
def test_a_budget_needs_every_attack_under_the_limit_and_level(runs, expected):
    assert summary.query_budget(runs, 0.5) == expected


@pytest.mark.parametrize("options", [{"epsilon": 0.1, "max_recovery": 0.5}, {"layers": 1}])
def test_options_that_would_do_nothing_are_refused(pack, options):
    with pytest.raises(semiopen.SemiOpenError, match="would do nothing"):
        pack(**options)


@pytest.mark.parametrize("options", [{}, {"layers": 1}, {"max_recovery": 0.5}])
def test_a_misspelt_keyword_is_a_type_error_in_every_way_of_packing(pack, options):
    with pytest.raises(TypeError, match="unexpected keyword argument 'querys'"):
        pack(querys=8, **options)


def test_a_depth_is_one_deployment_whether_given_by_number_or_by_name(audit):
    report = audit(layers=[1, 1], deployments="bottom:1", attacks="skip")
    assert [run.deployment for run in report.runs] == ["bottom:1"]
    assert [each.deployment for each in semiopen.list_packages().audits] == ["bottom:1"]
    with pytest.raises(semiopen.SemiOpenError, match="whole"):
        audit(layers=1.5)
