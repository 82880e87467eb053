"""How many tokens a lease gives. A crash loses them, so an enclave holds only what it may need."""

from semiopen.formats.licensing.key_release import UNLIMITED, Claims, Lease
from semiopen.vendor_sdk.ledger.records import LicenseState

_FIRST_TOKENS = 8192
# So a crash costs at most this many times what the enclave has used, and a busy one soon holds a
# whole lease, with which it outlasts an outage.
_GROWTH = 2


def tokens_to_hold(lease_tokens: int, claims: Claims, is_online: bool) -> int:
    """An enclave that cannot soon ask again, or cannot say what it needs, gets a whole lease."""
    if claims.demand is None or not is_online:
        return lease_tokens
    needed = max(_FIRST_TOKENS, _GROWTH * claims.demand.used_tokens, claims.demand.wanted_tokens)
    return min(lease_tokens, needed)


def next_lease(
    state: LicenseState, number: int, top_up: int, transit: int, seconds_left: int
) -> Lease:
    terms = state.terms
    tokens = min(state.tokens_left, max(0, top_up))
    return Lease(
        number=number,
        tokens=tokens,
        seconds=min(terms.lease_seconds, seconds_left),
        transit_seconds=transit,
        license_id=terms.license_id,
        lease_tokens=terms.lease_tokens,
        lease_seconds=terms.lease_seconds,
        license_tokens=terms.tokens,
        license_tokens_left=UNLIMITED if terms.is_unlimited else state.tokens_left - tokens,
        license_expires=terms.expires,
    )
