"""Each numbered check, and the ledger's accounting."""

import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Check, HolderProof
from semiopen.formats.signing import SigningKey
from semiopen.runtime.enclave.attestation.tsm import TsmAttester
from semiopen.vendor_sdk.keys import vault
from semiopen.vendor_sdk.ledger.accounts import Account
from support.deployment import SIMULATED
from support.fake_amd import CHIP_ID, FakeAmd
from support.fake_tsm import FakeTsm
from support.paths import ROOT
from support.requests import Asker, with_claims

pytestmark = pytest.mark.slow

IMAGE, OTHER_IMAGE = "11" * 48, "22" * 48


def skip_ahead(monkeypatch, seconds):
    later = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: later)


def test_the_docs_number_the_checks_as_the_code_does():
    text = (ROOT / "docs/spec/protocol.md").read_text()
    rows = re.findall(r"^\| (\d+) \| ([A-Za-z ]+) \|", text, re.MULTILINE)
    names = {
        int(n): name.upper().replace(" ", "_").replace("LICENCE", "LICENSE") for n, name in rows
    }
    assert names == {check.value: check.name for check in Check}


def test_1_a_fresh_ledger_revives_nothing(site):
    _, path = site.issue()
    assert Asker(site, path).failed_checks() == []
    (site.broker_home / "ledger.sqlite3").unlink()
    fresh = semiopen.Licensing(site.broker_home)
    assert Asker(site, path, ledger=fresh).failed_checks() == [Check.LICENSE]


def test_1_only_the_local_child_needs_no_licence(site):
    asker = Asker(site, site.issue()[1])
    request = with_claims(asker, license_sha256=None).model_copy(update={"terms": None})
    assert asker.failed_checks(request) == [Check.LICENSE]


def test_2_the_terms_alone_are_no_licence(site):
    asker = Asker(site, site.issue()[1])
    request = asker.request().request
    proof = HolderProof(request_sha256=request.claims.request_sha256)
    for forged in (None, SigningKey.generate().sign(proof), asker.request().request.holder_proof):
        assert asker.failed_checks(request.model_copy(update={"holder_proof": forged})) == [2]


def test_a_refusal_lists_every_failed_check_and_debits_nothing(site, monkeypatch):
    license_id, path = site.issue(tokens=100, lease_tokens=100)
    asker = Asker(site, path)
    asker.lease()
    request = with_claims(
        asker, nonce="00" * 16, manifest_sha256="00" * 32, root_fingerprint="00" * 32
    )
    site.ledger.revoke(license_id)
    skip_ahead(monkeypatch, 31 * 86_400)
    assert asker.failed_checks(request) == [3, 4, 5, 6, 7, 14]
    assert len(site.ledger.grants()) == 1


def test_5_a_nonce_serves_one_request_and_goes_stale(site, monkeypatch):
    asker = Asker(site, site.issue()[1])
    used, waiting = (asker.granter.challenge().nonce for _ in range(2))
    assert asker.failed_checks(nonce=used) == []
    assert asker.failed_checks(nonce=used) == [Check.NONCE]
    skip_ahead(monkeypatch, 3600)
    assert asker.failed_checks(nonce=waiting) == [Check.NONCE]


def test_5_a_licences_own_nonces_last_for_days_and_serve_no_other(site, monkeypatch):
    asker, other = (Asker(site, site.issue(broker=None, nonces=2)[1]) for _ in range(2))
    first, second = asker.license.nonces
    pending = asker.request(nonce=first)
    skip_ahead(monkeypatch, 20 * 86_400)
    assert pending.accept(asker.granter.decide(pending.request).to_bytes()).grant.lease.number == 1
    assert asker.failed_checks(nonce=first) == [Check.NONCE]
    assert other.failed_checks(nonce=second) == [Check.NONCE]


@pytest.fixture
def amd(monkeypatch):
    amd = FakeAmd()
    amd.trust(monkeypatch)
    return amd


