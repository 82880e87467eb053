"""Where a customer would see a copy of some weights other than their own marked one."""

import warnings

from semiopen.formats.errors import SemiOpenWarning
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.customer_names import same_customer
from semiopen.vendor_sdk.keys.records import Catalog

TWO_COPIES = "Whoever has two copies can weaken a mark, and a leak may name the wrong customer."


def is_marked_for_some(catalog: Catalog, seal_id: str) -> bool:
    """Whether any customer has a marked copy of this seal's weights."""
    seal = catalog.seals.get(seal_id)
    return seal is not None and any(
        mark.source_sha256 == seal.source_sha256 for mark in catalog.marks.values()
    )


def copy_name(catalog: Catalog, seal_id: str) -> str:
    mark = catalog.marks.get(seal_id)
    return f"{mark.customer}'s marked copy" if mark else "the unmarked package"


def is_other_copy(catalog: Catalog, seal_id: str, other_id: str) -> bool:
    """Whether the two seals are known to have the same weights, marked differently."""
    seal, other = catalog.seals.get(seal_id), catalog.seals.get(other_id)
    if not (seal and other and seal.source_sha256 == other.source_sha256):
        return False
    return copy_name(catalog, seal_id) != copy_name(catalog, other_id)


def warn_of_other_copies(home: Home, customer: str, seal_id: str) -> None:
    """After a licence has been given this seal. An ended one counts, since its files remain."""
    catalog = home.keyring.catalog()
    if not is_marked_for_some(catalog, seal_id):
        return
    with home.ledger.reading() as books:
        every_terms = [state.terms for state in books.licenses()]
    others = {
        copy_name(catalog, other_id)
        for terms in every_terms
        if same_customer(terms.customer, customer)
        for other_id in terms.seal_ids
        if is_other_copy(catalog, seal_id, other_id)
    }
    given = f"This licence gives {customer} {copy_name(catalog, seal_id)}"
    messages = []
    if (mark := catalog.marks.get(seal_id)) is None:
        messages.append(
            f"{given}, so no leak of it can be traced, though others' copies are marked. "
            "`semiopen mark` makes them one of their own."
        )
    elif not same_customer(mark.customer, customer):
        messages.append(f"{given}, so a leak of it would name {mark.customer}.")
    if others:
        messages.append(
            f"{customer} also has a licence for {' and '.join(sorted(others))} of these weights. "
            + TWO_COPIES
        )
    for message in messages:
        warnings.warn(message, SemiOpenWarning, stacklevel=3)
