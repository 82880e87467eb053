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
    Request,
    Standing,
    Statement,
    Usage,
)
from semiopen.formats.licensing.license import terms_sha256
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.evidence.verifier import EvidenceVerifier
from semiopen.vendor_sdk.granting import nonces
from semiopen.vendor_sdk.granting.grant_signing import Failures, SealKeys
from semiopen.vendor_sdk.granting.lease_sizes import next_lease, tokens_to_hold
from semiopen.vendor_sdk.granting.request_checks import check_evidence, check_in_force, none_left
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import AttestedHardware, LicenseState

_log = logging.getLogger("semiopen.broker")

_HTTP_TRANSIT_SECONDS = 60
_DOWNLOADS_PER_LICENSE = 4
# A request that fails only these is a true report of use all the same.
_OF_STANDING = {Check.REVOCATION, Check.EXPIRY, Check.ALLOWANCE}


class Granter:
    """Safe across threads."""

    def __init__(self, home: Home, download: bool) -> None:
        self._keyring, self._ledger = home.keyring, home.ledger
        self._offline_verifier = EvidenceVerifier(home.folder / "evidence", download=False)
        self._verifier = EvidenceVerifier(home.folder / "evidence", download=download)
        self._download_slots: dict[str, threading.Semaphore] = {}

    def challenge(self) -> Challenge:
        return Challenge(nonce=nonces.new_nonce(self._ledger.nonce_key, int(time.time())))

    def check_health(self) -> None:
        """Raises unless grants can be signed, and entered in the ledger."""
        for root in self._keyring.grant_key_ends():
            self._keyring.grant_key(root)
        if not self._keyring.read().catalog.seals:
            with self._ledger.reading() as books:
                if books.has_licenses():
                    raise MissingKeyError(
                        f"The ledger has licences, but {self._keyring.home} has no content key.",
                        "Run `semiopen broker sync` on the builder, or `keys restore` here.",
                    )
        self._ledger.check_health()

    def decide(self, request: Request) -> Answer:
        now, failures = int(time.time()), Failures()
        enclave_key = PublicKey.load(request.claims.enclave_key, "The request's enclave_key")
        # A stranger learns nothing more, and sets off no download.
        claims = request.claims
        has_terms = request.terms and terms_sha256(request.terms) == claims.license_sha256
        proven = HolderProof(request_sha256=claims.request_sha256)
        with self._ledger.reading() as books:
            digest = claims.license_sha256 if has_terms else None
            state = _holders_license(books, digest, request.holder_proof, proven, failures)
            if state is None:
                return failures.answer()
            terms, account = state.terms, books.account(state.terms.license_id)
            if keys := self._keys_for(books, claims.seal_id, state, failures):
                keys.check(claims, failures)
                if stored := _stored_answer(account, state, request, enclave_key, now):
                    return stored
            self._check_account(account, state, request, enclave_key, now, early := Failures())
        with self._verifier_for(terms.license_id, is_doomed=bool(early or failures)) as verifier:
            hardware = check_evidence(verifier, request, terms, now, failures)  # Outside the lock.

        with self._ledger.account(terms.license_id) as account:
            state = account.state()  # It may have changed, and someone else may have written it.
            if keys:
                state.require_signed_by(keys.record.root)
                if stored := _stored_answer(account, state, request, enclave_key, now):
                    return stored
            self._check_account(account, state, request, enclave_key, now, failures)
            if keys and not failures:
                return self._grant(account, keys, request, enclave_key, hardware, now)
            is_report = {failure.check for failure in failures} <= _OF_STANDING
            if is_report and account.enclave(enclave_key.fingerprint):
                account.note_use(claims, enclave_key, now)
        _log.info("Refused %s: %s", terms.license_id, " ".join(map(str, failures)))
        return failures.answer()

    def _grant(
        self,
        account: Account,
        keys: SealKeys,
        request: Request,
        enclave_key: PublicKey,
        hardware: AttestedHardware,
        now: int,
    ) -> Answer:
        claims = request.claims
        enclave = account.note_use(claims, enclave_key, now)
        state, is_online = account.state(), self._is_fresh(claims.nonce, now)
        state.require_signed_by(keys.record.root)
        # Topped up and never added to, so that a crash can lose no more than one lease.
        top_up = tokens_to_hold(state.terms.lease_tokens, claims, is_online) - claims.unused_tokens
        transit = _HTTP_TRANSIT_SECONDS if is_online else MAX_TRANSIT_SECONDS
        seconds_left = min(state.terms.expires, keys.certified.not_after) - now
        lease = next_lease(state, enclave.leases + 1, top_up, transit, seconds_left)
        answer = keys.grant(request, lease, now)
        # Only a carried answer starts its lease much later than now.
        ends_at = now + lease.seconds + (0 if is_online else transit)
        account.debit(request, enclave, hardware, lease, answer, now, ends_at)
        _log.info("Granted %s %d tokens for %d s.", lease.license_id, lease.tokens, lease.seconds)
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
            returned = account.settle(enclave, usage.used_tokens, int(time.time()))
        _log.info("Returned %d tokens to %s.", returned, statement.license_id)
        return returned

    def standing(self, signed: Envelope) -> Standing:
        """Every check that needs no evidence, for the licence's holder. Nothing is debited."""
        now, failures = int(time.time()), Failures()
        inquiry = Inquiry.parse(signed.unverified_payload, "The inquiry")
        is_fresh = self._is_fresh(inquiry.nonce, now)
        with self._ledger.reading() as books:
            state = _holders_license(books, inquiry.license_sha256, signed, inquiry, failures)
            failures.require(Check.NONCE, is_fresh or not state, "The nonce is unknown or stale.")
            if state is None or not is_fresh:
                return Standing(failures=list(failures), time=now)
            check_in_force(state, now, failures)
            self._keys_for(books, inquiry.seal_id, state, failures)
            if not state.tokens_left:
                totals = books.account(state.terms.license_id).totals(now)
                failures.require(Check.ALLOWANCE, False, none_left(totals))
        self._ledger.check_health()  # A licence in good standing is no use if no grant can be made.
        return Standing(
            failures=list(failures),
            time=now,
            expires=state.terms.expires,
            tokens=state.terms.tokens,
            tokens_left=state.tokens_left,
        )

    def _keys_for(
        self, books: Books, seal_id: str, state: LicenseState, failures: Failures
    ) -> SealKeys | None:
        terms = state.terms
        reason = f"The licence is for another package or seal: {terms.name} {terms.version}."
        failures.require(Check.PACKAGE, seal_id in terms.seal_ids, reason)
        if seal_id not in terms.seal_ids:
            return None
        try:
            keys = None if books.is_retired(seal_id) else SealKeys.load(self._keyring, seal_id)
        except MissingKeyError as error:
            _log.error("%s", error)
            failures.require(Check.PACKAGE, False, "The keys for this seal are missing or expired.")
            return None
        failures.require(Check.RETIREMENT, keys, "The vendor has retired this seal.")
        if keys:
            # Whoever can write to the database must not be able to write a licence.
            state.require_signed_by(keys.record.root)
        return keys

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
        state: LicenseState,
        request: Request,
        enclave_key: PublicKey,
        now: int,
        failures: Failures,
    ) -> None:
        claims = request.claims
        check_in_force(state, now, failures)
        is_issued = self._is_fresh(claims.nonce, now) or account.has_unused_nonce(claims.nonce)
        is_unused = is_issued and not account.was_granted(claims.nonce)
        failures.require(Check.NONCE, is_unused, "The nonce is unknown, stale or used.")
        enclave = account.enclave(enclave_key.fingerprint)
        # Tokens that an enclave still holds are paid for, and it may have time to use them.
        if not (state.tokens_left or (claims.unused_tokens and enclave)):
            failures.require(Check.ALLOWANCE, False, none_left(account.totals(now)))
        is_running = not enclave or enclave.returned is None
        failures.require(Check.RUNNING, is_running, "This enclave has stopped.")

    def _is_fresh(self, nonce: str, now: int) -> bool:
        return nonces.is_fresh(self._ledger.nonce_key, nonce, now)


def _holders_license(
    books: Books, digest: str | None, proof: Envelope | None, proven: Document, failures: Failures
) -> LicenseState | None:
    """The licence with these terms, if `proof` is its holder's signature on `proven`."""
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


def _stored_answer(
    account: Account, state: LicenseState, request: Request, enclave_key: PublicKey, now: int
) -> Answer | None:
    """Only that enclave can open it, and only once, so a repeat needs no second debit."""
    stored = account.stored_answer(request, enclave_key)
    if stored is None or state.status(now) in ("revoked", "expired"):
        return None
    return Answer.parse(stored, "The ledger's grant")
