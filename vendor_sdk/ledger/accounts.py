"""One licence's entry in the ledger, and all that can be done to it."""

import warnings
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.licensing.key_release import Answer, Lease, Request
from semiopen.formats.licensing.license import Terms, terms_sha256
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.ledger.records import (
    AttestedHardware,
    EnclaveUsage,
    ExportedAccount,
    LicenseState,
)
from semiopen.vendor_sdk.ledger.schema import enclaves, grants, licenses, offline_nonces, revisions
from semiopen.vendor_sdk.ledger.sqlite import WRITING_ORDER, insert_missing


class Account:
    """It lasts for one transaction, in which no one else can change it. It may be unopened."""

    def __init__(self, database: sql.Connection, license_id: str) -> None:
        self._database = database
        self.license_id = license_id

    def open(self, package_id: str, spent: int = 0, usage: Iterable[EnclaveUsage] = ()) -> None:
        self._insert(licenses, package_id=package_id, spent=spent)
        for enclave in usage:
            self._insert(enclaves, **dict(enclave))

    def find_state(self) -> LicenseState | None:
        row = self._database.execute(
            self._select(licenses, revisions.c.envelope)
            .join(revisions)
            .order_by(revisions.c.issued_at.desc(), revisions.c.revision.desc(), revisions.c.sha256)
            .limit(1)
        ).first()
        if row is None:
            return None
        # Its signature was made or checked before it entered the ledger.
        payload = Envelope.parse(row.envelope, "The ledger's licence").unverified_payload
        terms = Terms.parse(payload, "The ledger's licence")
        return LicenseState(terms, row.spent, row.revoked_at, row.moved_at)

    def state(self) -> LicenseState:
        if (state := self.find_state()) is None:
            raise LicenseError(
                f"This home's ledger has no licence {self.license_id[:80]!r}.",
                "`semiopen license list` shows their ids.",
            )
        return state

    def add_revision(self, terms: Terms, envelope: Envelope) -> None:
        same_number = self._select(revisions).filter_by(revision=terms.revision)
        known = [row.sha256 for row in self._database.execute(same_number)]
        if terms_sha256(envelope) in known:
            return
        self._insert(
            revisions,
            sha256=terms_sha256(envelope),
            revision=terms.revision,
            issued_at=terms.issued_at,
            envelope=envelope.to_bytes(),
        )
        if known:
            warnings.warn(
                f"{terms.customer}'s licence {terms.license_id} was renewed twice as revision "
                f"{terms.revision}, as after a restore. The latest renewal alone applies, so "
                "repeat anything that it lacks.",
                SemiOpenWarning,
                stacklevel=2,
            )

    def revoke(self, when: int) -> None:
        self._update(licenses, {"revoked_at": when})

    def add_nonces(self, nonces: Iterable[str], is_used: bool = False) -> None:
        """Add nonces for requests by file. One that is known keeps its state."""
        if rows := [{"nonce": nonce} for nonce in nonces]:
            add = insert_missing(offline_nonces).values(license_id=self.license_id, is_used=is_used)
            self._database.execute(add, rows)

    def nonces(self, is_used: bool) -> list[str]:
        query = self._select(offline_nonces).filter_by(is_used=is_used).order_by(WRITING_ORDER)
        return [row.nonce for row in self._database.execute(query)]

    def has_unused_nonce(self, nonce: str) -> bool:
        query = self._select(offline_nonces).filter_by(nonce=nonce, is_used=False)
        return self._database.execute(query).first() is not None

    def use_nonce(self, nonce: str) -> None:
        self._update(offline_nonces, {"is_used": True}, nonce=nonce)

    def was_granted(self, nonce: str) -> bool:
        """Whether a grant of any licence has had this nonce."""
        query = sql.select(grants.c.id).filter_by(nonce=nonce)
        return self._database.execute(query).first() is not None

    def stored_answer(self, request: Request) -> bytes | None:
        query = sql.select(grants.c.answer).filter_by(request_sha256=request.claims.request_sha256)
        answer: bytes | None = self._database.scalar(query)
        return answer

    def enclave(self, fingerprint: str) -> EnclaveUsage | None:
        return next(iter(self._enclaves(enclave=fingerprint)), None)

    def debit(
        self,
        request: Request,
        enclave_key: PublicKey,
        hardware: AttestedHardware,
        lease: Lease,
        answer: Answer,
        now: int,
    ) -> None:
        """Log a lease, use up its nonce, and spend its tokens."""
        enclave = enclave_key.fingerprint
        self._insert(
            grants,
            enclave=enclave,
            request_sha256=request.claims.request_sha256,
            nonce=request.claims.nonce,
            lease=lease.number,
            tokens=lease.tokens,
            seconds=lease.seconds,
            issued_at=now,
            tee=request.evidence.tee,
            answer=answer.to_bytes(),
            **asdict(hardware),
        )
        if self.enclave(enclave) is None:
            self._insert(enclaves, enclave=enclave, key=enclave_key.der, leases=0, granted=0)
        usage = {"leases": lease.number, "granted": enclaves.c.granted + lease.tokens}
        self._update(enclaves, usage, enclave=enclave)
        self.use_nonce(request.claims.nonce)
        self._spend(lease.tokens)

    def settle(self, enclave: EnclaveUsage, used_tokens: int) -> int:
        """Close a running enclave's usage, and return how many tokens go back to the licence."""
        returned = max(0, enclave.granted - used_tokens)
        self._update(enclaves, {"returned": returned}, enclave=enclave.enclave)
        self._spend(-returned)
        return returned

    def hand_over(self, now: int) -> ExportedAccount:
        """Close the account here, and return it for a broker's ledger to open."""
        state = self.state()
        if state.moved_at is None:
            self._update(licenses, {"moved_at": now})
        rows = self._database.execute(self._select(revisions).order_by(revisions.c.revision)).all()
        return ExportedAccount(
            revisions=[Envelope.parse(row.envelope, "The ledger's licence") for row in rows],
            was_moved=state.moved_at is not None,
            enclaves=self._enclaves(),
            spent=state.spent,
            revoked_at=state.revoked_at,
            unused_nonces=self.nonces(is_used=False),
            used_nonces=self.nonces(is_used=True),
        )

    def _spend(self, tokens: int) -> None:
        self._update(licenses, {"spent": licenses.c.spent + tokens})

    def _enclaves(self, **where: object) -> list[EnclaveUsage]:
        query = sql.select(*(enclaves.c[name] for name in EnclaveUsage.model_fields))
        rows = self._database.execute(query.filter_by(license_id=self.license_id, **where))
        return [EnclaveUsage(**row._asdict()) for row in rows]

    def _select(self, table: sql.Table, *more: sql.Column[Any]) -> sql.Select[Any]:
        return sql.select(table, *more).where(table.c.license_id == self.license_id)

    def _insert(self, table: sql.Table, **values: object) -> None:
        self._database.execute(table.insert().values(license_id=self.license_id, **values))

    def _update(self, table: sql.Table, values: dict[str, Any], **where: object) -> None:
        rows = table.update().filter_by(license_id=self.license_id, **where)
        self._database.execute(rows.values(values))
