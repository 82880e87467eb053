"""Which licences belong in a broker's ledger. None may ever be open in two."""

import enum
from collections.abc import Callable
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
    former_ledgers: set[str]  # Those that this broker was known to have.
    others: list[KnownBroker]  # The root's other brokers.
    survey_of: Callable[[KnownBroker], Survey | None]  # None if that one does not answer.
    now: int

    def of(self, state: LicenseState) -> Place | str:
        """A string is the reason to leave the licence out."""
        place = self._by_the_record(state)
        if place is Place.ELSEWHERE or isinstance(place, str):
            return place
        is_open_there = state.terms.license_id in self.survey.licenses
        if is_open_there or not is_in_force(state, self.now):
            return place
        return self._doubt(state, place) or place

    def _doubt(self, state: LicenseState, place: Place) -> str | None:
        """Why not to open it in this ledger. A restored builder does not know where it went."""
        for other in self.others:
            if other.ledger == self.broker.ledger:
                # It should be there already, so it may be in a copy that only the other has.
                if place is Place.THERE and not self.reopen and self.survey_of(other) is None:
                    return _unanswered(other)
            elif survey := self.survey_of(other):  # Other terms than these may have named it.
                if state.terms.license_id in survey.licenses:
                    return self._held_by(other, state)
            elif other.is_named_by(state.terms):
                return _unanswered(other)
        return None

    def _by_the_record(self, state: LicenseState) -> Place | str:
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
        was_there = state.moved_to in self.former_ledgers
        if not (is_live and (is_named or is_held or was_there)):
            return Place.ELSEWHERE
        for other in (each for each in self.others if each.ledger == state.moved_to):
            if not was_there:
                return self._held_by(other, state)
            # The two shared that ledger, and only this one may have lost it.
            if (survey := self.survey_of(other)) is None:
                return _unanswered(other)
            if survey.ledger == state.moved_to:
                return self._held_by(other, state)
        if self.reopen and (is_named or was_there):
            return Place.TO_MOVE
        if state.moved_to is None:
            return (
                "An export moved it, and this broker has not imported that. Import it, or sync "
                "with --reopen if the export and any ledger that took it are lost."
            )
        return f"It moved to ledger {state.moved_to}. If that one is lost, sync with --reopen."

    def _held_by(self, other: KnownBroker, state: LicenseState) -> str:
        if state.terms.license_id in self.survey.licenses:
            return (
                f"It is open in both this broker's ledger and that of {other.url}, so its tokens "
                "can be spent twice. Revoke it and issue another, or stop one broker and forget it."
            )
        return (
            f"It is in the ledger of {other.url}, which this broker does not share. If that ledger "
            "is lost, forget that broker, and sync this one with --reopen."
        )


def _unanswered(other: KnownBroker) -> str:
    return (
        f"The broker at {other.url} may have it, and does not answer. Sync again when it does, or "
        "forget it if it is gone for good."
    )
