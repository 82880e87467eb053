"""All that a release stored, and the enclave that it shipped, must work with this code."""

import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel

import semiopen
from semiopen import SemiOpenModel
from semiopen.formats.errors import StateGoneError
from semiopen.formats.home import home_folder
from semiopen.formats.licensing.license import read_license
from semiopen.formats.wire.connection_file import ConnectionFile
from semiopen.vendor_sdk.ledger.ledger import Ledger
from support.deployment import Server, free_port
from support.engines import pack_for
from support.paths import TESTS
from support.processes import wait_until
from support.ragged import following
from support.tiny import generated, left_padded, prompts
from support.training import Counting

RELEASES = sorted(TESTS.glob("vectors/release-*"))


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """Works in a copy, with the modes that git does not keep."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SEMIOPEN_HOME", str(folder / "home"))


def assert_is_as_the_stock_model_was(model, name):
    with torch.no_grad():
        found = model.eval()(input_ids=prompts(), use_cache=False).logits[0, -1, :16]
    expected = json.loads(Path("expected.json").read_text())[name]
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=0)


def usage(home=None):
    licenses = semiopen.Licensing(home).licenses()
    return [(each.terms.customer, each.spent, each.revoked_at is not None) for each in licenses]


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_the_package_runs_on_either_engine(engine, monkeypatch, request):
    monkeypatch.setenv("SEMIOPEN_ENGINE", engine)
    serve = ("enclave", "serve", "package", "--connection-file", "new.json")
    enclave = Server(Path.cwd(), "home", (*serve, "--listen", "127.0.0.1:0"))
    request.addfinalizer(enclave.kill)
    enclave.ready()
    assert semiopen.enclave_status("new.json").engine == engine
    model = SemiOpenModel.from_pretrained("package", enclave="new.json")
    assert_is_as_the_stock_model_was(model, "package")


def test_what_a_customer_saved_loads():
    cached = SemiOpenModel.from_pretrained(
        "package", output_cache="1MB", output_cache_dir="outputs"
    )
    sent = Counting(cached)
    assert_is_as_the_stock_model_was(cached, "package")
    assert sent.calls == 0
    assert_is_as_the_stock_model_was(SemiOpenModel.from_pretrained("tuned"), "tuned")
    adapted = PeftModel.from_pretrained(SemiOpenModel.from_pretrained("package"), "adapter")
    assert_is_as_the_stock_model_was(adapted, "adapter")


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_saved_cache_continues(kind):
    cache = torch.load(f"{kind}-cache.pt", weights_only=False)
    model = SemiOpenModel.from_pretrained("package")
    found = model(prompts()[:, 9:], cache=cache).logits[0, -1, :16]
    expected = json.loads(Path("expected.json").read_text())["package"]
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=0)


def test_the_adapter_still_knows_its_package(source):
    other = semiopen.pack(source, "other", layers=1).output
    with pytest.raises(semiopen.WrongPackageError, match="sample v1"):
        PeftModel.from_pretrained(SemiOpenModel.from_pretrained(other), "adapter")


def test_the_vendor_can_go_on_from_the_backup(tmp_path, monkeypatch):
    before = semiopen.list_packages()
    ((retired, in_use),) = [package.seals for package in before.packages]
    assert retired.retired_at
    assert (in_use.rekeyed_from, in_use.pushes[0].revision) == (retired.seal_id, "v1")
    assert before.audits[0].package_ids == [before.packages[0].package_id]
    found = Ledger(home_folder()).attack_results()
    assert [each.recovery for each in found] == [each.ratio for each in before.audits]
    assert usage() == [("Acme", 10, False), ("Bolt", 0, True)]

    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "clean"))
    store = semiopen.KeyStore(passphrase_file="passphrase.txt")
    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored: 2"):
        store.restore("keys.backup")
    store.unprotect()
    assert semiopen.list_packages() == before
    assert store.public_key() == Path("vendor.pem").read_text()
    semiopen.reseal("tuned", semiopen.rekey("package").output)
    tuned = SemiOpenModel.from_pretrained("tuned", allow_derived=True)
    assert_is_as_the_stock_model_was(tuned, "tuned")
    semiopen.Licensing().issue(
        "package-rekeyed", "next.json", like="license.json", disclose_weights=True
    )
    assert usage()[2] == ("Acme", 0, False)


def test_the_other_files_are_read(tmp_path):
    assert semiopen.verify("package", vendor_key="vendor.pem").ok
    assert semiopen.Licensing(tmp_path / "broker").import_keys("export.json") == 2
    assert usage(tmp_path / "broker") == usage()
    assert semiopen.Licensing().settle("statement.json") == 90
    assert semiopen.Licensing().grant("request.json", "again.json").tokens == 100
    assert Path("again.json").read_bytes() == Path("answer.json").read_bytes()
    policy = read_license("hardware-license.json").terms.hardware
    assert (policy.measurements, policy.tcb_floors["Milan"]["snp"]) == (["ab" * 48], 24)
    connection = ConnectionFile.parse(Path("enclave.json").read_bytes(), "It")
    assert connection.seal_id == semiopen.inspect("package").seal_id
    report = semiopen.AuditReport.parse(Path("audit/audit.json").read_bytes(), "It")
    assert report.summaries[0].ratio == semiopen.list_packages().audits[0].ratio


@contextlib.contextmanager
def released_enclave(package, licence):
    """With this code's broker. It writes new.json."""
    with tarfile.open("enclave.tar.xz") as bundle:
        bundle.extractall(filter="data")
    port = free_port()
    with contextlib.ExitStack() as stack:
        broker = Server(Path.cwd(), "home", ("broker", "serve", "--port", port, "--no-download"))
        stack.callback(broker.kill)
        broker.ready()
        enclave = subprocess.Popen(
            [
                *(sys.executable, "-I", "-B", "semiopen-enclave/app", package),
                *("--license", licence, "--broker", f"http://127.0.0.1:{port}"),
                *("--listen", "127.0.0.1:0", "--connection-file", "new.json"),
            ]
        )
        stack.callback(enclave.kill)
        wait_until(lambda: Path("new.json").exists() or enclave.poll() is not None)
        yield
        enclave.terminate()
        assert enclave.wait(60) == 0


def test_the_released_enclave_works_with_this_broker_and_client(tmp_path, monkeypatch):
    with released_enclave("package", "license.json"):
        monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "customer"))
        model = SemiOpenModel.from_pretrained("package", enclave="new.json")
        assert_is_as_the_stock_model_was(model, "package")
    assert usage("home")[0] == ("Acme", 20, False)


def test_the_released_enclave_runs_a_graph_that_is_packed_now(source, stock):
    pack_for("onnx", source, "now")
    semiopen.Licensing().issue("now", "now.json", like="license.json", disclose_weights=True)
    with released_enclave("now", "now.json"):
        model = SemiOpenModel.from_pretrained("now", enclave="new.json")
        assert generated(model, left_padded()) == generated(stock, left_padded())
        client, texts = model._stitch.boundary, prompts(2)
        sequences = [following(texts[0]), following([5], "ab" * 16, 1), following(texts[1])]
        first, gone, second = client.continue_each(sequences, "float32", 32)
        assert (client._connection.protocol, type(gone)) == (1, StateGoneError)
        found = torch.frombuffer(bytearray(first.output) + second.output, dtype=torch.float32)
        expected = stock(texts, output_hidden_states=True).hidden_states[2].flatten()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
