"""Which licences belong in a broker's ledger. None may ever be open in two."""

import enum
from dataclasses import dataclass

from semiopen.vendor_sdk.administration.messages import Survey
from semiopen.vendor_sdk.administration.pins import KnownBroker
from semiopen.vendor_sdk.home.notices import is_in_force
from semiopen.vendor_sdk.ledger.records import LicenseState


@dataclass(frozen=True)
class LeftOut:
    """This is a licence that a broker was meant to get, and did not.

    Attributes:
        license_id: This is its id.
        customer: This is its customer's name.
        reason: This says why, and what to do.
    """

    license_id: str
    customer: str
    reason: str

    def __str__(self) -> str:
        return f"{self.customer}'s licence {self.license_id[:8]} was left out. {self.reason}"


class Place(enum.Enum):
    THERE = enum.auto()  # The builder's ledger says so already.
    TO_MOVE = enum.auto()
    ELSEWHERE = enum.auto()


@dataclass(frozen=True)
class Placement:
    broker: KnownBroker
    survey: Survey
    is_shared: bool  # The builder uses the broker's ledger.
    reopen: bool
    former_ledger: str | None  # The one that this broker was known to have.
    other_brokers: dict[str, str]  # A URL for each ledger that another known broker has.
    now: int

    def of(self, state: LicenseState) -> Place | str:
        """A string is the reason to leave the licence out."""
        is_held = state.terms.license_id in self.survey.licenses
        is_named = self.broker.is_named_by(state.terms)
        is_live = is_in_force(state, self.now)
        if state.signed_by != self.broker.root:
            return Place.ELSEWHERE
        if state.moved_at is None:
            if self.is_shared:
                return Place.THERE if is_named else Place.ELSEWHERE
            if is_named and (is_live or is_held):
                return Place.TO_MOVE
            if is_held and is_live:
                return (
                    "It is open both here and there, as after a restore. "
                    "Repeat the `semiopen keys export --air-gapped` that moved it."
                )
            return Place.ELSEWHERE
        if state.moved_to == self.broker.ledger and not self.is_shared:
            return Place.THERE
        if state.moved_to is None and is_held:  # An export took it there.
            return Place.TO_MOVE
        was_there = state.moved_to is not None and state.moved_to == self.former_ledger
        if not (is_live and (is_named or is_held or was_there)):
            return Place.ELSEWHERE
        if not was_there and (rival := self.other_brokers.get(state.moved_to or "")):
            return (
                f"It is in the ledger of {rival}, which this broker does not share. If that ledger "
                "is lost, forget that broker, and sync this one with --reopen."
            )
        if self.reopen and (is_named or was_there):
            return Place.TO_MOVE
        if state.moved_to is None:
            return (
                "An export moved it, and this broker has not imported that. Import it, or sync "
                "with --reopen if the export and any ledger that took it are lost."
            )
        return f"It moved to ledger {state.moved_to}. If that one is lost, sync with --reopen."
