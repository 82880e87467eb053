"""A licence's terms, from the options of `issue` and the licence that it is to be like."""

import datetime
import secrets
from dataclasses import dataclass
from typing import Any

from semiopen.formats.errors import LicenseError
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import Terms
from semiopen.formats.signing import PublicKey
from semiopen.formats.tee.hardware_policy import HardwarePolicy
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions, build_policy
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.licensing.broker_input import BrokerOptions
from semiopen.vendor_sdk.licensing.term_input import (
    When,
    check_tees,
    parse_allowance,
    parse_count,
    parse_expiry,
    parse_seconds,
    require_hardware,
)


@dataclass(frozen=True)
class LeaseOptions:
    time: str | datetime.timedelta | None
    tokens: int | str | None

    def fields(self) -> dict[str, int]:
        """The fields of `Terms` that were given."""
        given = {}
        if self.time is not None:
            given["lease_seconds"] = parse_seconds(self.time, "A lease's time")
        if self.tokens is not None:
            given["lease_tokens"] = parse_count(self.tokens, "A lease's size")
        return given


@dataclass(frozen=True)
class Draft:
    """What the vendor gave. None, or empty, is left to the old licence or the default."""

    customer: str | None
    expires: When | None
    tokens: int | str | None
    tees: list[str]
    brokers: BrokerOptions
    lease: LeaseOptions
    hardware: HardwareOptions
    disclose_weights: bool  # Never carried over, since these are other weights.

    def terms(
        self, seal: SealRecord, holder: PublicKey, old: Terms | None, revision: str | None, now: int
    ) -> Terms:
        fields: dict[str, Any] = dict(old) if old else {}
        if self.customer is not None:
            fields["customer"] = self.customer
        if self.expires is not None:
            fields["expires"] = parse_expiry(self.expires, now)
        if self.tokens is not None:
            fields["tokens"] = parse_allowance(self.tokens, "The allowance")
        if self.tees:
            fields["tees"] = self.tees
        elif self.hardware.images and not old:
            fields["tees"] = self.hardware.image_kinds()
        if missing := [n for n in ("customer", "expires", "tokens", "tees") if n not in fields]:
            options = ", ".join(f"--{name}".replace("tees", "tee") for name in missing)
            raise LicenseError(f"A licence needs {options}.", "Give them, or --like LICENSE.")
        fields["hardware"] = self._policy(fields["tees"], fields.get("hardware"))
        fields |= self.brokers.fields(old.brokers if old else [])
        broker = fields["broker"]
        # A request by hand takes days, so those leases are long and large.
        if old and bool(old.broker) != bool(broker):
            del fields["lease_seconds"], fields["lease_tokens"]
        usual_seconds, usual_tokens = (3600, 10**6) if broker else (30 * 86_400, 10**8)
        fields.setdefault("lease_seconds", usual_seconds)
        fields.setdefault("lease_tokens", min(usual_tokens, max(1, fields["tokens"] // 10)))
        fields |= self.lease.fields()
        return checked_terms(
            fields
            | {
                "license_id": secrets.token_hex(16),
                "revision": 1,
                "package_id": seal.package_id,
                "seal_ids": [seal.seal_id],
                "name": seal.name,
                "version": seal.version,
                "hub_revision": revision,
                "holder_key": holder.der,
                "issued_at": now,
            }
        )

    def _policy(self, tees: list[str], old: HardwarePolicy | None) -> HardwarePolicy | None:
        if self.hardware.images:
            require_hardware(tees)
        check_tees(tees, self.disclose_weights, self.hardware.sets_a_term)
        return None if SIMULATED in tees else build_policy(tees, self.hardware, old)


def checked_terms(fields: dict[str, Any]) -> Terms:
    fields = {"format": Terms.FORMAT, "format_version": Terms.VERSION, **fields}
    terms = Terms.from_fields(fields, "The licence")
    if terms.expires <= terms.issued_at:
        raise LicenseError("The licence's expiry has passed.", "Give a later --expires.")
    return terms
