"""Unlimited allowances, several brokers, and the warnings of what is near its end."""

import datetime
import json
import time

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding

import semiopen
from semiopen.cli import main
from semiopen.formats.licensing.license import read_license
from semiopen.vendor_sdk.ledger.notes import note_attack
from semiopen.vendor_sdk.ledger.records import AttackResult
from support.deployment import SIMULATED
from support.requests import Asker

A, B, C = (f"https://{name}.example.com" for name in "abc")
DAY = 86_400


@pytest.fixture
def run(office):
    def run(*words):
        environment = {"SEMIOPEN_HOME": str(office.home)}
        result = CliRunner().invoke(main, ["license", *map(str, words)], env=environment)
        assert result.exit_code == 0, result.output
        return result

    return run


def certificate(office, days):
    key, now = ed25519.Ed25519PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "broker")])
    end = now + datetime.timedelta(days)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now, end).sign(key, None)
    path = office.folder / f"{days}.pem"
    path.write_bytes(made.public_bytes(Encoding.PEM))
    return path


def pins(terms):
    return [(each.url, each.certificate) for each in terms.brokers]


def test_an_unlimited_licence_is_shown_copied_and_never_topped_up(office, run):
    office.issue()
    made = json.loads(run("renew", "Acme", "--tokens", "unlimited", "--json").stdout)
    assert (made["tokens"], made["tokens_left"]) == (None, None)
    assert run("list").stdout.split()[-3:] == ["unlimited", "unlimited", "active"]
    for change, cause in (({"add_tokens": 1}, "nothing to top up"), ({"tokens": 5}, "lower")):
        with pytest.raises(semiopen.LicenseError, match=cause):
            office.ledger.renew("Acme", **change)
    like = {"like": "Acme", "customer": "Bolt", **SIMULATED}
    assert office.ledger.issue(office.package, office.new_path(), **like).terms.is_unlimited
    assert office.issue("Core", tokens=" Unlimited", broker=A).lease_tokens == 1_000_000
    assert office.ledger.notices() == []


def test_an_unlimited_licence_outruns_every_audit(office):
    (seal,) = semiopen.KeyStore(office.home).catalog().seals.values()
    result = AttackResult(seal.source_sha256, seal.sealed_layers, "ratio", "sem", 10**12, 0.01)
    note_attack(office.home, result)
    office.issue()
    with pytest.warns(semiopen.SemiOpenWarning, match="now allow unlimited tokens"):
        office.ledger.renew("Acme", add_tokens="unlimited")


def test_a_top_up_never_becomes_unlimited_by_accident(office):
    office.issue(tokens=2**53 - 2)
    with pytest.raises(semiopen.LicenseError, match="--tokens unlimited"):
        office.ledger.renew("Acme", add_tokens=1)


def test_brokers_take_one_certificate_for_all_or_one_each(office):
    one, two = certificate(office, 100), certificate(office, 200)
    first, second = one.read_text(), two.read_text()
    assert pins(office.issue(broker=[A, B], broker_certificate=one)) == [(A, first), (B, first)]
    each = office.issue("Bolt", broker=[A, B, C], broker_certificate=[two, "none", two])
    assert pins(each) == [(A, second), (B, None), (C, second)]
    like = {"like": "Bolt", "customer": "Core", **SIMULATED}
    assert pins(office.ledger.issue(office.package, office.new_path(), **like).terms) == pins(each)
    assert json.loads(office.issue(broker=A).to_bytes())["format_version"] == 1  # For release 0.1.
    for given, cause in (
        ({"broker": [A, B, C], "broker_certificate": [one, two]}, "2 certificates"),
        ({"broker": [A, A + "/"]}, "named twice"),
        ({"broker": [f"{A}:{port}" for port in range(1, 10)]}, "up to 8"),
        ({"broker_certificate": one}, "needs the broker's address"),
    ):
        with pytest.raises(semiopen.LicenseError, match=cause):
            office.issue(**given)