@pytest.mark.parametrize(
    ("fields", "checks"),
    [
        ({}, []),
        ({"policy": 0xB0000}, [Check.AUTHENTICITY]),
        ({"measurement": OTHER_IMAGE}, [Check.MEASUREMENT]),
        ({"chip_id": "33" * 64}, [Check.CHIP]),
        ({"tcb": {"snp": 1}}, [Check.TCB]),
        ({"measurement": OTHER_IMAGE, "tcb": {"snp": 1}}, [Check.MEASUREMENT, Check.TCB]),
    ],
)
def test_9_to_13_hardware_evidence_must_meet_the_licence(site, amd, fields, checks):
    terms = {"measurements": [IMAGE], "chip_ids": [CHIP_ID]}
    _, path = site.issue(tee="sev-snp", tcb_floors=["Milan:snp=2"], **terms)
    attester = TsmAttester(FakeTsm(amd, **{"measurement": IMAGE} | fields))
    assert Asker(site, path, attester).failed_checks() == checks
    assert [grant.measurement for grant in site.ledger.grants()] == ([] if checks else [IMAGE])


def test_8_and_9_a_hardware_licence_takes_neither_simulated_evidence_nor_an_unpinned_root(site):
    _, path = site.issue(tee="sev-snp", measurements=[IMAGE])
    assert Asker(site, path).failed_checks() == [Check.TEE_KIND]
    unpinned = TsmAttester(FakeTsm(FakeAmd(), measurement=IMAGE))
    assert Check.AUTHENTICITY in Asker(site, path, unpinned).failed_checks()


def test_10_genuine_evidence_cannot_carry_the_hosts_own_key(site, amd):
    _, path = site.issue(tee="sev-snp", measurements=[IMAGE])
    asker = Asker(site, path, TsmAttester(FakeTsm(amd, measurement=IMAGE)))
    genuine = asker.request().request.evidence
    assert asker.failed_checks(
        asker.request().request.model_copy(update={"evidence": genuine})
    ) == [10]


def test_an_identical_request_gets_the_stored_grant_and_no_second_debit_until_revoked(site):
    license_id, path = site.issue(tokens=1000, lease_tokens=300)
    asker = Asker(site, path)
    request = asker.request().request
    with ThreadPoolExecutor(8) as pool:
        answers = set(pool.map(lambda _: asker.granter.decide(request).to_bytes(), range(8)))
    assert len(answers) == 1
    assert site.state(license_id).spent == 300
    site.ledger.revoke(license_id)
    assert Check.REVOCATION in asker.failed_checks(request)


