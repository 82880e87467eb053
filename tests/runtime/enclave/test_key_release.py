"""The request and the grant, between the real granter and the enclave's side."""

import base64
import time

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Answer, Evidence, SignedGrant
from semiopen.formats.package.signed import open_package
from semiopen.formats.signing import SigningKey
from semiopen.runtime.enclave.attestation.attesters import SimulatedAttester
from semiopen.runtime.enclave.lease.key_request import Identity, KeyRequest
from semiopen.vendor_sdk.granting.local_granter import LocalGranter


@pytest.fixture
def signed(package):
    return open_package(package)


@pytest.fixture
def granter(signed):
    return LocalGranter(semiopen.KeyStore()._keyring, signed.manifest.seal_id)


@pytest.fixture
def ask(signed, granter):
    def ask(root=signed.manifest.root):
        return KeyRequest(Identity(signed, root, None, SimulatedAttester()), granter.challenge())

    return ask


def failed_checks(granter, request):
    answer = Answer.parse(granter.exchange(request.to_bytes()), "Answer")
    assert (answer.granted is None) == bool(answer.failures)
    return [failure.check for failure in answer.failures]


def test_the_key_arrives_wrapped_and_is_accepted_once(signed, granter, ask):
    pending = ask()
    answer = granter.exchange(pending.request.to_bytes())
    key = semiopen.KeyStore()._keyring.seal(signed.manifest.seal_id)[1]
    payload = Answer.parse(answer, "Answer").granted.grant.unverified_payload
    assert base64.b64encode(key)[:40] not in payload
    assert pending.accept(answer).key == key
    with pytest.raises(semiopen.GrantError, match="answered already"):
        pending.accept(answer)


def test_a_nonce_is_good_once(granter, ask):
    request = ask().request
    assert failed_checks(granter, request) == []
    assert failed_checks(granter, request) == [5]


@pytest.mark.parametrize(
    ("change", "checks"),
    [
        ({"nonce": "00" * 16}, [5, 10]),
        ({"root_fingerprint": "00" * 32}, [6, 10]),
        ({"package_id": "00" * 16}, [7, 10]),
        ({"seal_id": "00" * 16}, [7, 10]),
        ({"manifest_sha256": "00" * 32}, [7, 10]),
        ({"hpke_key": bytes(range(32))}, [10]),
        ({"tls_certificate_sha256": "00" * 32}, [10]),
        ({"license_sha256": "00" * 32}, [1, 10]),
        ({"enclave_key": b"other"}, [10]),
        ({"unused_tokens": 1}, [10]),
    ],
)
def test_the_evidence_binds_every_claim_and_every_failure_is_listed(granter, ask, change, checks):
    request = ask().request
    changed = request.model_copy(update={"claims": request.claims.model_copy(update=change)})
    assert failed_checks(granter, changed) == checks


def test_the_local_granter_serves_no_hardware_it_cannot_verify(granter, ask):
    request = ask().request
    evidence = Evidence(tee="sev-snp", report=request.evidence.report)
    assert failed_checks(granter, request.model_copy(update={"evidence": evidence})) == [8]


def test_the_enclave_accepts_only_the_answer_to_its_own_request(granter, ask):
    with pytest.raises(semiopen.GrantError, match="another request"):
        ask().accept(granter.exchange(ask().request.to_bytes()))


def test_the_enclave_refuses_a_package_of_another_root(ask):
    with pytest.raises(semiopen.SignerError, match="the enclave's root key"):
        ask(root=SigningKey.generate().public)


def test_a_grant_needs_a_certified_key_that_has_not_expired(signed, granter, ask, monkeypatch):
    pending = ask()
    answer = granter.exchange(pending.request.to_bytes())
    granted = Answer.parse(answer, "Answer").granted
    stranger = SigningKey.generate().sign(granted.open(signed.manifest.root))
    forged = Answer(granted=SignedGrant(grant=stranger, certificate=granted.certificate))
    with pytest.raises(semiopen.SignerError):
        pending.accept(forged.to_bytes())
    later = time.time() + 400 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(semiopen.GrantError, match="out of date"):
        pending.accept(answer)
