"""Warning a vendor of what a change to licences or seals has brought about."""

import time
import warnings
from collections.abc import Iterable

from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.licensing.license import Terms
from semiopen.vendor_sdk.evidence.strict import cautions
from semiopen.vendor_sdk.home.audits import breaks, known_recovery
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.notices import certificate_notices
from semiopen.vendor_sdk.keys.records import Catalog, SealRecord
from semiopen.vendor_sdk.ledger.records import LicenseState


def warn_past_audit(home: Home, seal: SealRecord) -> None:
    """Customers can pool their answers, and tokens that were spent honestly are answers too."""
    with home.ledger.reading() as books:
        licenses, attack_results = books.licenses(), books.attack_results()
    catalog = home.keyring.catalog()
    related = [each for each in catalog.seals.values() if each.source_sha256 == seal.source_sha256]
    packages = {each.package_id for each in related}
    # A revoked licence counts in full, since only its broker knows how much of it was spent.
    counted = [state.terms for state in licenses if state.terms.package_id in packages]
    total = sum(terms.tokens for terms in counted)
    is_unlimited = any(terms.is_unlimited for terms in counted)
    amount = "unlimited tokens" if is_unlimited else f"{total:,} tokens in all"
    allowed = f"The licences for these weights now allow {amount}"
    known = known_recovery(seal, attack_results)
    if known and breaks(known, seal):
        message = f"{known} {allowed}."
    elif any(each.audit for each in related):
        against = _against_packed_audits(related, total)
        message = against and f"{allowed}, and {against}."
    elif known and known.layers < seal.sealed_layers:
        message = f"{known} This package seals {seal.sealed_layers}, and that was not audited."
    elif known and total > known.query_tokens:
        message = f"{known} {allowed}, with which a thief may rebuild more."
    else:
        return
    if message:
        warnings.warn(message, SemiOpenWarning, stacklevel=3)


def _against_packed_audits(related: list[SealRecord], total: int) -> str:
    audited = [(each, each.audit) for each in related if each.audit]
    first, audit = min(audited, key=lambda pair: pair[1].query_budget or 0)
    if any(each.sealed_layers < first.sealed_layers and not each.audit for each in related):
        return "a package that seals fewer layers than the audited one has no audit"
    if audit.query_budget is None:
        return "their audit gave no query budget"
    if total > audit.query_budget:
        return (
            f"the attacks tried stayed under {100 * audit.max_recovery:g}% recovery only up to "
            f"{audit.query_budget:,}"
        )
    return ""


def warn_of_weak_policy(terms: Terms) -> None:
    for caution in cautions(terms.tees, terms.hardware) if terms.hardware else ():
        warnings.warn(caution, SemiOpenWarning, stacklevel=3)


def warn_of_short_certificates(terms: Terms) -> None:
    for notice in certificate_notices(terms, time.time()):
        warnings.warn(notice.message, SemiOpenWarning, stacklevel=3)


def warn_of_repeat(earlier: Terms) -> None:
    warnings.warn(
        f"{earlier.customer}'s licence had the same renewal at "
        f"{time.strftime('%H:%M UTC', time.gmtime(earlier.issued_at))}, so no time or tokens were "
        "added now. Give --again to add them a second time.",
        SemiOpenWarning,
        stacklevel=4,
    )


def warn_of_slow_leases(terms: Terms) -> None:
    """After a licence has gained its first broker.

    Its leases are not shortened unasked, since an enclave that still asks by file gets them too.
    """
    if terms.lease_seconds > 86_400:
        warnings.warn(
            f"A lease still lasts {terms.lease_seconds / 86_400:.0f} days, and a revocation may "
            "take as long. Once the customer's enclaves ask the broker, renew with "
            "--lease-time 1h --lease-tokens 1M.",
            SemiOpenWarning,
            stacklevel=3,
        )


def warn_of_unseen_revocation(carried: LicenseState) -> None:
    if carried.moved_at is not None:
        warnings.warn(
            f"{carried.terms.customer}'s earlier licence is in a broker's ledger. If it was "
            "revoked only there, do not send this one.",
            SemiOpenWarning,
            stacklevel=3,
        )


def warn_of_stranded(catalog: Catalog, seal: SealRecord, licenses: Iterable[LicenseState]) -> None:
    """After `seal` was retired."""
    now = time.time()
    live = [
        state
        for state in licenses
        if state.terms.package_id == seal.package_id and state.status(now) in ("active", "moved")
    ]
    affected = [state for state in live if seal.seal_id in state.terms.seal_ids]
    served = {s.terms.customer for s in live if set(s.terms.seal_ids) - catalog.retired.keys()}
    if stranded := sorted({state.terms.customer for state in affected} - served):
        warnings.warn(
            f"These customers have no licence for another seal of {seal.name} {seal.version}: "
            f"{', '.join(stranded)}. `semiopen license renew --add-seal` gives them one.",
            SemiOpenWarning,
            stacklevel=3,
        )
    if any(state.moved_at is not None for state in affected):
        warnings.warn(
            "The broker still releases this seal's key. Run `semiopen broker sync`, or "
            "`keys export` here and `keys import` there.",
            SemiOpenWarning,
            stacklevel=3,
        )
