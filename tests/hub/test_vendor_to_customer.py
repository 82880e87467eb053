import json
import os
import subprocess
import sys

from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from support.deployment import deployed
from support.processes import cli
from support.tiny import generated, prompts

REPO = "acme/tiny"


def test_a_pushed_package_gives_a_licensed_customer_the_stock_tokens(
    hub, source, stock, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(hub.token + "\n")
    with deployed(tmp_path, source) as deployment:
        pushed = cli(
            *("push", deployment.package, REPO, "--endpoint", hub.url, "--tag", "v1", "--json"),
            *("--token-file", tmp_path / "token"),
            home=deployment.builder_home,
        )
        assert json.loads(pushed.stdout)["commit"] == hub.repos[REPO].tags["v1"]
        assert hub.token not in pushed.stdout + pushed.stderr
        _, license = deployment.issue()
        deployment.start_broker()
        monkeypatch.setenv("HF_TOKEN", hub.reader_token)
        with deployment.as_customer():
            model = semiopen.SemiOpenModel.from_pretrained(
                REPO, license=license, revision="v1", endpoint=hub.url
            )
            assert generated(model, prompts(2)) == generated(stock, prompts(2))


def test_push_falls_back_from_xet_to_lfs_and_imports_no_torch(hub, package, monkeypatch, tmp_path):
    assert "HF_HUB_DISABLE_XET" not in os.environ
    monkeypatch.setenv("HF_TOKEN", hub.token)
    script = (
        "import sys, semiopen, huggingface_hub.constants as constants\n"
        "result = semiopen.push(sys.argv[1], sys.argv[2], endpoint=sys.argv[3])\n"
        "print(result.commit, 'torch' in sys.modules, constants.HF_HUB_DISABLE_XET)"
    )
    command = [sys.executable, "-P", "-c", script, package, REPO, hub.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [hub.repos[REPO].branches["main"], "False", "False"]
    routes = [request.route for request in hub.requests]
    assert "xet" in routes[: routes.index("batch")]
    assert "xet" not in routes[routes.index("batch") :]
    written = [path.read_bytes() for path in (tmp_path / "hf-home").rglob("*") if path.is_file()]
    assert not any(hub.token.encode() in data for data in [result.stderr.encode(), *written])


def test_inspect_verify_and_run_take_an_endpoint(hub, package, model, monkeypatch):
    def output(command, *arguments):
        result = CliRunner().invoke(main, [command, REPO, *arguments, "--endpoint", hub.url])
        assert result.exit_code == 0, result.output
        return result.stdout

    hub.seed(REPO, package, private=True)
    monkeypatch.setenv("HF_TOKEN", hub.reader_token)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    assert json.loads(output("inspect", "--json"))["layers"] == 2
    assert json.loads(output("verify", "--json"))["ok"]
    assert output("run", "Hello", "--max-new-tokens", "4", "--temperature", "0").strip()
