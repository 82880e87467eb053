"""Bringing the builder's copy of a broker's accounts up to date."""

from collections.abc import Callable, Collection, Iterator

from semiopen.formats.errors import SignerError
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.administration.merging import CheckedCopy, in_turns
from semiopen.vendor_sdk.administration.messages import Fetch, Fetched, Holding, Reply, Task
from semiopen.vendor_sdk.administration.placement import Placement
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.records import LicenseState

_FETCHES_PER_TASK = 500
_OVERLAP_SECONDS = 3600  # For brokers whose clocks differ, and grants that were under way.
_LOOKS_BACK = (2 * 86_400, 60 * 86_400)


class Fetcher:
    """It keeps no bookmark, which a restore could outdate: the ledger shows where to go on."""

    def __init__(
        self, ledger: Ledger, root: PublicKey, placement: Placement, ask: Callable[[Task], Reply]
    ) -> None:
        self._ledger, self._root, self._placement, self._ask = ledger, root, placement, ask
        self.adopted = 0  # Of the unknown licences, which were issued after a backup.

    def fetch(self, there: list[LicenseState], unknown: Collection[str]) -> list[str]:
        """Returns the licences of which the builder knows usage that the broker has lost."""
        fetches = [Fetch(license_id=name, usage_since=0, wants_terms=True) for name in unknown]
        with self._ledger.reading() as books:
            for state in there:
                held = self._placement.survey.licenses.get(license_id := state.terms.license_id)
                latest = self._latest_change(books.account(license_id)) if state.spent else 0
                fetches.append(
                    Fetch(
                        license_id=license_id,
                        usage_since=max(0, latest - _OVERLAP_SECONDS),
                        # The broker's may be the later ones.
                        wants_terms=bool(
                            held and held.terms_sha256 != Holding.of(state).terms_sha256
                        ),
                    )
                )
        short = self._run(fetches)
        again = [each.model_copy(update={"usage_since": 0}) for each in short if each.usage_since]
        ahead = [each for each in short if not each.usage_since] + self._run(again)
        return [each.license_id for each in ahead]

    def _latest_change(self, account: Account) -> int:
        for since in (*(max(0, self._placement.now - span) for span in _LOOKS_BACK), 0):
            if enclaves := account.usage_since(since).enclaves:
                return max(each.changed_at for each in enclaves)
        return 0

    def _run(self, fetches: list[Fetch]) -> list[Fetch]:
        """Returns those after which the two ledgers' totals still differ."""
        short = []
        for batch in self._answers(fetches):
            checked = [CheckedCopy.check(each.account, self._root) for _, each in batch]
            spent = in_turns(self._ledger, checked, self._merge)
            for (fetch, theirs), ours in zip(batch, spent, strict=True):
                if ours not in (None, theirs.spent):
                    short.append(fetch)
        return short

    def _answers(self, fetches: list[Fetch]) -> Iterator[list[tuple[Fetch, Fetched]]]:
        while asked := fetches[:_FETCHES_PER_TASK]:
            batch = list(zip(asked, self._ask(Task(fetches=asked)).fetched, strict=False))
            if not batch or any(f.license_id != each.account.license_id for f, each in batch):
                raise SignerError("The broker answered for other licences than were asked for.")
            yield batch
            fetches = fetches[len(batch) :]

    def _merge(self, books: Books, checked: CheckedCopy) -> int | None:
        """Returns what the licence has then spent, or None if it is not taken."""
        account, broker = books.account(checked.copy.license_id), self._placement.broker
        is_new = account.find_state() is None
        # Any customer could give a broker signed terms, and it would then be sent their seals.
        if is_new and not any(map(broker.is_named_by, checked.every_terms)):
            return None
        checked.merge_into(account)
        if is_new:
            account.move(self._placement.now, to=broker.ledger)
            self.adopted += 1
        return account.state().spent
