"""Adding what another home sent to this one, by file or by sync. It only ever moves forward."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

from pydantic import Field

from semiopen.formats.documents import Count, RandomId, Record
from semiopen.formats.errors import KeyStoreError, LicenseError
from semiopen.formats.licensing.key_release import UNLIMITED
from semiopen.formats.licensing.license import Terms
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.usage_records import AccountUsage, ExportedAccount

_T = TypeVar("_T")
_R = TypeVar("_R")

_SENT_PARTS = {"roots", "grant_keys", "seals", "retired"}
_HOLD_SECONDS = 0.1
_PAUSE_SECONDS = 0.05


class AccountCopy(Record):
    """All or part of what one ledger knows of a licence."""

    license_id: RandomId
    revoked_at: Count | None
    revisions: list[Envelope] = Field(default_factory=list)
    unused_nonces: list[RandomId] = Field(default_factory=list)
    used_nonces: list[RandomId] = Field(default_factory=list)
    usage: AccountUsage | None = None

    @classmethod
    def of(cls, license_id: str, exported: ExportedAccount, usage: AccountUsage | None) -> Self:
        return cls(
            license_id=license_id,
            revoked_at=exported.revoked_at,
            revisions=exported.revisions,
            unused_nonces=exported.unused_nonces,
            used_nonces=exported.used_nonces,
            usage=usage,
        )


@dataclass(frozen=True)
class CheckedCopy:
    """A copy whose every revision the root signed, checked before any lock is taken."""

    copy: AccountCopy
    root: str
    every_terms: list[Terms]

    @classmethod
    def check(cls, copy: AccountCopy, root: PublicKey) -> Self:
        what = f"Licence {copy.license_id}"
        every_terms = [root.open(each, Terms, what) for each in copy.revisions]
        if any(terms.license_id != copy.license_id for terms in every_terms):
            raise LicenseError(f"{what} came with another licence's terms.")
        if copy.usage is not None:
            granted = {each.enclave: each.granted for each in copy.usage.enclaves}
            if any(each.used > granted.get(each.enclave, -1) for each in copy.usage.reports):
                raise LicenseError(f"{what} came with more tokens used than granted.")
        return cls(copy, root.fingerprint, every_terms)

    def merge_into(self, account: Account) -> None:
        """Opens the account if need be, so the caller must know that no other ledger grants it."""
        copy = self.copy
        if state := account.find_state():
            state.require_signed_by(self.root)
        elif self.every_terms and copy.usage is not None:
            account.open(self.every_terms[0].package_id)
        else:
            raise LicenseError(f"Licence {copy.license_id} has left the ledger.", "Sync again.")
        for terms, envelope in zip(self.every_terms, copy.revisions, strict=True):
            account.add_revision(terms, envelope)
        account.add_nonces(copy.used_nonces, is_used=True)
        account.add_nonces(copy.unused_nonces)
        if copy.usage is not None:
            if has_room := account.has_room_for(copy.usage):
                account.merge_usage(copy.usage)
            if not has_room or account.state().spent > UNLIMITED:
                raise LicenseError(f"Licence {copy.license_id} came with impossible usage.")
        if copy.revoked_at is not None:
            account.revoke(copy.revoked_at)


def in_turns(ledger: Ledger, items: Iterable[_T], work: Callable[[Books, _T], _R]) -> list[_R]:
    """Do the work for each item, in transactions so short that grants get in between them."""
    waiting, results = deque(items), []
    while waiting:
        with ledger.transaction() as books:
            deadline = time.monotonic() + _HOLD_SECONDS
            results.append(work(books, waiting.popleft()))
            while waiting and time.monotonic() < deadline:
                results.append(work(books, waiting.popleft()))
        if waiting:
            time.sleep(_PAUSE_SECONDS)  # SQLite keeps no queue, so those who wait must poll.
    return results


def merge_keys(home: Home, root: PublicKey, sent: StoreContents) -> None:
    """Take this root's content keys, grant keys and retirements, and nothing else."""
    ours, theirs = home.keyring.read(), sent.catalog
    others = ours.catalog.broker_keys.keys() | names_of(ours.catalog, None)
    others -= names_of(ours.catalog, root.fingerprint)
    is_sound = (
        {name: each.public_key for name, each in theirs.roots.items()}
        == {root.fingerprint: root.der}
        and sent.secrets.keys() == names_of(theirs, root.fingerprint) == names_of(theirs, None)
        and theirs.model_dump(exclude_defaults=True).keys() <= _SENT_PARTS
        and not others & theirs.retired.keys()
    )
    if not is_sound:
        raise KeyStoreError(
            f"The keys that were sent are not all root {root.fingerprint}'s to send."
        )
    _retire_in_ledger(home.ledger, theirs)
    if ours.merged(sent) != ours:
        home.keyring.merge(sent)
    home.note_roles()


def _retire_in_ledger(ledger: Ledger, catalog: Catalog) -> None:
    """Brokers that share the ledger then refuse those seals, even one that missed this sync."""
    seals = {name: when for name, when in catalog.retired.items() if len(name) == len(ledger.id)}
    in_turns(ledger, seals, lambda books, name: books.retire(name, seals[name]))


def names_of(catalog: Catalog, root: str | None) -> set[str]:
    """Of the seals and grant keys of this root, or of any."""
    records = catalog.seals | catalog.grant_keys
    return {name for name, record in records.items() if root in (None, record.root)}
