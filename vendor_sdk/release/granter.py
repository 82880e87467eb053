"""Deciding a licensed request, whether it came over HTTP or as a file."""

import datetime
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sql
from sqlalchemy.dialects.sqlite import insert

from semiopen.formats.errors import GrantError, MissingKeyError, SemiOpenError
from semiopen.formats.license import Terms, terms_sha256
from semiopen.formats.release import (
    SIMULATED,
    Answer,
    Challenge,
    Check,
    HolderProof,
    Lease,
    Request,
    Statement,
    Usage,
)
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.evidence import EvidenceVerifier, policy_failures
from semiopen.vendor_sdk.keys.store import KeyStore
from semiopen.vendor_sdk.release import nonces
from semiopen.vendor_sdk.release.accounts import LicenseState, require_license, update_account
from semiopen.vendor_sdk.release.grants import Failures, SealKeys
from semiopen.vendor_sdk.release.ledger import Ledger, enclaves, grants, offline_nonces, revisions

_log = logging.getLogger("semiopen.broker")

_HTTP_TRANSIT_SECONDS = 60
_AIR_GAP_TRANSIT_SECONDS = 30 * 86_400
_DOWNLOADS_PER_LICENSE = 4


@dataclass(frozen=True)
class _Machine:
    measurement: str | None = None
    chip_id: str | None = None


class Granter:
    """Safe across threads."""

    def __init__(self, store: KeyStore, ledger: Ledger, download: bool) -> None:
        self._store = store
        self._store_lock = threading.Lock()
        self._ledger = ledger
        self._offline_verifier = EvidenceVerifier(store.home / "evidence", download=False)
        self._verifier = EvidenceVerifier(store.home / "evidence", download=download)
        self._download_slots: dict[str, threading.Semaphore] = {}

    def challenge(self) -> Challenge:
        return Challenge(nonce=nonces.new_nonce(self._ledger.nonce_key, int(time.time())))

    def check_health(self) -> None:
        """Raises unless the key store and the ledger can be read, and grants can be signed."""
        with self._store_lock:
            for root in {seal.root for seal in self._store._read().catalog.seals.values()}:
                self._store._grant_key(root)
        with self._ledger.transaction() as database:
            database.execute(sql.select(revisions.c.sha256).limit(1))

    def decide(self, request: Request) -> Answer:
        now, failures = int(time.time()), Failures()
        enclave_key = PublicKey.load(request.claims.enclave_key, "The request's enclave_key")
        # A stranger learns nothing more, and sets off no download.
        state = self._holders_license(request, failures)
        if state is None:
            return failures.answer()
        terms = state.terms
        with self._ledger.transaction() as database:
            if stored := self._stored_answer(database, request, terms.license_id, now):
                return stored
            self._check_account(database, request, state, enclave_key, now, early := Failures())
        keys = self._check_package(request, terms, failures)
        with self._verifier_for(terms.license_id, is_doomed=bool(early or failures)) as verifier:
            machine = _check_evidence(verifier, request, terms, now, failures)  # Outside the lock.

        with self._ledger.transaction() as database:
            if stored := self._stored_answer(database, request, terms.license_id, now):
                return stored
            state = require_license(database, terms.license_id)
            leases = self._check_account(database, request, state, enclave_key, now, failures)
            if failures or keys is None:
                _log.info("Refused %s: %s", terms.license_id, " ".join(map(str, failures)))
                return failures.answer()
            is_online = nonces.is_fresh(self._ledger.nonce_key, request.claims.nonce, now)
            transit = _HTTP_TRANSIT_SECONDS if is_online else _AIR_GAP_TRANSIT_SECONDS
            lease = _next_lease(state, leases + 1, request.claims.unused_tokens, transit, now)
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

    def _holders_license(self, request: Request, failures: Failures) -> LicenseState | None:
        digest = request.claims.license_sha256
        state = None
        if request.terms is not None and terms_sha256(request.terms) == digest:
            with self._ledger.transaction() as database:
                query = sql.select(revisions.c.license_id).where(revisions.c.sha256 == digest)
                if license_id := database.execute(query).scalar():
                    state = require_license(database, license_id)
        failures.require(Check.LICENSE, state, "The licence is not in this ledger.")
        if state is None:
            return None
        try:
            is_holders = request.holder_proof is not None and (
                PublicKey(state.terms.holder_key)
                .open(request.holder_proof, HolderProof, "The holder's proof")
                .request_sha256
                == request.claims.request_sha256
            )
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

    def _check_package(self, request: Request, terms: Terms, failures: Failures) -> SealKeys | None:
        claims = request.claims
        is_covered = claims.package_id == terms.package_id and claims.seal_id in terms.seal_ids
        reason = f"The licence is for another package or seal: {terms.name} {terms.version}."
        failures.require(Check.PACKAGE, is_covered, reason)
        if not is_covered:
            return None
        try:
            with self._store_lock:
                keys = SealKeys.load(self._store, claims.seal_id)
        except MissingKeyError as error:
            _log.error("%s", error)
            failures.require(Check.PACKAGE, False, "The keys for this seal are missing or expired.")
            return None
        keys.check(claims, failures)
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
        database: sql.Connection,
        request: Request,
        state: LicenseState,
        enclave_key: PublicKey,
        now: int,
        failures: Failures,
    ) -> int:
        """Returns the number of leases that this enclave has had."""
        claims, terms = request.claims, state.terms
        end = datetime.datetime.fromtimestamp(terms.expires, datetime.UTC)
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
            (Check.LICENSE, state.moved_at is None, "The licence has moved to a broker's ledger."),
            (Check.REVOCATION, state.revoked_at is None, "The licence is revoked."),
            (
                Check.EXPIRY,
                now < terms.expires,
                f"The licence expired at {end:%Y-%m-%d %H:%M} UTC.",
            ),
            (Check.NONCE, is_issued and not taken.first(), "The nonce is unknown, stale or used."),
            (
                Check.ALLOWANCE,
                # Tokens that an enclave still holds are paid for, and it may have time to use them.
                state.tokens_left or (claims.unused_tokens and enclave),
                f"The licence's {terms.tokens:,} tokens are spent.",
            ),
            (Check.RUNNING, not enclave or enclave.returned is None, "This enclave has stopped."),
        ):
            failures.require(check, passed, reason)
        return int(enclave.leases) if enclave else 0