def test_a_renewal_changes_brokers_and_certificates(office, run):
    one, two = certificate(office, 100), certificate(office, 200)
    office.issue(broker=A, broker_certificate=one)
    with pytest.raises(semiopen.LicenseError, match="only in a file"):
        office.ledger.renew("Acme", broker=B)

    def renewed(*words):
        path = office.new_path()
        warned = run("renew", "Acme", "-o", path, *words).stderr
        return pins(read_license(path).terms), "pins none" in warned

    assert renewed("--broker", B, "--broker", A) == ([(B, None), (A, one.read_text())], True)
    both = [(B, two.read_text()), (A, two.read_text())]
    assert renewed("--broker-certificate", two) == (both, False)
    assert renewed("--add-tokens", 5) == (both, False)
    assert renewed("--broker", A, "--broker-certificate", "none") == ([(A, None)], False)


def test_a_first_broker_leaves_the_leases_that_an_air_gap_needs(office):
    office.issue()
    with pytest.warns(semiopen.SemiOpenWarning, match="still lasts 30 days"):
        terms = office.ledger.renew("Acme", office.new_path(), broker=A).terms
    assert (terms.lease_seconds, terms.broker.url) == (30 * DAY, A)
    terms = office.ledger.renew("Acme", lease_time="1h", lease_tokens=7).terms
    assert (terms.lease_seconds, terms.lease_tokens) == (3600, 7)


def test_a_certificate_that_ends_before_its_licence_draws_a_warning(office, run):
    short, long = certificate(office, 40), certificate(office, 400)
    office.issue(broker=[A, B], broker_certificate=[long, short])
    assert office.ledger.notices() == []
    assert f"for {B} ends on" in run("renew", "Acme", "--expires", "30d").stderr
    assert [notice.kind for notice in office.ledger.notices()] == ["certificate"]
    with pytest.warns(semiopen.SemiOpenWarning, match=f"for {A} ends on"):
        office.issue("Bolt", expires="41d", broker=A, broker_certificate=short)
    (bundle := office.folder / "both.pem").write_text(short.read_text() + long.read_text())
    for customer in ("Acme", "Bolt"):
        office.ledger.renew(customer, office.new_path(), broker_certificate=bundle)
    assert office.ledger.notices() == []


def test_the_list_keeps_used_leased_and_lost_apart_and_warns(office, run, monkeypatch):
    path = office.new_path()
    license_id = office.issue(output=path, lease_tokens=300, lease_time="1h", broker=A).license_id
    stopped, crashed, running = (Asker(office, path) for _ in range(3))
    stopped.lease()
    stopped.granter.settle(stopped.statement(used=290))
    crashed.lease()
    assert office.ledger.notices() == []

    later = time.time() + 17 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    running.lease()
    assert [notice.kind for notice in office.ledger.notices()] == ["expiry"]
    running.lease(unused=280)
    result = run("list", "--json")
    listed = json.loads(result.stdout)
    keys = ("used_tokens", "leased_tokens", "lost_tokens", "tokens_left", "spent")
    assert [listed["licenses"][0][key] for key in keys] == [310, 300, 300, 90, 910]
    assert run("list").stdout.split()[-6:] == ["310", "300", "300", "90", "1,000", "active"]
    found = [(each["kind"], each["subject"]) for each in listed["notices"]]
    assert found == [("expiry", license_id), ("allowance", license_id)]
    assert all(f"Warning: {each['message']}" in result.stderr for each in listed["notices"])
    assert len(json.loads(run("grants", "acme", "--json").stdout)["grants"]) == 4
    office.ledger.revoke("Acme")
    assert office.ledger.notices() == []


def test_a_grant_key_near_its_end_draws_a_warning(office, monkeypatch):
    now, root = time.time(), semiopen.KeyStore(office.home).catalog().signer
    for days, expected in ((330, []), (340, ["expires in 2"]), (370, ["has expired"])):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * DAY)
        found = office.ledger.notices()
        assert [(each.kind, each.subject) for each in found] == [("grant_key", root)] * len(
            expected
        )
        assert all(words in found[0].message for words in expected)
