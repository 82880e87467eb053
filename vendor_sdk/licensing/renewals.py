"""A licence's next revision, from the options of `renew`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.key_release import UNLIMITED
from semiopen.formats.licensing.license import Terms
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy, tighten_policy
from semiopen.vendor_sdk.licensing.broker_input import BrokerOptions
from semiopen.vendor_sdk.licensing.drafts import LeaseOptions, checked_terms
from semiopen.vendor_sdk.licensing.term_input import (
    When,
    parse_allowance,
    parse_expiry,
    require_hardware,
    span_of,
)

_RETRY_SECONDS = 3600


@dataclass(frozen=True)
class Renewal:
    """What the vendor gave. None leaves a term as it is."""

    expires: When | None
    tokens: int | str | None
    added_tokens: int | str | None
    added_seal_id: str | None
    hardware: HardwareOptions
    higher_floors: Sequence[str]
    brokers: BrokerOptions
    lease: LeaseOptions

    def terms(self, old: Terms, revision_to_pin: Callable[[str], str | None], now: int) -> Terms:
        # The latest applies, so a clock that has gone back must not date it earlier.
        fields = {**dict(old), "revision": old.revision + 1, "issued_at": max(now, old.issued_at)}
        if self.added_seal_id and self.added_seal_id not in old.seal_ids:
            fields["seal_ids"] = [*old.seal_ids, self.added_seal_id]
        fields["hub_revision"] = revision_to_pin(fields["seal_ids"][-1])
        fields["tokens"] = self._allowance(old)
        fields["expires"] = self._expiry(old, now)
        if self.hardware.sets_a_term:
            require_hardware(old.tees)
            fields["hardware"] = build_policy(old.tees, self.hardware, old.hardware)
        if self.higher_floors:
            require_hardware(old.tees)
            fields["hardware"] = tighten_policy(old.tees, fields["hardware"], self.higher_floors)
        return checked_terms(fields | self.brokers.fields(old.brokers) | self.lease.fields())

    def made_lately(self, revisions: Sequence[Terms], now: int) -> list[Terms]:
        """The recent revisions that added the very span, and any tokens, that this would add."""
        if (span := span_of(self.expires)) is None:
            return []  # A second top-up of the same size may well be a second purchase.
        # A job that renews by an hour every hour is not retrying.
        seconds = min(_RETRY_SECONDS, span // 2)
        return [
            after
            for before, after in itertools.pairwise(revisions)
            if abs(now - after.issued_at) < seconds and self._leads(before, after)
        ]

    def without_additions(self) -> Self:
        return replace(self, expires=None, tokens=None, added_tokens=None)

    def _leads(self, before: Terms, after: Terms) -> bool:
        try:
            reached = self._expiry(before, after.issued_at), self._allowance(before)
        except LicenseError:
            return False
        return (before.expires, before.tokens) != reached == (after.expires, after.tokens)

    def _expiry(self, old: Terms, now: int) -> int:
        if self.expires is None:
            return old.expires
        if (expires := parse_expiry(self.expires, max(now, old.expires))) < old.expires:
            raise LicenseError("A renewal cannot shorten a licence.", "Revoke it instead.")
        return expires

    def _allowance(self, old: Terms) -> int:
        if self.tokens is not None:
            if (total := parse_allowance(self.tokens, "The allowance")) < old.tokens:
                raise LicenseError(
                    "A renewal cannot lower an allowance.",
                    "Issue a smaller licence with --like and --tokens, and then revoke this one.",
                )
            return total
        if self.added_tokens is None:
            return old.tokens
        if (added := parse_allowance(self.added_tokens, "The top-up")) == UNLIMITED:
            return UNLIMITED
        if old.is_unlimited:
            raise LicenseError(
                f"{old.customer}'s licence is unlimited, so there is nothing to top up.",
                "Leave out --add-tokens.",
            )
        if old.tokens + added >= UNLIMITED:
            raise LicenseError("An allowance must stay below 2^53.", "Give --tokens unlimited.")
        return old.tokens + added