def _check_evidence(
    verifier: EvidenceVerifier, request: Request, terms: Terms, now: int, failures: Failures
) -> _Machine:
    evidence, machine = request.evidence, _Machine()
    reason = f"The licence permits {' and '.join(terms.tees)}, not {evidence.tee}."
    failures.require(Check.TEE_KIND, evidence.tee in terms.tees, reason)
    if evidence.tee == SIMULATED:
        report_data: str | None = evidence.report.hex()
    elif terms.hardware is None:
        return machine
    else:
        appraisal = verifier.appraise(evidence, now)
        found = policy_failures(appraisal, terms.hardware)
        for check, reasons in (
            (Check.AUTHENTICITY, appraisal.failures),
            (Check.MEASUREMENT, found.measurement),
            (Check.CHIP, found.chip),
            (Check.TCB, found.tcb),
        ):
            failures.require(check, not reasons, " ".join(reasons))
        report_data = appraisal.report_data
        machine = _Machine(appraisal.measurement, appraisal.chip_id)
    is_bound = report_data == request.claims.report_data.hex()
    failures.require(Check.BINDING, is_bound, "The evidence does not bind these claims.")
    return machine


def _next_lease(state: LicenseState, number: int, carried: int, transit: int, now: int) -> Lease:
    terms = state.terms
    # Topped up to one lease, never added to it, so that a crash can lose no more than one.
    tokens = min(state.tokens_left, max(0, terms.lease_tokens - carried))
    return Lease(
        number=number,
        tokens=tokens,
        seconds=min(terms.lease_seconds, terms.expires - now),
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
    machine: _Machine,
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
