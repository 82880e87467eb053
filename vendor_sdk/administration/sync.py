"""A sync, from the builder: keys and licences go there, and usage comes back."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from semiopen.formats.errors import (
    GrantError,
    LicenseError,
    MissingKeyError,
    SemiOpenError,
    SignerError,
)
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
from semiopen.vendor_sdk.administration.witnesses import Witnesses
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
        licenses_sent: This many of them were new to it, renewed or revoked, or lacked usage.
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
    """A broker as the vendor has described it."""

    url: str
    fingerprint: str
    pin: KnownBroker | None  # None if the fingerprint was just typed.
    certificate: str | None
    aliases: tuple[str, ...] | None
    reopen: bool


def sync_brokers(home: Home, targets: list[Target]) -> list[SyncResult]:
    """All get their revocations first, so that nothing slow or failing later can hold one up."""
    results = [SyncResult(target.url, target.fingerprint) for target in targets]
    begun = []
    for target, result in zip(targets, results, strict=True):
        with _noting_error(result):
            sync = _Sync(home, target, result)
            sync.revoke()
            begun.append((sync, result))
    silent = {
        target.pin
        for target, result in zip(targets, results, strict=True)
        if target.pin and isinstance(result.error, GrantError)
    }
    for sync, result in begun:
        with _noting_error(result):
            sync.finish(silent, is_alone=len(begun) == 1)
    return results


@contextmanager
def _noting_error(result: SyncResult) -> Iterator[None]:
    try:
        yield
    except SemiOpenError as error:
        result.error = error


class _Sync:
    def __init__(self, home: Home, target: Target, result: SyncResult) -> None:
        self._keyring, self._ledger = home.keyring, home.ledger
        self._target, self._result, self._now = target, result, int(time.time())
        self._pin = target.pin
        self._sent: set[str] = set()
        self._channel = Channel(target.url, target.fingerprint, target.certificate)
        self._root, _ = self._keyring.signing_root(self._checked_root(self._channel.greet().root))
        self._look()

    def revoke(self) -> None:
        self._send_accounts(_revocations(self._survey, self._states))

    def finish(self, silent: set[KnownBroker], *, is_alone: bool) -> None:
        if not is_alone:  # Another broker's sync may have changed either ledger.
            self._look()
        broker, survey, states = self._broker, self._survey, self._states
        others = [each for each in self._known() if each.url != broker.url]
        witnesses = Witnesses(self._root, others, silent)
        witnesses.require_one_database(broker, self._channel, self._ledger)
        placement = Placement(
            broker=broker,
            survey=survey,
            is_shared=survey.ledger == self._ledger.id,
            reopen=self._target.reopen,
            former_ledgers=pins.former_ledgers(self._keyring.read().catalog, broker),
            others=others,
            survey_of=witnesses.survey,
            now=self._now,
        )
        there, moved = self._place(placement, witnesses, states)
        pins.pin(self._keyring, broker, may_be_new=self._pin is None)
        self._pin, self._result.licenses = broker, len(there)
        self._send_keys(survey, there)  # Before the licences, so that none lacks its seals.
        if not placement.is_shared:
            self._send_accounts(self._changes(survey, there, moved))
            unknown = survey.licenses.keys() - {state.terms.license_id for state in states}
            fetcher = Fetcher(self._ledger, self._root.public, placement, self._ask)
            outdated = fetcher.fetch(there, unknown)
            self._result.licenses += fetcher.adopted
            self._send_accounts(self._copy(name, with_usage=True) for name in outdated)

    def _checked_root(self, root: str) -> str:
        """A broker's key obeys one root for life, so its word counts only until it is pinned."""
        url, known = self._target.url, pins.known_brokers(self._keyring.read().catalog)
        for pin in [self._pin] if self._pin else known:
            if pin.fingerprint == self._target.fingerprint and pin.root != root:
                raise SignerError(
                    f"The broker at {url} is pinned for root {pin.root}, but now names {root}.",
                    "No sound broker does that, so treat it as broken into.",
                )
        if self._keyring.roles().get(root) is not Role.BUILDER:
            raise MissingKeyError(
                f"The broker at {url} obeys root {root}, which is not this home's.",
                "Sync from the builder, or give `broker init` this builder's --vendor-key.",
            )
        return root

    def _known(self) -> list[KnownBroker]:
        every = pins.known_brokers(self._keyring.read().catalog)
        return [each for each in every if each.root == self._root.public.fingerprint]

    def _require_pinned(self) -> None:
        if self._pin is not None:
            pins.require_pinned(self._keyring, self._pin)

    def _ask(self, task: Task) -> Reply:
        self._require_pinned()  # After the task was made, so it has no key from after a `forget`.
        return self._channel.ask(self._root, self._broker.ledger, task)

    def _look(self) -> None:
        """Learn what each side has now."""
        target, root = self._target, self._root.public.fingerprint
        with self._ledger.reading() as books:  # First, so a shared ledger's survey has them all.
            self._states = books.licenses()
        self._survey = self._channel.survey(self._root)
        ledger = self._result.ledger = self._survey.ledger
        if target.pin and target.pin.ledger != ledger and not target.reopen:
            raise LicenseError(
                f"The broker at {target.url} had ledger {target.pin.ledger}, and now has {ledger}.",
                "Check its SEMIOPEN_LEDGER. If the earlier ledger is lost, give the broker's URL "
                "and --reopen.",
            )
        former = next((each for each in self._known() if each.url == target.url), None)
        aliases = (former.aliases if former else ()) if target.aliases is None else target.aliases
        self._broker = KnownBroker(
            target.url, target.fingerprint, root, ledger, aliases, target.certificate
        )

    def _place(
        self, placement: Placement, witnesses: Witnesses, states: list[LicenseState]
    ) -> tuple[list[LicenseState], set[str]]:
        """The licences that are now the broker's, and the ids of those that have just moved."""
        places = {state.terms.license_id: placement.of(state) for state in states}
        placement = replace(placement, survey_of=witnesses.surveys.get)  # No waiting under a lock.
        self._require_pinned()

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
                yield self._copy(license_id, with_usage=needs_usage)

    def _copy(self, license_id: str, *, with_usage: bool) -> AccountCopy:
        with self._ledger.reading() as books:
            exported = books.account(license_id).exported()
        return AccountCopy.of(license_id, exported, exported.usage if with_usage else None)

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
