import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from transformers.utils.hub import hf_api

import semiopen
from semiopen.cli import main
from support.deployment import deployed
from support.processes import cli
from support.tiny import generated, prompts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub_client")]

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


def test_a_models_own_push_to_hub_goes_only_to_a_private_repo(hub, model, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api(), "endpoint", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.utils._detect_agent._registry", {})
    model.push_to_hub("acme/new", token=hub.token)
    assert hub.repos["acme/new"].private
    assert semiopen.verify("acme/new", token=hub.token).ok

    hub.seed("acme/public", {})
    hub.honours_visibility = False
    for repo in ("acme/public", "acme/ignored"):
        with pytest.raises(semiopen.SemiOpenError, match="is not private"):
            model.push_to_hub(repo, token=hub.token, private=True)
        assert "sealed.safetensors" not in hub.repos[repo].files()
    model.push_to_hub("acme/public", token=hub.token, private=False)
    assert "sealed.safetensors" in hub.repos["acme/public"].files()
