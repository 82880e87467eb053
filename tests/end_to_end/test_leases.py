"""What real enclaves cost a licence as they start, crash and stop."""

import datetime
import gc
import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import semiopen
from support.deployment import deployed, free_port
from support.processes import cli, cli_json, wait_until
from support.tiny import generated, prompts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The (licence|enclave's lease)")]


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source) as site:
        site.issue()
        site.broker = site.start_broker()
        yield site


def counts(site, license_id):
    """The tokens that were used, and those that are leased or lost."""
    (usage,) = site.ledger.usage(license_id)
    return usage.used_tokens, usage.leased_tokens + usage.lost_tokens


def test_five_crashes_of_an_idle_enclave_cost_under_a_hundredth(site):
    license_id, path = site.issue(tokens="10M")
    for enclave in [site.start_enclave(path) for _ in range(5)]:
        enclave.ready().kill()
    assert len(site.ledger.grants(license_id)) == 5
    assert 0 < 10_000_000 - site.state(license_id).tokens_left < 100_000


@torch.no_grad()
def test_a_large_first_call_works_on_an_unlimited_licence_that_is_metered(site, stock):
    license_id, path = site.issue(tokens="unlimited")
    enclave = site.start_enclave(path).ready()
    model, ids = site.load(enclave=enclave.file), prompts(1000, 20)
    assert semiopen.enclave_status(enclave.file).tokens_left < ids.numel()
    found, expected = (each(ids, logits_to_keep=1).logits for each in (model, stock))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    status = cli_json("enclave", "status", enclave.file)
    assert (status["license_tokens_left"], status["is_unlimited"]) == (None, True)
    assert status["notices"] == {}
    assert "unlimited tokens" in cli("enclave", "status", enclave.file).stdout
    assert enclave.stop() == 0
    assert counts(site, license_id) == (20_000, 0)
    assert site.ledger.usage(license_id)[0].tokens_left is None


@torch.no_grad()
def test_one_round_trip_across_an_air_gap_brings_a_whole_lease(site):
    license_id, path = site.issue(broker=None, tokens="10M", lease_tokens="1M")
    exchange = site.folder / "exchange"
    enclave = site.start_enclave(path, "--exchange", exchange)
    wait_until((exchange / "request.json").exists)
    site.ledger.grant(exchange / "request.json", exchange / "answer.json")
    site.load(enclave=enclave.ready().file)(prompts(1000, 20), logits_to_keep=1)
    assert semiopen.enclave_status(enclave.file).tokens_left == 980_000
    assert not (exchange / "request.json").exists()
    assert (enclave.stop(), len(site.ledger.grants(license_id))) == (0, 1)


def test_statements_are_kept_through_an_outage_by_every_kind_of_enclave(site, stock):
    license_id, path = site.issue(tokens=300, lease_tokens=100)
    folder = site.folder / "bundle"
    folder.mkdir()
    root = folder / "root.pem"
    root.write_text(semiopen.KeyStore(site.builder_home).public_key())
    with tarfile.open(semiopen.bundle_enclave(folder / "it.tar", vendor_key=root).output) as bundle:
        bundle.extractall(folder, filter="data")
    command = [sys.executable, "-I", "-B", "semiopen-enclave/app", site.package, "--license", path]
    with subprocess.Popen([*command, "--listen", "127.0.0.1:0"], cwd=folder) as bundled:
        try:
            served = site.start_enclave(path).ready()
            wait_until((folder / "enclave.json").exists)
            ways = [
                {"license": path},
                {"enclave": served.file},
                {"enclave": folder / "enclave.json"},
            ]
            models = [site.load(**way) for way in ways]
            assert all(generated(each, prompts()) == generated(stock, prompts()) for each in models)
            site.broker.kill()
        finally:
            bundled.terminate()
    del models
    gc.collect()
    assert (bundled.returncode, served.stop()) == (0, 0)
    assert "Its statement is kept as" in served.log
    settle = ("enclave", "settle", "--license", path, "--folder", folder / "statements")
    assert cli_json(*settle, check=False)["kept"] == 1
    assert counts(site, license_id) == (0, 300)

    site.broker = site.start_broker()
    after = site.start_enclave(path).ready()  # It could get no token without those statements.
    assert counts(site, license_id) == (42, 200)
    assert cli_json(*settle) == {"sent": 1, "refused": 0, "kept": 0, "trouble": None}
    assert (after.stop(), counts(site, license_id)) == (0, (63, 0))


