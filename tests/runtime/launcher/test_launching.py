"""The launcher and the guest's service, talking as real processes. test_boots.py boots them."""

import itertools
import json
import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from semiopen.runtime.launcher import probing
from support.deployment import deployed, free_port
from support.processes import cli, is_running, wait_until
from support.tiny import generated, prompts
from support.vms import made_up_host, made_up_image, stand_in

pytestmark = pytest.mark.slow

_numbers = itertools.count()


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source) as site:
        site.root = semiopen.inspect(site.package).root
        site.image = made_up_image(site.folder / "image", site.root.fingerprint)
        site.issue()
        site.start_broker()
        yield site


def heed_the_terminal():
    """Tests that run in the background, or under nohup, would pass on that these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def launch(site, license, *options, before="", file=None):
    folder = site.folder / f"vm-{next(_numbers)}"
    qemu, file = stand_in(folder, site.root, before), file or folder / "enclave.json"
    server = site.start(
        site.customer_home,
        *("enclave", "launch", site.image, site.package, "--license", license, "--emulate"),
        *("--qemu", qemu, "--connection-file", file, "--listen", "127.0.0.1:0", *options),
        preexec_fn=heed_the_terminal,
    )
    server.file, server.vm = file, lambda: int((folder / "pid").read_text())
    return server


def test_a_restart_keeps_the_token_and_each_stop_hands_back_what_is_left(site, stock):
    license_id, license = site.issue()
    port, metrics = free_port(), f"127.0.0.1:{free_port()}"
    first = launch(site, license, "--listen", f"127.0.0.1:{port}", "--metrics", metrics).ready()
    model = site.load(enclave=first.file)
    assert generated(model, prompts()) == generated(stock, prompts())
    with urllib.request.urlopen(f"http://{metrics}/health") as health:
        assert health.status == 200
    assert not list(first.file.parent.glob(".semiopen-*"))  # The disk holds the licence.
    assert first.file.stat().st_mode & 0o777 == 0o600
    first.process.send_signal(signal.SIGINT)
    assert first.wait() == 0
    assert site.state(license_id).spent == 21
    assert "Lease 1" in first.file.with_name("enclave.log").read_text()

    second = launch(site, license, "--listen", f"127.0.0.1:{port}", "--json", file=first.file)
    second.await_log(rf'{{"ready": true, .*"addresses": \["127.0.0.1:{port}"\]')
    assert generated(model, prompts()) == generated(stock, prompts())
    second.process.send_signal(signal.SIGHUP)
    assert second.wait() == 0
    assert site.state(license_id).spent == 42


@pytest.mark.filterwarnings("ignore:The enclave's lease")
def test_the_launcher_fails_over_waits_out_a_restart_and_keeps_a_statement(site, stock):
    def start_broker():
        return site.start(site.broker_home, "broker", "serve", "--port", ports[1]).ready()

    ports = free_port(), free_port()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    license_id, license = site.issue(broker=urls, lease_tokens=15)
    broker = start_broker()
    first = launch(site, license).ready()
    model = site.load(enclave=first.file)
    broker.kill()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(generated, model, prompts())
        first.await_log("was not renewed")
        time.sleep(1.5)  # For several attempts to fail.
        broker = start_broker()
        assert call.result() == generated(stock, prompts())
    broker.kill()
    assert first.stop() == 0
    assert site.state(license_id).spent > 21
    assert launch(site, license, "--broker", site.url).ready().stop() == 0
    assert site.state(license_id).spent == 21


def test_a_stop_while_an_air_gaps_answer_is_awaited_leaves_a_statement(site):
    server = launch(site, site.issue(broker=None)[1])
    exchange = server.file.with_name("exchange")
    wait_until((exchange / "request.json").exists)
    assert server.stop() == 0
    assert [path.name[:9] for path in exchange.glob("*.json")] == ["statement"]
    assert not server.file.exists()


def test_the_vendors_refusal_and_a_missing_broker_reach_the_operator(site):
    license_id, license = site.issue()
    unreachable = launch(site, license, "--broker", f"http://127.0.0.1:{free_port()}")
    site.ledger.revoke(license_id)
    refused = launch(site, license)
    assert (unreachable.wait(), refused.wait()) == (1, 1)
    assert "Error: The broker at" in unreachable.log
    assert "revoked" in refused.log.partition("Error:")[2]


def test_neither_outlives_the_other(site):
    license = site.issue()[1]
    one, other = launch(site, license), launch(site, license)
    one.ready().kill()
    wait_until(lambda: not is_running(one.vm()))
    os.kill(other.ready().vm(), signal.SIGKILL)
    assert other.wait() == 1
    assert "QEMU ended with status -9" in other.log


def test_a_script_given_as_qemu_leaves_no_child_behind(site, tmp_path):
    script, pid = tmp_path / "qemu", tmp_path / "pid"
    script.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo QEMU emulator version 7.2 && exit\n'
        f"sleep 600 & echo $! > {pid}; wait\n"
    )
    script.chmod(0o755)
    found = semiopen.probe_image(
        site.image, output=tmp_path, emulate=True, qemu=script, boot_seconds=3
    )
    assert "did not start" in found.findings[-1].message
    wait_until(lambda: not is_running(int(pid.read_text())))


def test_a_fault_of_the_launchers_own_still_returns_the_lease(site):
    license_id, license = site.issue()
    file = site.new_path("enclave")
    server = launch(site, license, file=file, before=f"import os; os.mkdir({str(file)!r})")
    assert server.wait() == 1
    assert "Lease 1" in server.log
    assert site.state(license_id).spent == 0


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("", "did not start within 3 seconds. It said nothing."),
        ("print('\\x1b[2JNo\\x07 room'); sys.exit()", "It last said: No\ufffd room"),
        ("channel.sendall(b'{}\\n')", "not in the semiopen.guest-message format"),
        ("channel.sendall(bytes(512 << 10))", "is over 524,288 bytes"),
    ],
)
def test_a_vm_that_misbehaves_is_ended_with_a_diagnosis(site, before, cause):
    patience = 600 if before else 3
    before += "\nimport time; time.sleep(600)"
    server = launch(site, site.issue()[1], "--boot-seconds", patience, before=before)
    assert server.wait() == 1
    assert cause in server.log
    assert not list(server.file.parent.glob(".semiopen-*"))


def test_a_simulated_licence_gets_no_key_where_a_tee_answers(site):
    license_id, license = site.issue()
    server = launch(site, license, before=_ON_SNP)
    assert server.wait() == 1
    assert "nothing runs simulated" in server.log.partition("Error:")[2]
    assert site.state(license_id).spent == 0


_ON_SNP = """
from support.fake_amd import FakeAmd
from support.fake_tsm import FakeTsm
tsm.KERNEL_FILES = FakeTsm(FakeAmd("Genoa"), measurement=bytes(range(48)).hex())
"""


def probe(site, tmp_path, monkeypatch, cpu, before, *options):
    monkeypatch.setattr(probing, "Host", lambda: made_up_host(tmp_path / "host", cpu))
    monkeypatch.setattr(
        "semiopen.vendor_sdk.measuring.mismatch.explain_mismatch", lambda *_: "It differs."
    )
    qemu = stand_in(tmp_path / "vm", site.root, before)
    words = ("enclave", "probe", site.image, "-o", tmp_path / "out", "--qemu", qemu, "--json")
    result = CliRunner().invoke(main, list(map(str, (*words, *options))), catch_exceptions=False)
    found = json.loads(result.stdout)
    assert result.exit_code == (not found["ok"])
    return found


def test_a_probe_gives_what_the_vendor_needs_of_a_td(site, sample, tmp_path, monkeypatch):
    real = sample("tdx/v4-uptodate")
    before = (
        "from support.fake_tsm import FakeTdxTsm\n"
        f"tsm.KERNEL_FILES = FakeTdxTsm(open({str(real.file)!r}, 'rb').read())"
    )
    found = probe(site, tmp_path, monkeypatch, "Xeon", before)
    checked = semiopen.verify_evidence(real.file, **real.options)
    assert found["ok"]
    assert found["measurement"] == checked.measurement
    assert found["rtmr0"] == real.data[48 + 328 :][:48].hex()
    assert json.loads((tmp_path / "out/machine.json").read_text())["chip_id"] == checked.chip_id
    assert (tmp_path / "out/evidence.bin").read_bytes()[:500] == real.data[:500]


@pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning")
def test_a_probe_judges_the_report_by_the_licence(site, tmp_path, monkeypatch):
    license = site.issue(tee="sev-snp", measurements=["11" * 48])[1]
    found = probe(site, tmp_path, monkeypatch, "Genoa", _ON_SNP, "--license", license)
    problems = [each["message"] for each in found["findings"] if each["status"] == "problem"]
    assert problems == [
        f"The measurement {bytes(range(48)).hex()} is not one that the licence lists."
    ]
    assert found["machine"]["product"] == "Genoa"


def test_a_probe_says_why_there_is_no_report_and_keeps_no_old_one(site, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/machine.json").write_text("another machine's")
    found = probe(site, tmp_path, monkeypatch, "Genoa", "")
    assert "offers no hardware attestation" in found["findings"][-1]["message"]
    assert (found["ok"], found["machine"]) == (False, None)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["vm.log"]


def test_a_shard_that_was_never_fetched_is_named_before_any_boot(site, tmp_path):
    copy = tmp_path / "package"
    copy.mkdir()
    for name in ("semiopen.json", "model.sig"):
        (copy / name).write_bytes((site.package / name).read_bytes())
    (copy / "sealed.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    qemu = stand_in(tmp_path / "vm", site.root)
    words = (site.image, copy, "--license", site.issue()[1], "--emulate", "--qemu", qemu)
    result = cli("enclave", "launch", *words, "--listen", "127.0.0.1:0", check=False, cwd=tmp_path)
    assert "Git LFS pointer" in result.stderr
    assert not (tmp_path / "vm/pid").exists()
