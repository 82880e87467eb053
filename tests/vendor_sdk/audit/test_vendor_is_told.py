"""The table beside SOLID, and the commands that repeat what the home knows."""

import json
import shlex
import warnings

import pytest
from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from support.deployment import SIMULATED

pytestmark = pytest.mark.slow


def invoke(*given):
    result = CliRunner().invoke(main, list(map(str, given)))
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def solid(world, new_home):
    return world / "victim", "--epsilon", 0.6, "--data", world / "text.txt"


def issue(package, path, tokens=10):
    terms = {"customer": "Acme", "expires": "1d", "tokens": tokens, **SIMULATED}
    return semiopen.Licensing().issue(package, path, **terms)


def test_select_shows_the_table_beside_dd(solid):
    found = json.loads(invoke("select", *solid, "--json").stdout)
    (ratio,) = found["table_ratio"]
    assert 0.5 < ratio == found["depths"][0]["table_ratio"]
    assert found["table_queries"] == 2 * (8 + 259)  # Two contexts, and every token after each.
    shown = invoke("select", *solid)
    assert f"{ratio:.1%}" in shown.stdout
    assert "pass" not in shown.stdout
    assert f"a thief keeps {ratio:.0%} of" in shown.stderr
    assert semiopen.list_packages().audits == []


def test_pack_tells_the_vendor_and_not_the_customer(solid, tmp_path):
    package = tmp_path / "a package"
    result = invoke("pack", *solid, "-o", package, "--json")
    ratio = json.loads(result.stdout)["table_ratio"]
    assert [ratio] == json.loads(invoke("select", *solid, "--json").stdout)["table_ratio"]
    assert semiopen.list_packages().audits == []
    chosen = semiopen.select(solid[0], epsilon=solid[2], data=solid[4])
    assert semiopen.inspect(package).selection == chosen != chosen.model_copy(update={"layers": 2})
    assert "table" not in invoke("inspect", package, "--json").stdout
    assert "lookup" not in (package / "README.md").read_text()
    assert "table" not in semiopen.inspect(package).model_dump_json()
    assert f"table rebuilt {ratio:.1%}" in invoke("list").stdout
    with pytest.warns(semiopen.SemiOpenWarning, match=f"table attack rebuilt {ratio:.1%}"):
        issue(package, tmp_path / "licence")

    _, *command = shlex.split(result.stderr.partition("run: ")[2].splitlines()[0])
    command[command.index("0.5")] = "0.99"
    invoke(*command, "--queries", 300, *solid[-2:], "--length", 32)
    assert semiopen.inspect(f"{package}-measured").audit.attacks == ["table"]
    again = invoke("pack", *solid, "-o", tmp_path / "again").stderr
    assert "--attack table" in again
    assert "--ignore-packed" not in again  # The first package may have shipped.


def test_an_earlier_audit_of_the_same_weights_is_repeated(audit, world, tmp_path):
    (run,) = audit(layers=2, attacks="donor", donors=world / "base").runs
    said = f"2 layers of these weights sealed, the donor attack rebuilt {run.ratio:.1%}"
    shallower = invoke("pack", world / "victim", "--layers", 1, "-o", tmp_path / "one")
    assert said in shallower.stderr
    assert "unaudited" not in shallower.stderr
    with pytest.warns(semiopen.SemiOpenWarning, match=said):
        issue(tmp_path / "one", tmp_path / "first")
    deeper = invoke("pack", world / "victim", "--layers", 3, "-o", tmp_path / "three")
    assert "unaudited at its depth" in deeper.stderr
    with pytest.warns(semiopen.SemiOpenWarning, match="seals 3, and that was not audited"):
        issue(tmp_path / "three", tmp_path / "second")
    assert f"donor rebuilt {run.ratio:.1%} at depth 2" in invoke("list").stdout

    other = semiopen.pack(world / "base", tmp_path / "other", layers=1)
    assert other.known_recovery is None
    with warnings.catch_warnings(action="error", category=semiopen.SemiOpenWarning):
        issue(other.output, tmp_path / "third")


def test_a_weaker_audit_neither_erases_nor_silences_a_stronger_one(audit, small, world, tmp_path):
    (strong,) = audit(layers=2, attacks="table").runs
    (weak,) = audit(layers=2, attacks="skip").runs
    assert weak.ratio < 0.5 < strong.ratio
    options = small | {"max_recovery": 0.5, "attacks": "skip"}
    with pytest.warns(semiopen.SemiOpenWarning, match=f"over your limit.*{strong.ratio:.1%}"):
        packed = semiopen.pack(world / "victim", tmp_path / "package", **options)
    assert packed.known_recovery.recovery == strong.ratio


def test_a_model_at_chance_gets_no_share(source):
    assert semiopen.select(source, epsilon=0.5).table_ratio == [None]
