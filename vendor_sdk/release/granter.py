"""Deciding a licensed request, whether it came over HTTP or as a file."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sql
from sqlalchemy.dialects.sqlite import insert

from semiopen.formats.documents import Document
from semiopen.formats.errors import GrantError, MissingKeyError, SemiOpenError
from semiopen.formats.license import Terms, terms_sha256
from semiopen.formats.release import (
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
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.evidence import EvidenceVerifier
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.release import nonces
from semiopen.vendor_sdk.release.accounts import LicenseState, require_license, update_account
from semiopen.vendor_sdk.release.checks import Platform, all_spent, check_evidence, check_in_force
from semiopen.vendor_sdk.release.grants import Failures, SealKeys
from semiopen.vendor_sdk.release.ledger import Ledger, enclaves, grants, offline_nonces, revisions

_log = logging.getLogger("semiopen.broker")

_HTTP_TRANSIT_SECONDS = 60
_DOWNLOADS_PER_LICENSE = 4


class Granter:
    """Safe across threads."""

    def __init__(self, keyring: Keyring, ledger: Ledger, download: bool) -> None:
        self._keyring = keyring
        self._keyring_lock = threading.Lock()
        self._ledger = ledger
        self._offline_verifier = EvidenceVerifier(keyring.home / "evidence", download=False)
        self._verifier = EvidenceVerifier(keyring.home / "evidence", download=download)
        self._download_slots: dict[str, threading.Semaphore] = {}

    def challenge(self) -> Challenge:
        return Challenge(nonce=nonces.new_nonce(self._ledger.nonce_key, int(time.time())))

    def check_health(self) -> None:
        """Raises unless the key store and the ledger can be read, and grants can be signed."""
        with self._keyring_lock:
            catalog = self._keyring.read().catalog
            for root in {
                s.root for name, s in catalog.seals.items() if name not in catalog.retired
            }:
                self._keyring.grant_key(root)
        with self._ledger.transaction() as database:
            database.execute(sql.select(revisions.c.sha256).limit(1))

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
        with self._ledger.transaction() as database:
            if keys and (stored := self._stored_answer(database, request, terms.license_id, now)):
                return stored
            self._check_account(database, request, state, enclave_key, now, early := Failures())
        with self._verifier_for(terms.license_id, is_doomed=bool(early or failures)) as verifier:
            machine = check_evidence(verifier, request, terms, now, failures)  # Outside the lock.

        with self._ledger.transaction() as database:
            if keys and (stored := self._stored_answer(database, request, terms.license_id, now)):
                return stored
            state = require_license(database, terms.license_id)
            leases = self._check_account(database, request, state, enclave_key, now, failures)
            if failures or keys is None:
                _log.info("Refused %s: %s", terms.license_id, " ".join(map(str, failures)))
                return failures.answer()
            is_online = nonces.is_fresh(self._ledger.nonce_key, request.claims.nonce, now)
            transit = _HTTP_TRANSIT_SECONDS if is_online else MAX_TRANSIT_SECONDS
            seconds_left = min(state.terms.expires, keys.certified.not_after) - now
            lease = _next_lease(state, leases + 1, claims.unused_tokens, transit, seconds_left)
            answer = keys.grant(request, lease, now)
            _record(database, request, enclave_key, machine, lease, answer, now)
            update_account(database, terms.license_id, spent=state.spent + lease.tokens)
        _log.info("Granted %s %d tokens for %d s.", terms.license_id, lease.tokens, lease.seconds)
        return answer

    def settle(self, statement: Statement) -> int:
        """Return what a stopped enclave did not use. A repeat gives the same figure, once only."""
        mine = (
            enclaves.c.license_id == statement.license_id,
            enclaves.c.enclave == statement.usage.signatures[0].keyid,
        )
        with self._ledger.transaction() as database:
            row = database.execute(sql.select(enclaves).where(*mine)).first()
            if row is None:
                raise GrantError("This ledger has granted nothing to the statement's enclave.")
            usage = PublicKey(row.key).open(statement.usage, Usage, "The statement")
            if usage.license_id != statement.license_id:
                raise GrantError("The statement was signed for another licence.")
            if row.returned is not None:
                return int(row.returned)
            state = require_license(database, statement.license_id)
            if state.moved_at is not None:
                raise GrantError("The licence has moved to a broker, and this ledger is closed.")
            returned = max(0, int(row.granted) - usage.used_tokens)
            database.execute(enclaves.update().where(*mine).values(returned=returned))
            update_account(database, statement.license_id, spent=state.spent - returned)
        _log.info("Returned %d tokens to %s.", returned, statement.license_id)
        return returned

    def standing(self, signed: Envelope) -> Standing:
        """Every check that needs no evidence, for the licence's holder. Nothing is debited."""
        now, failures = int(time.time()), Failures()
        inquiry = Inquiry.parse(signed.unverified_payload, "The inquiry")
        state = self._holders_license(inquiry.license_sha256, signed, inquiry, failures)
        is_fresh = nonces.is_fresh(self._ledger.nonce_key, inquiry.nonce, now)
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
        with self._ledger.transaction() as database:
            query = sql.select(revisions.c.license_id).where(revisions.c.sha256 == digest)
            license_id = database.execute(query).scalar()
            state = require_license(database, license_id) if license_id else None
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
        self, database: sql.Connection, request: Request, license_id: str, now: int
    ) -> Answer | None:
        """Only that enclave can open it, and only once, so a repeat needs no second debit."""
        query = sql.select(grants.c.answer).where(
            grants.c.request_sha256 == request.claims.request_sha256
        )
        stored = database.execute(query).scalar()
        if stored is None or require_license(database, license_id).status(now) in (
            "revoked",
            "expired",
        ):
            return None
        return Answer.parse(stored, "The ledger's grant")

    def _keys_for(self, seal_id: str, terms: Terms, failures: Failures) -> SealKeys | None:
        reason = f"The licence is for another package or seal: {terms.name} {terms.version}."
        failures.require(Check.PACKAGE, seal_id in terms.seal_ids, reason)
        if seal_id not in terms.seal_ids:
            return None
        try:
            with self._keyring_lock:
                if seal_id not in self._keyring.catalog().retired:
                    return SealKeys.load(self._keyring, seal_id)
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
        database: sql.Connection,
        request: Request,
        state: LicenseState,
        enclave_key: PublicKey,
        now: int,
        failures: Failures,
    ) -> int:
        """Returns the number of leases that this enclave has had."""
        claims, terms = request.claims, state.terms
        check_in_force(state, now, failures)
        is_unused_offline = database.execute(
            sql.select(~offline_nonces.c.is_used).where(
                offline_nonces.c.license_id == terms.license_id,
                offline_nonces.c.nonce == claims.nonce,
            )
        ).scalar()
        is_issued = is_unused_offline or nonces.is_fresh(self._ledger.nonce_key, claims.nonce, now)
        taken = database.execute(sql.select(grants.c.id).where(grants.c.nonce == claims.nonce))
        enclave = database.execute(
            sql.select(enclaves).where(
                enclaves.c.license_id == terms.license_id,
                enclaves.c.enclave == enclave_key.fingerprint,
            )
        ).first()
        for check, passed, reason in (
            (Check.NONCE, is_issued and not taken.first(), "The nonce is unknown, stale or used."),
            (
                Check.ALLOWANCE,
                # Tokens that an enclave still holds are paid for, and it may have time to use them.
                state.tokens_left or (claims.unused_tokens and enclave),
                all_spent(terms),
            ),
            (Check.RUNNING, not enclave or enclave.returned is None, "This enclave has stopped."),
        ):
            failures.require(check, passed, reason)
        return int(enclave.leases) if enclave else 0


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


def _record(
    database: sql.Connection,
    request: Request,
    enclave_key: PublicKey,
    machine: Platform,
    lease: Lease,
    answer: Answer,
    now: int,
) -> None:
    owner = {"license_id": lease.license_id, "enclave": enclave_key.fingerprint}
    database.execute(
        grants.insert().values(
            **owner,
            request_sha256=request.claims.request_sha256,
            nonce=request.claims.nonce,
            lease=lease.number,
            tokens=lease.tokens,
            seconds=lease.seconds,
            issued_at=now,
            tee=request.evidence.tee,
            measurement=machine.measurement,
            chip_id=machine.chip_id,
            answer=answer.to_bytes(),
        )
    )
    database.execute(
        insert(enclaves)
        .values(**owner, key=enclave_key.der, leases=lease.number, granted=lease.tokens)
        .on_conflict_do_update(
            index_elements=list(owner),
            set_={"leases": lease.number, "granted": enclaves.c.granted + lease.tokens},
        )
    )
    database.execute(
        offline_nonces.update()
        .where(
            offline_nonces.c.license_id == lease.license_id,
            offline_nonces.c.nonce == request.claims.nonce,
        )
        .values(is_used=True)
    )
