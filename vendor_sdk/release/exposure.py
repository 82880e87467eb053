"""Warning a vendor of what a change to licences or seals has brought about."""

import time
import warnings
from collections.abc import Iterable

from semiopen.formats.errors import SemiOpenWarning
from semiopen.vendor_sdk.keys.records import Catalog, SealRecord
from semiopen.vendor_sdk.release.accounts import LicenseState


def warn_past_audit(catalog: Catalog, seal: SealRecord, licenses: Iterable[LicenseState]) -> None:
    """Customers can pool their answers, and tokens that were spent honestly are answers too."""
    related = [each for each in catalog.seals.values() if each.source_sha256 == seal.source_sha256]
    audited = [(each, each.audit) for each in related if each.audit]
    if not audited:
        return
    first, audit = min(audited, key=lambda pair: pair[1].query_budget or 0)
    packages = {each.package_id for each in related}
    # A revoked licence counts in full, since only its broker knows how much of it was spent.
    total = sum(state.terms.tokens for state in licenses if state.terms.package_id in packages)
    if any(each.sealed_layers < first.sealed_layers and not each.audit for each in related):
        against = "a package that seals fewer layers than the audited one has no audit"
    elif audit.query_budget is None:
        against = "their audit gave no query budget"
    elif total > audit.query_budget:
        against = (
            f"the attacks tried stayed under {100 * audit.max_recovery:g}% recovery only up to "
            f"{audit.query_budget:,}"
        )
    else:
        return
    warnings.warn(
        f"The licences for these weights now allow {total:,} tokens in all, and {against}.",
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
            "The broker still releases this seal's key. Run `semiopen keys export` here, and "
            "`keys import` there.",
            SemiOpenWarning,
            stacklevel=3,
        )
