"""`semiopen audit` as a process: its output, resuming, and several ranks."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from support import audit_ranks
from support.deployment import free_port
from support.paths import TESTS
from support.processes import SEMIOPEN, wait_until

pytestmark = pytest.mark.slow


def arguments(world, output, *more):
    usual = ["--data", world / "text.txt", "--length", 32, "--eval-tokens", 1024, "-o", output]
    usual += [] if "--train-from" in more else ["--train-from", "random"]
    return list(map(str, ["audit", world / "victim", *usual, *more]))


def curves(report):
    return [[point["loss"] for point in run["curve"]] for run in report["runs"]]


def invoke(*given):
    return CliRunner().invoke(main, arguments(*given))


def test_it_prints_a_table_and_writes_both_reports(world, tmp_path, new_home):
    options = ("--layers", 1, "--attack", "sem", "--queries", "2k")
    result = invoke(world, tmp_path, *options)
    report = json.loads((tmp_path / "audit.json").read_text())
    (run,) = report["runs"]
    assert (run["deployment"], run["attack"], run["query_tokens"]) == ("bottom:1", "sem", 1920)
    assert f"{run['ratio']:.1%}" in result.stdout
    assert report["verdict"][0] in result.stdout
    assert f"{run['ratio']:.0%}" in (tmp_path / "audit.html").read_text()
    assert not list(tmp_path.rglob("*.safetensors"))
    again = invoke(world, tmp_path, *options, "--json")
    assert json.loads(again.stdout)["runs"] == report["runs"]
    assert "training" in result.stderr
    assert "training" not in again.stderr
    other = invoke(world, tmp_path, *options, "--train-tokens", "1k", "--json")
    assert json.loads(other.stdout)["runs"][0]["train_tokens"] == 896


def test_it_goes_on_after_a_kill_to_the_same_result(world, tmp_path, new_home):
    options = ("--layers", 1, "--attack", "sem", "--queries", "16k", "--learning-rate", 0.01)
    process = subprocess.Popen([*SEMIOPEN, *arguments(world, tmp_path / "killed", *options)])

    def is_under_way():
        states = (tmp_path / "killed").glob("*/state-*[0-9a-f].safetensors")
        return any(b"exp_avg" in path.read_bytes() for path in states)

    try:
        wait_until(is_under_way, 120)
    finally:
        process.kill()
        process.wait()
    assert not (tmp_path / "killed/audit.json").exists()
    seen = []
    settings = {"layers": 1, "attacks": "sem", "queries": "16k", "learning_rate": 0.01}
    settings |= {
        "data": world / "text.txt",
        "length": 32,
        "eval_tokens": 1024,
        "train_from": "random",
    }
    resumed = semiopen.audit(
        world / "victim", tmp_path / "killed", progress=lambda *told: seen.append(told), **settings
    )
    assert min(done for step, done, _ in seen if "training" in step) > 0
    whole = semiopen.audit(world / "victim", tmp_path / "whole", **settings)
    assert curves(resumed.model_dump())[0] == pytest.approx(curves(whole.model_dump())[0], rel=1e-4)


def test_two_processes_give_the_result_of_one(world, tmp_path, new_home):
    options = ("--layers", 2, "--attack", "sem+ft", "--queries", 512, "--train-from", "table")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launched = subprocess.run(
        [*launcher, "-m", audit_ranks.__name__, *arguments(world, "unused", *options)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(TESTS)},
    )
    assert launched.returncode == 0, launched.stderr
    assert launched.stdout.count("A thief rebuilt") == 2
    one = json.loads(invoke(world, tmp_path / "one", *options, "--json").stdout)
    for mode, computed_on in (("ddp", "2 x cpu, in fp32"), ("fsdp", "2 x cpu, in fp32, with FSDP")):
        two = json.loads((tmp_path / mode / "audit.json").read_text())
        assert two["method"]["Computed on"] == computed_on
        assert curves(two)[0] == pytest.approx(curves(one)[0], rel=1e-3)
        assert two["runs"][0]["learning_rate"] == one["runs"][0]["learning_rate"]


def test_a_second_audit_in_the_same_folder_is_refused(audit):
    def start_another(step, *_):
        if "scoring" in step:
            audit(layers=1, attacks="skip")

    with pytest.raises(semiopen.SemiOpenError, match="Another audit"):
        audit(layers=1, attacks="skip", progress=start_another)


def test_a_base_model_that_was_not_tried_is_warned_of(audit, world, tmp_path):
    source = shutil.copytree(world / "victim", tmp_path / "tuned")
    (source / "README.md").write_text("---\nbase_model:\n- acme/Base\n---\n# Tuned\n")
    with pytest.warns(semiopen.SemiOpenWarning, match="names acme/Base"):
        assert "acme/Base" in audit(source, layers=1, attacks="skip").caveats[0]
    with pytest.warns(semiopen.SemiOpenWarning, match="names acme/Base"):
        semiopen.pack(source, tmp_path / "package", layers=1)
    tried = audit(source, layers=1, attacks="donor", donors=world / "base")
    assert "acme/Base" not in " ".join(tried.caveats)


def test_layers_that_shipped_open_count_as_known(audit, world, tmp_path):
    options = {"attacks": ["skip", "sem"], "queries": 0}
    shallow, deep = audit(layers=1, **options), audit(layers=3, **options)
    semiopen.pack(world / "victim", tmp_path / "package", layers=1)
    with pytest.warns(semiopen.SemiOpenWarning, match="packed at depth 1"):
        after = audit(layers=3, **options)
    assert after.deployments[0].known_layers == [1, 2]
    assert curves(after.model_dump()) == curves(shallow.model_dump()) != curves(deep.model_dump())
    assert audit(layers=3, ignore_packed=True, **options).runs == deep.runs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--layers", 5], "from 1 to 4"),
        (["--train-from", "scratch"], "no start 'scratch'"),
        (["--train-from", "donor"], "Add --donor"),
        (["--measure", "adr"], "needs a benchmark"),
        (["--measure", "gain"], "tuned from"),
        (["--deployment", "darknetz", "--attack", "table"], "only for the bottom layers"),
        (["--layers", 0], "at least 1"),
        (["--deployment", "top"], "no deployment 'top'"),
        (["--deployment", "layers:2-9"], "layers 0 to 3"),
        (["--deployment", "matrices:0.q"], "self_attn.q_proj"),
        (["--deployment", "sap-dp"], "sap-dp:N"),
        (["--deployment", "full", "--attack", "skip"], "no whole layers"),
        (["--attack", "guess"], "no attack 'guess'"),
        (["--attack", "donor"], "needs a donor"),
        (["--queries", "lots"], "500k"),
        (["--queries", "2B"], "at most 1B"),
        (["--max-recovery", 50], "such as 0.5"),
        (["--layers", 1, "--epsilon", 0.1], "only for the solid"),
        (["--eval", "nowhere.txt"], "nowhere.txt"),
    ],
)
def test_a_mistake_gets_its_cause(world, tmp_path, new_home, options, cause):
    result = invoke(world, tmp_path, *options)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert cause in result.stderr


def test_scoring_all_the_query_text_is_refused(audit, tmp_path):
    (tmp_path / "one.txt").write_text("the otter paints green lemons at dawn.")
    with pytest.raises(semiopen.DataError, match="none is left"):
        audit(layers=1, attacks="sem", data=tmp_path / "one.txt")


def test_its_files_never_go_into_a_package(audit, package_copy):
    with pytest.raises(semiopen.SemiOpenError, match="is in a package"):
        audit(output=package_copy / "audit", layers=1)


def test_a_file_left_by_a_kill_during_a_write_is_removed(world, small, tmp_path, new_home):
    (tmp_path / "work-v1").mkdir()
    for name in (".tmpA1b2C3", "run.partial.safetensors"):
        (tmp_path / "work-v1" / name).write_text("A near copy of the sealed layers")
    options = small | {"attacks": "donor", "donors": world / "victim", "layers": 1}
    semiopen.audit(world / "victim", tmp_path, **options)
    assert not any(b"near copy" in path.read_bytes() for path in tmp_path.glob("work-v1/*"))
