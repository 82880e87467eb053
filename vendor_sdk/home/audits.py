"""What the audits that a home remembers say of a package."""

from collections.abc import Iterable
from dataclasses import dataclass

from semiopen.formats.package.manifest import MEASURED, Measure
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.ledger.records import AttackResult

MOST = 0.5  # A thief who rebuilds more than this has most of the model.


@dataclass(frozen=True)
class KnownRecovery:
    """This is the worst that a home knows of a package, from any audit of the same weights.

    Attributes:
        layers: The attack was on this many sealed layers. If the package seals no more than that,
            the same attack works on it.
        attack: This names the attack.
        query_tokens: The thief sent this many tokens.
        recovery: The thief rebuilt this share of what `measure` names.
        measure: This is `ratio`, `adr` or `gain`.
    """

    layers: int
    attack: str
    query_tokens: int
    recovery: float
    measure: Measure

    def __str__(self) -> str:
        return (
            f"With {self.layers} layer{'s' * (self.layers > 1)} of these weights sealed, the "
            f"{self.attack} attack rebuilt {self.recovery:z.1%} of {MEASURED[self.measure]}, from "
            f"{self.query_tokens:,} query tokens."
        )


def known_recovery(
    seal: SealRecord, attack_results: Iterable[AttackResult]
) -> KnownRecovery | None:
    """The attack that is furthest over its limit, at the seal's depth or deeper if there is one."""
    found = [
        KnownRecovery(
            each.sealed_layers, each.attack, each.query_tokens, each.recovery, each.measure
        )
        for each in attack_results
        if each.source_sha256 == seal.source_sha256
    ]
    if own := seal.audit:
        found.append(
            KnownRecovery(seal.sealed_layers, own.attack, own.queries, own.recovery, own.measure)
        )
    return max(
        found,
        key=lambda each: (min(each.layers, seal.sealed_layers), _excess(seal, each)),
        default=None,
    )


def breaks(known: KnownRecovery, seal: SealRecord) -> bool:
    return known.layers >= seal.sealed_layers and _excess(seal, known) > 0


def _excess(seal: SealRecord, known: KnownRecovery) -> float:
    own = seal.audit
    return known.recovery - (own.max_recovery if own and own.measure == known.measure else MOST)
