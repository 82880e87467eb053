"""The versions of each conversation. A released one is never removed from these lists."""

from collections.abc import Sequence

from semiopen.formats.documents import Count, OpenRecord
from semiopen.formats.errors import ProtocolError

STEP_PROTOCOLS = (1, 2)  # Between a client and an enclave.
RAGGED_PROTOCOL = 2  # From this one on, a step may carry sequences with pasts of their own.
RELEASE_PROTOCOLS = (1, 2, 3)  # Between an enclave and a broker.
LEASE_BINDING_PROTOCOL = 2  # From this one on, a grant's terms are bound to its wrapped key.
DEMAND_PROTOCOL = 3  # From this one on, a request reports its use, and leases start small.

_UPGRADES = {
    "client": "Upgrade semiopen in the client.",
    "enclave": "Upgrade semiopen in the enclave. On hardware, ask the vendor for a newer image.",
    "broker": "The vendor must upgrade semiopen in the broker.",
}


class Offer(OpenRecord):
    """Read from a peer's first message before the rest, whose shape depends on it."""

    protocols: list[Count]


class Choice(OpenRecord):
    """The same, for the message that answers."""

    protocol: Count


def enclave_release_protocols(is_simulated: bool) -> list[int]:
    """The host carries the broker's offer, so hardware must refuse one that it has lowered."""
    return [each for each in RELEASE_PROTOCOLS if is_simulated or each >= LEASE_BINDING_PROTOCOL]


def agree(one: str, its: Sequence[int], other: str, theirs: Sequence[int]) -> int:
    """The newest version that both sides speak. Each is `client`, `enclave` or `broker`."""
    if shared := set(its) & set(theirs):
        return max(shared)
    older = one if max(its, default=0) < max(theirs, default=0) else other
    raise ProtocolError(
        f"The {one} speaks protocol {_listed(its)} and the {other} {_listed(theirs)}, "
        f"so the {older} is too old.",
        _UPGRADES[older],
    )


def _listed(versions: Sequence[int]) -> str:
    return " or ".join(map(str, versions[:16])) or "none"
