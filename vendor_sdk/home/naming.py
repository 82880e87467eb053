"""Finding a licence by what a vendor types: its id, the start of that, or a customer's name."""

import re
import time
from collections.abc import Callable, Sequence

from semiopen.formats.errors import LicenseError
from semiopen.vendor_sdk.keys.customer_names import folded
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import LicenseState

_WHOLE_ID = re.compile(r"[0-9a-f]{32}")
_ID_PREFIX = re.compile(r"[0-9a-f]{4,31}")  # A shorter one would match too many slips.
_MAX_LISTED = 10


def licenses_named(books: Books, name: str) -> list[LicenseState]:
    """The licence with this id or prefix, or all of this customer's, oldest first. Never none."""
    as_id = name.strip().lower()
    if _WHOLE_ID.fullmatch(as_id) and (state := books.account(as_id).find_state()):
        return [state]
    every = books.licenses()
    by_prefix = [each for each in every if each.terms.license_id.startswith(as_id)]
    if not _ID_PREFIX.fullmatch(as_id):
        by_prefix = []
    by_customer = _of_customer(every, name)
    found = [*by_customer, *(each for each in by_prefix if each not in by_customer)]
    if not found:
        raise LicenseError(
            f"This home's ledger has no licence {name[:80]!r}.",
            "Give a customer's name, an id, or 4 or more of its first digits. "
            "`semiopen license list` shows them.",
        )
    is_one_customer = found == by_customer and len({each.terms.customer for each in found}) == 1
    if len(found) > 1 and not is_one_customer:
        raise _ambiguous(name, found)
    return found


def license_named(
    books: Books,
    name: str,
    *,
    could_be_meant: Callable[[LicenseState], bool] = lambda state: state.revoked_at is None,
) -> LicenseState:
    """One licence. Among a customer's several, it is the only one that `could_be_meant`.

    By default that rules out just the revoked. One that has expired or is spent may be the very
    one to renew.
    """
    found = licenses_named(books, name)
    candidates = list(filter(could_be_meant, found)) or found
    if len(candidates) > 1:
        raise _ambiguous(name, candidates)
    return candidates[0]


def _of_customer(states: Sequence[LicenseState], name: str) -> list[LicenseState]:
    """The exact spelling comes first, so that customers who differ only in case can be named."""
    if exact := [each for each in states if each.terms.customer == name]:
        return exact
    wanted = folded(name)
    return [each for each in states if folded(each.terms.customer) == wanted]


def _ambiguous(name: str, candidates: Sequence[LicenseState]) -> LicenseError:
    listed = [
        f"{each.terms.license_id} ({each.terms.customer}, {each.terms.name} {each.terms.version}, "
        f"{each.status(time.time())})"
        for each in candidates[:_MAX_LISTED]
    ]
    if len(candidates) > _MAX_LISTED:
        listed.append(f"and {len(candidates) - _MAX_LISTED:,} more")
    return LicenseError(
        f"{name[:80]!r} could mean {len(candidates):,} licences: {'; '.join(listed)}.",
        "Give the id of the one that you mean.",
    )
