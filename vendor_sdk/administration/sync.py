"""One sync of one broker, from the builder: keys and licences go there, and usage comes back."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from semiopen.formats.errors import LicenseError, MissingKeyError, SemiOpenError, SignerError
from semiopen.vendor_sdk.administration import pins
from semiopen.vendor_sdk.administration.channel import Channel
from semiopen.vendor_sdk.administration.fetching import Fetcher
from semiopen.vendor_sdk.administration.merging import AccountCopy, in_turns, names_of
from semiopen.vendor_sdk.administration.messages import (
    BATCH_BYTES,
    Holding,
    Reply,
    Survey,
    Task,
)
from semiopen.vendor_sdk.administration.pins import KnownBroker
from semiopen.vendor_sdk.administration.placement import LeftOut, Place, Placement
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.notices import is_in_force
from semiopen.vendor_sdk.keys.records import Catalog, Role, StoreContents
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import LicenseState

_T = TypeVar("_T")

_KEY_BYTES = 200  # A secret and its name, in JSON.


@dataclass
class SyncResult:
    """This is what a sync did with one broker. After an error, it is what was done until then.

    Attributes:
        url: The broker was reached here.
        fingerprint: This is the fingerprint of its key.
        ledger: This is the id of its ledger, if it answered.
        licenses: This many licences are the broker's to grant, and their usage was fetched.
        licenses_sent: This many of them were new to it, or had been renewed or revoked.
        keys_sent: This many content keys and grant keys were new to it.
        retirements_sent: This many retired keys were new to it.
        left_out: These licences were meant for it, and it cannot have them.
        error: This stopped the sync, if anything did.
    """

    url: str
    fingerprint: str
    ledger: str | None = None
    licenses: int = 0
    licenses_sent: int = 0
    keys_sent: int = 0
    retirements_sent: int = 0
    left_out: list[LeftOut] = field(default_factory=list)
    error: SemiOpenError | None = None

    @property
    def ok(self) -> bool:
        """This is true if there was no error, and no licence was left out."""
        return self.error is None and not self.left_out


@dataclass(frozen=True)
class Target:
    """A broker as the vendor has described it. The broker itself tells its root and its ledger."""

    url: str
    fingerprint: str
    certificate: str | None
    aliases: tuple[str, ...] | None
    accepts_new_ledger: bool
    reopen: bool


def sync_broker(home: Home, target: Target) -> SyncResult:
    result = SyncResult(target.url, target.fingerprint)
    try:
        _Sync(home, target, result).run()
    except SemiOpenError as error:
        result.error = error
    return result


class _Sync:
    def __init__(self, home: Home, target: Target, result: SyncResult) -> None:
        self._keyring, self._ledger = home.keyring, home.ledger
        self._target, self._result, self._now = target, result, int(time.time())
        self._sent: set[str] = set()
        self._channel = Channel(target.url, target.fingerprint, target.certificate)
        root = self._channel.greet().root
        if self._keyring.roles().get(root) is not Role.BUILDER:
            raise MissingKeyError(
                f"The broker at {target.url} obeys root {root}, which is not this home's.",
                "Sync from the builder, or give `broker init` this builder's --vendor-key.",
            )
        self._root, _ = self._keyring.signing_root(root)

    def run(self) -> None:
        # Read before the survey, so that a broker that shares this ledger must know them all.
        with self._ledger.reading() as books:
            states = books.licenses()
        survey = self._survey()
        placement = self._placement(survey)
        if placement.is_shared:
            self._require_one_database(survey, states)
        else:  # First, so that nothing that fails later can hold one up.
            self._send_accounts(_revocations(survey, states))
        there, moved = self._place(placement, states)
        pins.pin(self._keyring, placement.broker)
        self._result.licenses = len(there)
        self._send_keys(survey, there)  # Before the licences, so that none lacks its seals.
        if not placement.is_shared:
            self._send_accounts(self._changes(survey, there, moved))
            unknown = survey.licenses.keys() - {state.terms.license_id for state in states}
            fetcher = Fetcher(self._ledger, self._root.public, placement, self._ask)
            self._result.licenses += fetcher.fetch(there, unknown)

    def _ask(self, task: Task) -> Reply:
        return self._channel.ask(self._root, self._result.ledger, task)

    def _survey(self) -> Survey:
        survey = self._ask(Task(wants_survey=True)).survey
        if survey is None:
            raise SignerError(f"The broker at {self._target.url} did not say what it has.")
        self._result.ledger = survey.ledger
        return survey

    def _placement(self, survey: Survey) -> Placement:
        target, root = self._target, self._root.public.fingerprint
        known = [b for b in pins.known_brokers(self._keyring.read().catalog) if b.root == root]
        former = next((each for each in known if each.url == target.url), None)
        if former and former.ledger != survey.ledger and not target.accepts_new_ledger:
            raise LicenseError(
                f"The broker at {target.url} had ledger {former.ledger}, and now has "
                f"{survey.ledger}.",
                "Check its SEMIOPEN_LEDGER. If the earlier ledger is lost, give the broker's URL "
                "and --reopen.",
            )
        aliases = (former.aliases if former else ()) if target.aliases is None else target.aliases
        broker = KnownBroker(
            target.url, target.fingerprint, root, survey.ledger, aliases, target.certificate
        )
        return Placement(
            broker=broker,
            survey=survey,
            is_shared=survey.ledger == self._ledger.id,
            reopen=target.reopen,
            former_ledger=former.ledger if former else None,
            other_brokers={each.ledger: each.url for each in known if each is not former},
            now=self._now,
        )

    def _place(
        self, placement: Placement, states: list[LicenseState]
    ) -> tuple[list[LicenseState], set[str]]:
        """The licences that are now the broker's, and the ids of those that have just moved."""
        places = {state.terms.license_id: placement.of(state) for state in states}

        def move(books: Books, license_id: str) -> None:
            account = books.account(license_id)
            places[license_id] = placement.of(account.state())  # Now under the lock.
            if places[license_id] is Place.TO_MOVE:
                if placement.is_shared:
                    account.take_back()
                else:
                    account.move(self._now, to=placement.broker.ledger)

        in_turns(self._ledger, [n for n, place in places.items() if place is Place.TO_MOVE], move)
        there = []
        for state in states:
            if isinstance(place := places[state.terms.license_id], str):
                self._result.left_out.append(
                    LeftOut(state.terms.license_id, state.terms.customer, place)
                )
            elif place is not Place.ELSEWHERE:
                there.append(state)
        return there, {name for name, place in places.items() if place is Place.TO_MOVE}

    def _require_one_database(self, survey: Survey, states: list[LicenseState]) -> None:
        """A restored copy of a ledger has its id, but what is written to one misses the other."""
        for state in states:
            is_open = state.signed_by == self._root.public.fingerprint and state.moved_at is None
            if is_open and survey.licenses.get(state.terms.license_id) != Holding.of(state):
                raise LicenseError(
                    f"The ledger in {self._ledger.where} has the id of the broker's, but they "
                    f"differ on licence {state.terms.license_id}.",
                    "If it has just been changed, sync again. Otherwise this ledger is only a "
                    "copy, so give the brokers' database as --ledger.",
                )

    def _send_keys(self, survey: Survey, there: list[LicenseState]) -> None:
        root = self._root.public.fingerprint
        grant_key = self._keyring.grant_key(root)[0].public.fingerprint
        ours = self._keyring.read()
        catalog, roots_keys = ours.catalog, names_of(ours.catalog, root)
        named = {name for state in there for name in state.terms.seal_ids}
        needed = {
            n for state in there if is_in_force(state, self._now) for n in state.terms.seal_ids
        }
        seals = sorted((needed & roots_keys) - catalog.retired.keys() - set(survey.keys))
        retired = ({*survey.keys, *named} & roots_keys & catalog.retired.keys()) - set(
            survey.retired
        )
        # A new grant key comes no later than the old one's retirement.
        names = seals if grant_key in survey.keys else [grant_key, *seals]
        sizes = [
            len(catalog.seals[n].to_bytes()) + _KEY_BYTES if n in catalog.seals else 0
            for n in names
        ]
        for batch in list(_batches(zip(names, sizes, strict=True))) or [[]] * bool(retired):
            sent = Catalog(
                roots={root: catalog.roots[root]},
                grant_keys={n: catalog.grant_keys[n] for n in batch if n == grant_key},
                seals={n: catalog.seals[n] for n in batch if n != grant_key},
                retired={n: catalog.retired[n] for n in retired},
            )
            self._ask(
                Task(keys=StoreContents(catalog=sent, secrets={n: ours.secrets[n] for n in batch}))
            )
            self._result.keys_sent += len(batch)
            self._result.retirements_sent += len(retired)
            retired = set()

    def _changes(
        self, survey: Survey, there: list[LicenseState], moved: set[str]
    ) -> Iterator[AccountCopy]:
        for state in there:
            held = survey.licenses.get(license_id := state.terms.license_id)
            needs_usage = held is None or license_id in moved or self._target.reopen
            if needs_usage or (held and held.terms_sha256 != Holding.of(state).terms_sha256):
                with self._ledger.reading() as books:
                    exported = books.account(license_id).exported()
                yield AccountCopy.of(license_id, exported, exported.usage if needs_usage else None)

    def _send_accounts(self, copies: Iterable[AccountCopy]) -> None:
        for batch in _batches((copy, len(copy.to_bytes())) for copy in copies):
            self._ask(Task(accounts=batch))
            self._sent.update(copy.license_id for copy in batch)
            self._result.licenses_sent = len(self._sent)


def _revocations(survey: Survey, states: list[LicenseState]) -> Iterator[AccountCopy]:
    """A revoked licence must stop even in a ledger that should not have it."""
    for state in states:
        held = survey.licenses.get(license_id := state.terms.license_id)
        if held and not held.is_revoked and state.revoked_at is not None:
            yield AccountCopy(license_id=license_id, revoked_at=state.revoked_at)


def _batches(sized: Iterable[tuple[_T, int]]) -> Iterator[list[_T]]:
    """An item that is larger than a batch goes alone."""
    batch: list[_T] = []
    total = 0
    for item, size in sized:
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
