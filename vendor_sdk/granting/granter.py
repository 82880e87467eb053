"""Deciding a licensed request, whether it came over HTTP or as a file."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from semiopen.formats.documents import Document
from semiopen.formats.errors import GrantError, MissingKeyError, SemiOpenError
from semiopen.formats.licensing.key_release import (
    MAX_TRANSIT_SECONDS,
    Answer,
    Challenge,
    Check,
    HolderProof,
    Inquiry,
    Lease,
    Request,
    Standing,
    Statement,
    Usage,
)
from semiopen.formats.licensing.license import Terms, terms_sha256
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.evidence.verifier import EvidenceVerifier
from semiopen.vendor_sdk.granting import nonces
from semiopen.vendor_sdk.granting.grant_signing import Failures, SealKeys
from semiopen.vendor_sdk.granting.request_checks import all_spent, check_evidence, check_in_force
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.records import LicenseState

_log = logging.getLogger("semiopen.broker")

_HTTP_TRANSIT_SECONDS = 60
_DOWNLOADS_PER_LICENSE = 4


class Granter:
    """Safe across threads."""

    def __init__(self, home: Home, download: bool) -> None:
        self._keyring, self._ledger = home.keyring, home.ledger
        self._keyring_lock = threading.Lock()
        self._offline_verifier = EvidenceVerifier(home.folder / "evidence", download=False)
        self._verifier = EvidenceVerifier(home.folder / "evidence", download=download)
        self._download_slots: dict[str, threading.Semaphore] = {}

    def challenge(self) -> Challenge:
        return Challenge(nonce=nonces.new_nonce(self._ledger.nonce_key, int(time.time())))

    def check_health(self) -> None:
        """Raises unless the key store and the ledger can be read, and grants can be signed."""
        with self._keyring_lock:
            catalog = self._keyring.read().catalog
            in_use = catalog.seals.keys() - catalog.retired.keys()
            for root in {catalog.seals[seal_id].root for seal_id in in_use}:
                self._keyring.grant_key(root)
        self._ledger.check_health()

    def decide(self, request: Request) -> Answer:
        now, failures = int(time.time()), Failures()
        enclave_key = PublicKey.load(request.claims.enclave_key, "The request's enclave_key")
        # A stranger learns nothing more, and sets off no download.
        claims = request.claims
        has_terms = request.terms and terms_sha256(request.terms) == claims.license_sha256
        proven = HolderProof(request_sha256=claims.request_sha256)
        state = self._holders_license(
            claims.license_sha256 if has_terms else None, request.holder_proof, proven, failures
        )
        if state is None:
            return failures.answer()
        terms = state.terms
        if keys := self._keys_for(claims.seal_id, terms, failures):
            keys.check(claims, failures)
        with self._ledger.account(terms.license_id) as account:
            if keys and (stored := _stored_answer(account, request, now)):
                return stored
            self._check_account(account, request, enclave_key, now, early := Failures())
        with self._verifier_for(terms.license_id, is_doomed=bool(early or failures)) as verifier:
            hardware = check_evidence(verifier, request, terms, now, failures)  # Outside the lock.

        with self._ledger.account(terms.license_id) as account:
            if keys and (stored := _stored_answer(account, request, now)):
                return stored
            leases = self._check_account(account, request, enclave_key, now, failures)
            if failures or keys is None:
                _log.info("Refused %s: %s", terms.license_id, " ".join(map(str, failures)))
                return failures.answer()
            state, is_online = account.state(), self._is_fresh(claims.nonce, now)
            transit = _HTTP_TRANSIT_SECONDS if is_online else MAX_TRANSIT_SECONDS
            seconds_left = min(state.terms.expires, keys.certified.not_after) - now
            lease = _next_lease(state, leases + 1, claims.unused_tokens, transit, seconds_left)
            answer = keys.grant(request, lease, now)
            account.debit(request, enclave_key, hardware, lease, answer, now)
        _log.info("Granted %s %d tokens for %d s.", terms.license_id, lease.tokens, lease.seconds)
        return answer

    def settle(self, statement: Statement) -> int:
        """Return what a stopped enclave did not use. A repeat gives the same figure, once only."""
        with self._ledger.account(statement.license_id) as account:
            enclave = account.enclave(statement.usage.signatures[0].keyid)
            if enclave is None:
                raise GrantError("This ledger has granted nothing to the statement's enclave.")
            usage = PublicKey(enclave.key).open(statement.usage, Usage, "The statement")
            if usage.license_id != statement.license_id:
                raise GrantError("The statement was signed for another licence.")
            if enclave.returned is not None:
                return enclave.returned
            if account.state().moved_at is not None:
                raise GrantError("The licence has moved to a broker, and this ledger is closed.")
            returned = account.settle(enclave, usage.used_tokens)
        _log.info("Returned %d tokens to %s.", returned, statement.license_id)
        return returned

    def standing(self, signed: Envelope) -> Standing:
        """Every check that needs no evidence, for the licence's holder. Nothing is debited."""
        now, failures = int(time.time()), Failures()
        inquiry = Inquiry.parse(signed.unverified_payload, "The inquiry")
        state = self._holders_license(inquiry.license_sha256, signed, inquiry, failures)
        is_fresh = self._is_fresh(inquiry.nonce, now)
        failures.require(Check.NONCE, is_fresh or not state, "The nonce is unknown or stale.")
        if state is None or not is_fresh:
            return Standing(failures=list(failures), time=now)
        check_in_force(state, now, failures)
        self._keys_for(inquiry.seal_id, state.terms, failures)
        failures.require(Check.ALLOWANCE, state.tokens_left, all_spent(state.terms))
        return Standing(
            failures=list(failures),
            time=now,
            expires=state.terms.expires,
            tokens=state.terms.tokens,
            tokens_left=state.tokens_left,
        )

    def _holders_license(
        self, digest: str | None, proof: Envelope | None, proven: Document, failures: Failures
    ) -> LicenseState | None:
        """The licence with these terms, if `proof` is its holder's signature on `proven`."""
        with self._ledger.transaction() as books:
            state = books.license_with_terms(digest)
        failures.require(Check.LICENSE, state, "The licence is not in this ledger.")
        if state is None:
            return None
        holder = PublicKey(state.terms.holder_key)
        try:
            is_holders = proof is not None and holder.open(proof, type(proven), "It") == proven
        except SemiOpenError:
            is_holders = False
        failures.require(Check.HOLDER, is_holders, "The licence's holder did not sign the request.")
        return state if is_holders else None

    def _keys_for(self, seal_id: str, terms: Terms, failures: Failures) -> SealKeys | None:
        reason = f"The licence is for another package or seal: {terms.name} {terms.version}."
        failures.require(Check.PACKAGE, seal_id in terms.seal_ids, reason)
        if seal_id not in terms.seal_ids:
            return None
        try:
            with self._keyring_lock:
                if keys := SealKeys.load(self._keyring, seal_id):
                    return keys
            failures.require(Check.RETIREMENT, False, "The vendor has retired this seal.")
        except MissingKeyError as error:
            _log.error("%s", error)
            failures.require(Check.PACKAGE, False, "The keys for this seal are missing or expired.")
        return None

    @contextmanager
    def _verifier_for(self, license_id: str, is_doomed: bool) -> Iterator[EvidenceVerifier]:
        """A download takes seconds, so no one licence may keep every thread waiting for one."""
        slots = self._download_slots.setdefault(
            license_id, threading.Semaphore(_DOWNLOADS_PER_LICENSE)
        )
        if is_doomed or not slots.acquire(blocking=False):
            yield self._offline_verifier
            return
        try:
            yield self._verifier
        finally:
            slots.release()

    def _check_account(
        self,
        account: Account,
        request: Request,
        enclave_key: PublicKey,
        now: int,
        failures: Failures,
    ) -> int:
        """Returns the number of leases that this enclave has had."""
        claims, state = request.claims, account.state()
        check_in_force(state, now, failures)
        is_issued = account.has_unused_nonce(claims.nonce) or self._is_fresh(claims.nonce, now)
        is_taken = account.was_granted(claims.nonce)
        enclave = account.enclave(enclave_key.fingerprint)
        for check, passed, reason in (
            (Check.NONCE, is_issued and not is_taken, "The nonce is unknown, stale or used."),
            (
                Check.ALLOWANCE,
                # Tokens that an enclave still holds are paid for, and it may have time to use them.
                state.tokens_left or (claims.unused_tokens and enclave),
                all_spent(state.terms),
            ),
            (Check.RUNNING, not enclave or enclave.returned is None, "This enclave has stopped."),
        ):
            failures.require(check, passed, reason)
        return enclave.leases if enclave else 0

    def _is_fresh(self, nonce: str, now: int) -> bool:
        return nonces.is_fresh(self._ledger.nonce_key, nonce, now)


def _stored_answer(account: Account, request: Request, now: int) -> Answer | None:
    """Only that enclave can open it, and only once, so a repeat needs no second debit."""
    stored = account.stored_answer(request)
    if stored is None or account.state().status(now) in ("revoked", "expired"):
        return None
    return Answer.parse(stored, "The ledger's grant")


def _next_lease(
    state: LicenseState, number: int, carried: int, transit: int, seconds_left: int
) -> Lease:
    terms = state.terms
    # Topped up to one lease, never added to it, so that a crash can lose no more than one.
    tokens = min(state.tokens_left, max(0, terms.lease_tokens - carried))
    return Lease(
        number=number,
        tokens=tokens,
        seconds=min(terms.lease_seconds, seconds_left),
        transit_seconds=transit,
        license_id=terms.license_id,
        lease_tokens=terms.lease_tokens,
        lease_seconds=terms.lease_seconds,
        license_tokens=terms.tokens,
        license_tokens_left=state.tokens_left - tokens,
        license_expires=terms.expires,
    )
