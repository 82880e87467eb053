"""A licence's usage in the form in which it travels between ledgers."""

from typing import Annotated, Self

from pydantic import Field

from semiopen.formats.documents import Base64, Count, RandomId, Record, Sha256, since
from semiopen.formats.signing import Envelope


class Report(Record):
    """By this time, an enclave had used this many tokens in its life. Time 0 is unknown."""

    enclave: Sha256
    is_statement: bool
    reported_at: Count
    used: Count


class EnclaveUsage(Record):
    """What one enclave has had from a licence."""

    enclave: Sha256
    key: Base64
    leases: Count
    granted: Count
    returned: Count | None  # By its statement, so None until it has stopped.
    used: Count = since(2, 0)
    ends_at: Count = since(2, 0)
    changed_at: Count = since(2, 0)

    @property
    def spent(self) -> int:
        return self.granted - (self.returned or 0)

    @property
    def report(self) -> Report:
        return Report(
            enclave=self.enclave,
            is_statement=self.returned is not None,
            reported_at=self.changed_at,
            used=self.used,
        )

    def changed(self, now: int, **fields: int) -> Self:
        """Brokers' clocks differ, and an enclave's reports must stay in order."""
        return self.model_copy(update=fields | {"changed_at": max(now, self.changed_at)})

    def merged(self, other: Self) -> Self:
        """Each count only grows, until a statement gives the last word on use."""
        fields: dict[str, int] = {
            name: max(getattr(self, name), getattr(other, name))
            for name in ("leases", "granted", "used", "ends_at", "changed_at")
        }
        if stated := [each.spent for each in (self, other) if each.returned is not None]:
            fields["used"] = max(0, *stated)
            fields["returned"] = fields["granted"] - fields["used"]
        fields["used"] = min(fields["used"], fields["granted"])
        return self.model_copy(update=fields)


class AccountUsage(Record):
    enclaves: list[EnclaveUsage]
    reports: list[Report]


class ExportedAccount(Record):
    revisions: Annotated[list[Envelope], Field(min_length=1)]
    was_moved: bool  # By an earlier export, so the figures below may be stale.
    enclaves: list[EnclaveUsage]
    reports: list[Report] = since(2, [])
    spent: Count
    revoked_at: Count | None
    unused_nonces: list[RandomId]
    used_nonces: list[RandomId]

    @property
    def usage(self) -> AccountUsage:
        # An export of release 0.1 has statements, but no reports of them.
        undated = [each.merged(each).report for each in self.enclaves if not each.changed_at]
        reports = self.reports + [report for report in undated if report.used]
        return AccountUsage(enclaves=self.enclaves, reports=reports)
