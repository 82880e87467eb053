"""Real brokers and enclaves, with separate homes for the builder, the broker and the customer."""

import base64
import contextlib
import gc
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Answer, SignedGrant
from semiopen.formats.signing import SigningKey
from support.deployment import free_port
from support.fake_amd import FakeAmd
from support.paths import ROOT
from support.processes import cli, cli_json, enclave_process, wait_until
from support.tiny import AtStep, generated, left_padded, prompts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The (licence|enclave's lease)")]


def assert_ledger_is_intact(site, license_id):
    with contextlib.closing(sqlite3.connect(site.broker_home / "ledger.sqlite3")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    grants = site.ledger.grants(license_id)
    assert site.state(license_id).spent == sum(g.tokens - (g.returned or 0) for g in grants)


class Wiretap:
    """A relay in front of the broker that keeps all that is sent to it."""

    def __init__(self, port):
        self.listener, self.port, self.sent = socket.create_server(("127.0.0.1", 0)), port, []
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.port))
                self.sent.append(bytearray())
                for ends in ((near, far, self.sent[-1]), (far, near, bytearray())):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, kept):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                kept += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def leaves(value, path=()):
    """Every field's path and value, with signed payloads opened."""
    if isinstance(value, dict):
        for name, inner in value.items():
            inner = json.loads(base64.b64decode(inner)) if name == "payload" else inner
            yield from leaves(inner, (*path, name))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, path)
    else:
        yield path, value


def test_generation_through_a_broker_sends_the_vendor_only_documented_fields(site, stock):
    tap = Wiretap(site.port)
    broker = site.start_broker()
    license_id, path = site.issue(broker=tap.url, tokens=10_000, lease_tokens=60)
    enclave = site.start_enclave(path).ready()
    assert enclave.file.stat().st_mode & 0o777 == 0o600
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unchecked")
        model = site.load(enclave=enclave.file)
    for options in ({}, {"do_sample": True}):
        assert generated(model, left_padded(), **options) == generated(
            stock, left_padded(), **options
        )

    used = 2 * 3 * (10 + 11)  # Twice three rows: a padded prompt, and all new tokens but the last.
    status = cli_json("enclave", "status", enclave.file, home=site.customer_home)
    assert status["tokens_used"] == used
    assert status["lease"] > 1
    assert status["tokens_left"] + status["license_tokens_left"] == 10_000 - used
    assert 0 < status["seconds_left"] <= 3600
    assert enclave.stop() == 0
    assert site.state(license_id).spent == used
    assert_ledger_is_intact(site, license_id)
    assert not (site.customer_home / "keys").exists()
    assert broker.stop() == 0

    docs = "".join(p.read_text() for p in (ROOT / "docs").rglob("*.md"))
    documented = set(re.findall(r"[`\"](\w+)[`\"]", docs))
    bodies = [json.loads(body) for sent in tap.sent if (body := sent.partition(b"\r\n\r\n")[2])]
    *requests, statement = [dict(leaves(body)) for body in bodies]
    assert len(requests) == status["lease"]
    assert {name for body in (*requests, statement) for path in body for name in path} <= documented
    # The first was made before any prompt existed. Only these differ in the later ones.
    varying = {path[-1] for later in requests for path in later if later[path] != requests[0][path]}
    drawn = {"nonce", "hpke_key", "report", "request_sha256", "sig"}
    assert varying - {"wanted_tokens"} == drawn | {"unused_tokens", "used_tokens"}
    assert statement["usage", "payload", "used_tokens"] == used


def test_generation_across_an_air_gap_with_renewal_and_wrong_answers(site, stock):
    license_id, path = site.issue(broker=None, tokens=1000, lease_tokens=40)
    exchange = site.folder / "exchange"
    request, answer = exchange / "request.json", exchange / "answer.json"
    enclave = site.start_enclave(path, "--exchange", exchange)

    def carry(name):
        wait_until(request.exists)
        carried = site.folder / f"{name}-request.json"
        carried.write_text(request.read_text(), "utf-8-sig", newline="\r\n")
        cli("grant", carried, "-o", site.folder / name, home=site.broker_home)
        return site.folder / name

    first = carry("first")
    refused = cli_json("grant", request, check=False, home=site.builder_home, cwd=site.folder)
    assert [failure["check"] for failure in refused["failures"]] == [1]
    granted = Answer.parse(first.read_bytes(), "It").granted
    forged = SigningKey.generate().sign(granted.open(semiopen.inspect(site.package).root))
    forged = Answer(granted=SignedGrant(grant=forged, certificate=granted.certificate))
    answer.write_bytes(forged.to_bytes())
    enclave.await_log("The grant is signed by key")
    shutil.copy(first, answer)
    enclave.ready()

    model = site.load(enclave=enclave.file)
    assert generated(model, prompts()) == generated(stock, prompts())
    with pytest.warns(semiopen.SemiOpenWarning, match="lease has 9 tokens left"):
        model(prompts())
    with pytest.raises(semiopen.LicenseError, match=r"lease 9 left.*waiting for the vendor"):
        model(prompts())
    wait_until(request.exists)
    shutil.copy(first, answer)
    enclave.await_log("The grant is for another request")
    assert semiopen.enclave_status(enclave.file).tokens_left == 9

    shutil.copy(carry("second"), answer)
    enclave.await_log("Lease 2")
    assert generated(model, prompts()) == generated(stock, prompts())
    assert enclave.stop() == 0
    (statement,) = exchange.glob("statement-*.json")
    cli("grant", "--statement", statement, home=site.broker_home)
    assert site.state(license_id).spent == 21 + 10 + 21