def test_a_bundle_waits_for_its_broker_until_stopped_and_follows_no_link(site, tmp_path):
    root = tmp_path / "root.pem"
    root.write_text(semiopen.KeyStore(site.builder_home).public_key())
    program = (
        "import pathlib; from semiopen.runtime.enclave.entry_points import bundled\n"
        "from semiopen.runtime.enclave.lease import brokers\n"
        "brokers._FIRST_CONTACT_SECONDS = 0; bundled.main(pathlib.Path('root.pem'))"
    )

    def start(**terms):
        command = [sys.executable, "-c", program, site.package, "--listen", "127.0.0.1:0"]
        command += ["--license", site.issue(**terms)[1]]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)

    def log_until_stopped(enclave):
        with enclave:
            said = next(line for line in enclave.stderr if "simulated" not in line)
            if "Error:" not in said:
                enclave.terminate()
        return enclave.returncode, said

    status, said = log_until_stopped(start(broker=f"http://127.0.0.1:{free_port()}"))
    assert (status, said.endswith("refused. The enclave keeps trying.\n")) == (0, True)
    (tmp_path / "exchange").symlink_to(site.folder)
    status, said = log_until_stopped(start(broker=None))
    assert (status, "exchange is a link" in said) == (1, True)


# Signals from inside each of these functions. One that is deaf swallows any exception, as
# libraries with native code do.
_STOP_IN = """
import contextlib, os, time
from semiopen.runtime.enclave import lifetime
from semiopen.runtime.enclave.lease import brokers, leasing
for owner, name, is_deaf in [{}]:
    def stopping(*given, real=getattr(owner, name), signals=[15], is_deaf=is_deaf):
        with contextlib.suppress(*[BaseException] * is_deaf):
            if signals:
                os.kill(os.getpid(), signals.pop())
                time.sleep(0.5)
        return real(*given)
    setattr(owner, name, stopping)
"""


@pytest.mark.parametrize(
    "places",
    [
        "(brokers.HttpGrantSource, 'exchange', True)",
        "(leasing.KeyRequest, 'accept', True), (leasing.Meter, 'close', False)",
        "(lifetime, 'open_engine', True)",
    ],
    ids=["as the request leaves", "as the grant comes, and again", "as the engine loads"],
)
def test_a_stop_during_start_up_hands_the_lease_back(site, places):
    license_id, path = site.issue()
    assert site.start_enclave(path, prelude=_STOP_IN.format(places)).wait() == 0
    assert (len(site.ledger.grants(license_id)), counts(site, license_id)) == (1, (0, 0))


@pytest.mark.system
@pytest.mark.parametrize("offer", [(1,), (1, 2)])
def test_an_older_broker_gives_whole_leases_and_renews_them(site, stock, offer):
    port = free_port()
    license_id, path = site.issue(broker=f"http://127.0.0.1:{port}", lease_tokens=20_000)
    older = f"import semiopen.formats.protocols as p\np.RELEASE_PROTOCOLS = {offer}"
    site.start(site.broker_home, "broker", "serve", "--port", port, prelude=older).ready()
    enclave = site.start_enclave(path).ready()
    model = site.load(enclave=enclave.file)
    assert generated(model, prompts()) == generated(stock, prompts())
    assert semiopen.enclave_status(enclave.file).tokens_left == 20_000 - 21
    with torch.no_grad():
        model(prompts(1000, 20), logits_to_keep=1)
    assert (enclave.stop(), counts(site, license_id)) == (0, (20_021, 0))


def private_certificate(path):
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, days = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=90)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - days, now + days)
    path.write_bytes(
        builder.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


@pytest.mark.system
def test_a_waiting_call_moves_to_renewed_brokers_and_past_a_frozen_one(site, stock):
    def serve(port, certificate):
        words = ("--port", port, "--no-download", "--tls-certificate", certificate)
        return site.start(site.broker_home, "broker", "serve", *words)

    ports = [free_port() for _ in range(3)]
    urls = [f"https://127.0.0.1:{port}" for port in ports]
    certificates = [private_certificate(site.folder / f"broker-{port}.pem") for port in ports]
    old, *new = map(serve, ports, certificates)
    license_id, path = site.issue(
        broker=urls[0], broker_certificate=certificates[0], lease_tokens=15
    )
    old.ready()
    enclave = site.start_enclave(path).ready()
    model, expected = site.load(enclave=enclave.file), generated(stock, prompts())
    renewed = site.new_path("license")
    site.builder.renew(
        license_id, broker=urls[1:], broker_certificate=certificates[1:], output=renewed
    )
    site.transfer()
    for broker in new:
        broker.ready()

    old.kill()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(generated, model, prompts())
        enclave.await_log("was not renewed")
        os.replace(shutil.copy(renewed, site.new_path("copy")), path)
        assert call.result() == expected
    for broker in new:
        broker.process.send_signal(signal.SIGSTOP)
        assert generated(model, prompts()) == expected
        broker.process.send_signal(signal.SIGCONT)
    assert "in time" not in enclave.log
    assert "timed out" not in enclave.log
    assert site.start_enclave(path, "--broker", f"{urls[2]}/").ready().stop() == 0
    assert (enclave.stop(), counts(site, license_id)) == (0, (63, 0))
