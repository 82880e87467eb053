"""A licence's leases, and what its enclaves have done with them.

A licence has always spent the sum of `EnclaveUsage.spent` over its enclaves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sql

from semiopen.formats.licensing.key_release import Answer, Claims, Lease, Request
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.ledger.databases.inserts import insert_missing, insert_or_replace
from semiopen.vendor_sdk.ledger.entries import Entry
from semiopen.vendor_sdk.ledger.records import AttestedHardware, LicenseUsage
from semiopen.vendor_sdk.ledger.schema import answers, enclaves, grants, reports
from semiopen.vendor_sdk.ledger.totals import add_up
from semiopen.vendor_sdk.ledger.usage_records import (
    AccountUsage,
    EnclaveUsage,
    ExportedAccount,
    Report,
)

# A simulated enclave can claim any count. With this cap, totals stay exact in every JSON reader.
_MOST_SPENT_ON_CLAIMS = 2**52
# No total of a licence is more than twice one of the sums that this caps, so each fits in 64 bits.
_MOST_IN_A_SUM = 2**61


class Account(Entry):
    def was_granted(self, nonce: str) -> bool:
        """Whether a grant of any licence has had this nonce."""
        query = sql.select(grants.c.id).filter_by(nonce=nonce)
        return self._database.execute(query).first() is not None

    def stored_answer(self, request: Request, enclave_key: PublicKey) -> bytes | None:
        query = self._select(answers).filter_by(
            enclave=enclave_key.fingerprint, request_sha256=request.claims.request_sha256
        )
        row = self._database.execute(query).first()
        return None if row is None else bytes(row.answer)

    def enclave(self, fingerprint: str) -> EnclaveUsage | None:
        return next(iter(self._enclaves(enclaves.c.enclave == fingerprint)), None)

    def note_use(self, claims: Claims, enclave_key: PublicKey, now: int) -> EnclaveUsage:
        """Enter the use that an attested request reports, and return the enclave as it then is."""
        before = self.enclave(enclave_key.fingerprint)
        after = before or EnclaveUsage(
            enclave=enclave_key.fingerprint, key=enclave_key.der, leases=0, granted=0, returned=None
        )
        if claims.demand:
            used = claims.demand.used_tokens
            after = self._caught_up(after, used + claims.unused_tokens)
        else:
            used = after.granted - claims.unused_tokens
        # Never lower, since a host can deliver requests out of order.
        after = after.changed(now, used=max(after.used, min(used, after.granted)))
        self._save(before, after)
        return after

    def debit(
        self,
        request: Request,
        enclave: EnclaveUsage,
        hardware: AttestedHardware,
        lease: Lease,
        answer: Answer,
        now: int,
        ends_at: int,
    ) -> None:
        """Log a lease, use up its nonce, and spend its tokens. `enclave` is from `note_use`."""
        asked = {"enclave": enclave.enclave, "request_sha256": request.claims.request_sha256}
        self._insert(
            grants,
            **asked,
            nonce=request.claims.nonce,
            lease=lease.number,
            tokens=lease.tokens,
            seconds=lease.seconds,
            issued_at=now,
            tee=request.evidence.tee,
            **asdict(hardware),
        )
        old = answers.delete().filter_by(license_id=self.license_id)
        self._database.execute(old.where(answers.c.useless_at < now))
        useless_at = now + lease.transit_seconds + lease.seconds
        self._put(answers, [asked | {"useless_at": useless_at, "answer": answer.to_bytes()}])
        self._use_nonce(request.claims.nonce)
        granted, ends_at = enclave.granted + lease.tokens, max(enclave.ends_at, ends_at)
        self._save(
            enclave, enclave.changed(now, leases=lease.number, granted=granted, ends_at=ends_at)
        )

    def settle(self, enclave: EnclaveUsage, used_tokens: int, now: int) -> int:
        """Close a running enclave's usage, and return how many tokens go back to the licence."""
        after = self._caught_up(enclave, used_tokens)
        returned = max(0, after.granted - used_tokens)
        self._save(enclave, after.changed(now, used=after.granted - returned, returned=returned))
        return returned

    def totals(self, now: int) -> LicenseUsage:
        return add_up(self._database, [self.state()], now, None, None)[0]

    def usage_since(self, unix_time: int) -> AccountUsage:
        since = self._select(reports).where(reports.c.reported_at >= unix_time)
        return AccountUsage(
            enclaves=self._enclaves(enclaves.c.changed_at >= unix_time),
            reports=[Report(**_without_licence(row)) for row in self._database.execute(since)],
        )

    def has_room_for(self, usage: AccountUsage) -> bool:
        """Whether the licence's counts could still be added up after `merge_usage`."""
        for column, added in (
            (enclaves.c.granted, sum(each.granted for each in usage.enclaves)),
            (reports.c.used, sum(each.used for each in usage.reports)),
        ):
            query = sql.select(sql.func.sum(sql.cast(column, sql.Double)))
            own = query.where(column.table.c.license_id == self.license_id)
            if added and added + (self._database.scalar(own) or 0) > _MOST_IN_A_SUM:
                return False
        return True

    def merge_usage(self, usage: AccountUsage) -> None:
        """Take in what another copy of this account knows. Either copy may be the older."""
        known = (
            {each.enclave: each for each in self._enclaves(sql.true())} if usage.enclaves else {}
        )
        spent, changed = 0, {}
        for theirs in usage.enclaves:
            ours = known.get(theirs.enclave)
            if (merged := (ours or theirs).merged(theirs)) != ours:
                spent += merged.spent - (ours.spent if ours else 0)
                known[merged.enclave] = changed[merged.enclave] = merged
        self._put(enclaves, list(map(dict, changed.values())))
        self._add_reports(usage.reports)
        self._spend(spent)

    def exported(self) -> ExportedAccount:
        """All that another ledger needs to open this account."""
        state, usage = self.state(), self.usage_since(0)
        return ExportedAccount(
            revisions=[envelope for envelope, _ in self.revisions()],
            was_moved=state.moved_at is not None,
            enclaves=usage.enclaves,
            reports=usage.reports,
            spent=state.spent,
            revoked_at=state.revoked_at,
            unused_nonces=self.nonces(is_used=False),
            used_nonces=self.nonces(is_used=True),
        )

    def _caught_up(self, enclave: EnclaveUsage, has_had: int) -> EnclaveUsage:
        """An enclave that has had more than this ledger knows shows what a restore forgot."""
        if (forgotten := has_had - enclave.granted) <= 0:
            return enclave
        room = max(0, _MOST_SPENT_ON_CLAIMS - self._row()["spent"])
        return enclave.model_copy(update={"granted": enclave.granted + min(forgotten, room)})

    def _save(self, before: EnclaveUsage | None, after: EnclaveUsage) -> None:
        self._put(enclaves, [dict(after)])
        if after.used != (before.used if before else 0):
            self._add_reports([after.report])
        self._spend(after.spent - (before.spent if before else 0))

    def _spend(self, tokens: int) -> None:
        if tokens:
            self._change(spent=self._row()["spent"] + tokens)

    def _enclaves(self, condition: sql.ColumnElement[bool]) -> list[EnclaveUsage]:
        rows = self._database.execute(self._select(enclaves).where(condition))
        return [EnclaveUsage(**_without_licence(row)) for row in rows]

    def _add_reports(self, added: Sequence[Report]) -> None:
        if rows := [dict(report, license_id=self.license_id) for report in added]:
            self._database.execute(insert_missing(self._database, reports), rows)

    def _put(self, table: sql.Table, rows: Sequence[Mapping[str, object]]) -> None:
        if owned := [{"license_id": self.license_id, **row} for row in rows]:
            self._database.execute(insert_or_replace(self._database, table), owned)


def _without_licence(row: sql.Row[Any]) -> dict[str, Any]:
    return {name: value for name, value in row._asdict().items() if name != "license_id"}