def test_a_licence_alone_starts_a_child_that_is_topped_up_without_a_restart(site, stock):
    site.start_broker()
    license_id, path = site.issue(tokens=22, lease_tokens=22)
    model = site.load(license=path)
    process = enclave_process(model)
    with pytest.warns(semiopen.SemiOpenWarning, match="The licence has 2 tokens left"):
        assert generated(model, prompts()) == generated(stock, prompts())
    with pytest.raises(semiopen.LicenseError, match="lease 1 left"):
        model(prompts())
    with pytest.raises(semiopen.LicenseError, match="whole lease only 22"):
        model(prompts(3))
    site.builder.renew(license_id, add_tokens=1000)
    site.transfer()
    assert generated(model, prompts()) == generated(stock, prompts())
    assert enclave_process(model) is process
    del model
    gc.collect()
    assert process.poll() == 0
    assert site.state(license_id).spent == 42


def test_a_refused_load_hands_its_lease_back(site, monkeypatch):
    license_id, path = site.issue(tokens=100, lease_tokens=100)
    site.start_broker()

    def refuse(folder, faults):
        wait_until(lambda: site.state(license_id).spent)
        raise semiopen.IntegrityError("A file was changed.")

    monkeypatch.setattr("semiopen.runtime.packages.opening.refuse_faults", refuse)
    with pytest.raises(semiopen.IntegrityError) as kept:  # As a notebook keeps the last error.
        site.load(license=path)
    assert (site.state(license_id).spent, kept.value.message) == (0, "A file was changed.")


def test_an_enclave_is_refused_an_expired_revoked_or_spent_licence(site):
    site.start_broker()
    _, expired = site.issue(expires="2s")
    revoked_id, revoked = site.issue()
    site.ledger.revoke(revoked_id)
    _, spent = site.issue(tokens=5, lease_tokens=5)
    crashed = site.start_enclave(spent)
    crashed.await_log("Lease 1")
    crashed.kill()
    wait_until(lambda: site.ledger.licenses()[0].status(time.time()) == "expired")
    for path, check in ((revoked, "Check 3"), (expired, "Check 4"), (spent, "Check 14")):
        enclave = site.start_enclave(path)
        assert enclave.wait() == 1
        assert re.findall(r"Check \d+", enclave.log) == [check]
        assert not enclave.file.exists()
    with pytest.raises(semiopen.GrantError, match="revoked"):
        site.load(license=revoked)


def test_a_killed_enclave_costs_at_most_one_lease_and_its_restart_finishes_the_generation(
    site, stock
):
    site.start_broker()
    license_id, path = site.issue(lease_tokens=100)
    port = free_port()
    enclave = site.start_enclave(path, port=port).ready()
    # A copy, as a client on another machine would have.
    model = site.load(enclave=shutil.copy(enclave.file, site.folder / "copy.json"))
    restarted = []

    def crash():
        enclave.kill()
        restarted.append(site.start_enclave(path, file=enclave.file, port=port))

    actual = generated(model, left_padded(), stopping_criteria=[AtStep({8}, crash)])
    assert actual == generated(stock, left_padded())
    assert restarted[0].stop() == 0
    computed = 3 * (10 + 7) + 3 * (10 + 11)  # Before the crash; then replayed and finished.
    assert computed < site.state(license_id).spent <= computed + 100
    assert_ledger_is_intact(site, license_id)


DIE = """
import os
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.ledger.accounts import Account
original = {function}
def dying(*args, **kwargs):
    original(*args, **kwargs)
    os.kill(os.getpid(), 9)
{function} = dying
"""


def test_a_broker_killed_mid_grant_debits_once_and_generation_goes_on(site, stock):
    broker = site.start_broker()
    license_id, path = site.issue(lease_tokens=30)
    enclave = site.start_enclave(path).ready()
    model = site.load(enclave=enclave.file)
    expected = generated(stock, prompts())
    # First with the debit written but not committed, then committed but not sent.
    for function, logged in (("Account.debit", 0), ("Granter.decide", 1)):
        wait_until(lambda: semiopen.enclave_status(enclave.file).tokens_left >= 15)
        broker.kill()
        before = len(site.ledger.grants())
        broker = site.start_broker(prelude=DIE.format(function=function))
        while semiopen.enclave_status(enclave.file).tokens_left >= 15:
            model(prompts(1, 1))
        assert broker.wait() == -9
        assert len(site.ledger.grants()) == before + logged
        assert_ledger_is_intact(site, license_id)
        broker = site.start_broker()
        wait_until(lambda: semiopen.enclave_status(enclave.file).lease == before + 1)  # noqa: B023
        assert len(site.ledger.grants()) == before + 1
        assert generated(model, prompts()) == expected
    used = semiopen.enclave_status(enclave.file).tokens_used
    assert enclave.stop() == 0
    assert site.state(license_id).spent == used