def test_14_racing_enclaves_cannot_overspend(site):
    license_id, path = site.issue(tokens=1000, lease_tokens=300)
    askers = [Asker(site, path, ledger=semiopen.Licensing(site.broker_home)) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        results = sorted(pool.map(Asker.failed_checks, askers))
    assert results == [[]] * 4 + [[Check.ALLOWANCE]] * 12
    assert [grant.tokens for grant in site.ledger.grants()] == [300, 300, 300, 100]
    assert site.state(license_id).spent == 1000


def test_a_renewal_tops_up_to_one_lease_and_extends_time_even_with_the_allowance_gone(site):
    asker = Asker(site, site.issue(tokens=400, lease_tokens=300, lease_time="1h")[1])
    leases = [asker.lease(unused=unused) for unused in (0, 300, 250, 10, 5)]
    assert [(each.number, each.tokens, each.seconds) for each in leases] == [
        (1, 300, 3600),
        (2, 0, 3600),
        (3, 50, 3600),
        (4, 50, 3600),
        (5, 0, 3600),
    ]
    assert asker.failed_checks(unused=0) == [Check.ALLOWANCE]


def test_14_a_newcomer_cannot_claim_tokens_to_get_a_key_from_a_spent_licence(site):
    _, path = site.issue(tokens=10, lease_tokens=10)
    Asker(site, path).lease()
    assert Asker(site, path).failed_checks(unused=5) == [Check.ALLOWANCE]


def test_15_only_an_enclaves_own_statement_returns_tokens_and_only_once(site):
    license_id, path = site.issue(tokens=1000, lease_tokens=300)
    asker, stranger = Asker(site, path), Asker(site, path)
    asker.lease()
    with pytest.raises(semiopen.GrantError, match="granted nothing"):
        asker.granter.settle(stranger.statement(0))
    honest = asker.statement(120)
    payload = {"unverified_payload": asker.statement(0).usage.unverified_payload}
    with pytest.raises(semiopen.IntegrityError):
        asker.granter.settle(
            honest.model_copy(update={"usage": honest.usage.model_copy(update=payload)})
        )
    assert site.state(license_id).spent == 300

    assert [asker.granter.settle(each) for each in (honest, honest, asker.statement(0))] == [
        180
    ] * 3
    assert site.state(license_id).spent == 120
    assert [grant.returned for grant in site.ledger.grants(license_id)] == [180]
    assert asker.failed_checks() == [Check.RUNNING]


def test_the_log_entry_and_the_debit_are_one_transaction(site, monkeypatch):
    license_id, path = site.issue()
    monkeypatch.setattr(Account, "_spend", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Asker(site, path).lease()
    assert (site.ledger.grants(), site.state(license_id).spent) == ([], 0)


def test_a_grant_does_not_read_an_unchanged_key_store_again(site, monkeypatch):
    asker = Asker(site, site.issue()[1])
    read = mock.Mock(wraps=vault.read_capped)
    monkeypatch.setattr(vault, "read_capped", read)
    assert asker.failed_checks() == []
    assert read.call_count == 0


def test_a_lease_never_outlasts_its_licence(site):
    assert 0 < Asker(site, site.issue(expires="10m", lease_time="1h")[1]).lease().seconds <= 600


def test_the_ledger_is_owner_only_and_refuses_a_newer_schema(site):
    path = site.broker_home / "ledger.sqlite3"
    assert path.stat().st_mode & 0o777 == 0o600
    with sqlite3.connect(path) as database:
        database.execute("UPDATE about SET schema_version = 99")
    with pytest.raises(semiopen.NewerFormatError, match="schema version 99"):
        semiopen.Licensing(site.broker_home)


def test_usage_and_used_nonces_move_with_an_export_and_the_builder_then_refuses(site):
    path = site.folder / "license.json"
    terms = {"customer": "Acme", "expires": "9d", "tokens": 1000, "lease_tokens": 300}
    license_id = site.builder.issue(site.package, path, **terms, **SIMULATED).terms.license_id
    at_builder = Asker(site, path, ledger=site.builder)
    first, second, *_ = at_builder.license.nonces
    at_builder.lease(nonce=first)
    site.transfer()
    assert at_builder.failed_checks(nonce=second) == [Check.LICENSE]

    at_broker = Asker(site, path)
    assert at_broker.failed_checks(nonce=first) == [Check.NONCE]
    assert at_broker.lease(nonce=second).license_tokens_left == 400
    assert at_broker.granter.settle(at_builder.statement(used=200)) == 100
    with pytest.raises(semiopen.LicenseError, match="still works: it has moved"):
        site.builder.revoke(license_id)
    site.transfer()
    state = site.state(license_id)
    assert (state.spent, state.status(time.time())) == (500, "revoked")


def test_a_later_export_revives_nothing_in_a_fresh_ledger_unless_told(site):
    old_id, _ = site.issue()
    site.ledger.revoke(old_id)
    site.transfer()
    assert site.state(old_id).revoked_at
    (site.broker_home / "ledger.sqlite3").unlink()
    site.ledger = semiopen.Licensing(site.broker_home)
    with pytest.warns(semiopen.SemiOpenWarning, match="left out: 1"):
        new_id, _ = site.issue()
    assert [state.terms.license_id for state in site.ledger.licenses()] == [new_id]
    site.builder.export_keys(site.package, site.folder / "again.json")
    assert site.ledger.import_keys(site.folder / "again.json", reopen=True) == 2


def test_a_doomed_request_sets_off_no_download(site, amd):
    license_id, path = site.issue(tee="sev-snp", measurements=[IMAGE])
    site.ledger.revoke(license_id)
    asker = Asker(site, path, TsmAttester(FakeTsm(amd, measurement=OTHER_IMAGE)))
    asker.granter._verifier = None
    assert asker.failed_checks() == [Check.REVOCATION, Check.MEASUREMENT]


def test_a_used_nonce_is_answered_by_file_so_that_the_enclave_asks_again(site):
    asker = Asker(site, site.issue(broker=None)[1])
    nonce = asker.license.nonces[0]
    assert asker.lease(nonce=nonce).transit_seconds > 86_400 > asker.lease().transit_seconds
    pending = asker.request(nonce=nonce)
    (site.folder / "request.json").write_bytes(pending.request.to_bytes())
    with pytest.raises(semiopen.RefusalError, match="will make a new request"):
        site.ledger.grant(site.folder / "request.json", site.folder / "answer.json", download=False)
    with pytest.raises(semiopen.RefusalError, match="Check 5"):
        pending.accept((site.folder / "answer.json").read_bytes())
