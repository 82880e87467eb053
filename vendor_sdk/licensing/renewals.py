"""A licence's next revision, from the options of `renew`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
)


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
        if self.expires is not None:
            fields["expires"] = parse_expiry(self.expires, max(now, old.expires))
            if fields["expires"] < old.expires:
                raise LicenseError("A renewal cannot shorten a licence.", "Revoke it instead.")
        if self.hardware.sets_a_term:
            require_hardware(old.tees)
            fields["hardware"] = build_policy(old.tees, self.hardware, old.hardware)
        if self.higher_floors:
            require_hardware(old.tees)
            fields["hardware"] = tighten_policy(old.tees, fields["hardware"], self.higher_floors)
        return checked_terms(fields | self.brokers.fields(old.brokers) | self.lease.fields())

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
