"""What `pack` learns from the audits in a home, and adds to them. The package is written by now."""

import warnings
from pathlib import Path

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.vendor_sdk.audit.attacks.recipes import TABLE
from semiopen.vendor_sdk.home.audits import KnownRecovery, breaks, known_recovery
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.ledger.notes import note_attack
from semiopen.vendor_sdk.ledger.records import AttackResult
from semiopen.vendor_sdk.packing.selecting import CheckedSelection


def audited_recovery(home: Path, seal: SealRecord) -> KnownRecovery | None:
    """By real audits alone: a package that has had only SOLID's table is still unaudited."""
    try:
        attack_results = ledger.attack_results() if (ledger := Home(home).find_ledger()) else []
    except (SemiOpenError, OSError) as error:
        warnings.warn(f"The home's audits cannot be read. {error}", SemiOpenWarning, stacklevel=3)
        attack_results = []
    if own := seal.audit:
        worst = known_recovery(
            seal, [each for each in attack_results if each.measure == own.measure]
        )
        if worst and breaks(worst, seal):
            warnings.warn(
                f"This audit passed, but an earlier attack went over your limit. {worst} Before "
                "you ship, audit with that attack's options too.",
                SemiOpenWarning,
                stacklevel=3,
            )
    return known_recovery(seal, [each for each in attack_results if each.is_audit])


def note_table(home: Path, seal: SealRecord, checked: CheckedSelection) -> None:
    if (ratio := checked.table_ratio[-1]) is not None:
        what = seal.source_sha256, seal.sealed_layers
        result = AttackResult(*what, "ratio", TABLE, checked.table_queries, ratio, is_audit=False)
        note_attack(home, result)