@pytest.mark.parametrize("cause", ["cannot be reached", "revoked"])
def test_an_enclave_serves_out_its_lease_with_a_warning_and_then_stops(site, stock, cause):
    broker = site.start_broker()
    license_id, path = site.issue(lease_time="12s")
    enclave = site.start_enclave(path).ready()
    model = site.load(enclave=enclave.file)
    lease = semiopen.enclave_status(enclave.file).lease
    wait_until(lambda: semiopen.enclave_status(enclave.file).lease > lease)
    assert site.state(license_id).spent == 8192, "renewing time alone costs no tokens"
    site.ledger.revoke(license_id) if cause == "revoked" else broker.kill()

    enclave.await_log("was not renewed")
    assert generated(model, prompts()) == generated(stock, prompts())
    wait_until(lambda: "lease_time" in semiopen.enclave_status(enclave.file).notices)
    with pytest.warns(semiopen.SemiOpenWarning, match=f"lease ends in .*{cause}"):
        model(prompts())
    assert enclave.wait() == 1
    assert "dropped its weights" in enclave.log
    with pytest.raises(semiopen.LicenseError, match=cause):
        model(prompts())


def test_a_client_fails_over_to_the_next_enclave(site, stock, monkeypatch):
    site.start_broker()
    _, path = site.issue()
    first, second = (site.start_enclave(path) for _ in range(2))
    monkeypatch.setenv("SEMIOPEN_ENCLAVE", f"{first.ready().file}:{second.ready().file}")
    model = site.load()
    actual = generated(model, prompts(), stopping_criteria=[AtStep({5}, first.kill)])
    assert actual == generated(stock, prompts())
    assert semiopen.enclave_status(second.file).tokens_used == 21
    with pytest.raises(semiopen.LicenseError, match="does not run under the licence"):
        site.load(license=site.issue()[1])


def test_the_whole_snp_path_under_a_test_root_that_only_a_patched_broker_trusts(site, stock):
    image = "11" * 48
    FakeAmd().save(site.folder / "amd")
    root = site.folder / "root.pem"
    root.write_text(semiopen.KeyStore(site.builder_home).public_key())
    amd = """
import pathlib
from support.fake_amd import FakeAmd
amd = FakeAmd.load(pathlib.Path("amd"))"""

    def guest(measurement, *arguments, root=root):
        prelude = f"""{amd}
from support.fake_tsm import FakeTsm
from semiopen.runtime.enclave.attestation import tsm
from semiopen.runtime.enclave.entry_points import installed
tsm.KERNEL_FILES = FakeTsm(amd, measurement="{measurement}")
installed.IMAGE_ROOT_KEY = pathlib.Path({str(root)!r})
"""
        return site.start_enclave(path, *arguments, prelude=prelude)

    def refusal(server):
        assert server.wait() == 1
        return server.log

    _, path = site.issue(tee="sev-snp", measurements=[image])
    stock_broker = site.start_broker()
    assert "Check 9" in refusal(guest(image))
    stock_broker.stop()
    site.start_broker(prelude=f"{amd}; amd.trust()")
    assert re.findall(r"Check \d+", refusal(guest("22" * 48))) == ["Check 11"]
    assert "comes only from" in refusal(guest(image, "--vendor-key", root))
    assert "has no root key" in refusal(guest(image, root=site.folder / "absent"))

    other_root = site.folder / "other.pem"
    other_root.write_bytes(SigningKey.generate().public.pem)
    assert "but the enclave's root key is" in refusal(guest(image, root=other_root))
    hardware, (_, path) = path, site.issue()
    assert "where nothing runs simulated" in refusal(guest(image))

    path = hardware
    enclave = guest(image).ready()
    with warnings.catch_warnings():
        warnings.simplefilter("error", semiopen.SemiOpenWarning)
        model = site.load(enclave=enclave.file, license=path)
    assert generated(model, prompts()) == generated(stock, prompts())
    assert [(grant.tee, grant.measurement) for grant in site.ledger.grants()] == [
        ("sev-snp", image)
    ]


def test_the_example_runs(source):
    script = ROOT / "examples/vendor_and_customer.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", script, source, str(free_port())]
    output = subprocess.check_output(command, env={**os.environ, "PATH": path}, encoding="utf-8")
    used = re.search(r"Tokens used: +(\d+)", output)[1]
    assert re.search(rf"Acme .* {used} +0 +0 +{1_000_000 - int(used):,} +active", output)
