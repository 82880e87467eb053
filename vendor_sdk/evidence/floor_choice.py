"""A new policy's floors: from an old policy, the strict one, the vendor's words and machines."""

import warnings
from collections.abc import Mapping, Sequence

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.tee.hardware_policy import (
    PRODUCT_KINDS,
    SEV_SNP,
    TDX,
    TDX_PRODUCT,
    Machine,
    Tcb,
)
from semiopen.vendor_sdk.evidence.floors import Floor, require_known
from semiopen.vendor_sdk.evidence.strict import MILAN, STRICT_FLOORS

# The part of the TCB that each variant counts on a scale of its own.
_SCALED_PARTS = {SEV_SNP: "microcode", TDX: "module"}
_ASK_FOR_MILAN = "Give --allow-milan if you accept that Milan's reports can reportedly be forged."


def choose_floors(
    tees: Sequence[str],
    old: Mapping[str, Floor],
    typed: Mapping[str, Floor],
    machines: Sequence[Machine],
    *,
    strict: bool | None,
    allow_milan: bool,
) -> dict[str, Floor]:
    """`strict` raises the old floors to the strict ones if true, and drops their bits if false."""
    _warn_of_whole_products(typed)
    if strict is False:
        old = {product: Floor(floor.levels) for product, floor in old.items()}
    if not (strict or (strict is None and _is_from_strict(old))):
        return _plain_floors(tees, typed or old, machines)

    floors = {p: floor for p, floor in old.items() if PRODUCT_KINDS.get(p) in tees}
    if strict:
        floors = _raised_to_strict(tees, floors, allow_milan or MILAN in typed)
    elif new_kinds := [*set(tees) - {PRODUCT_KINDS[product] for product in floors}]:
        floors |= _raised_to_strict(new_kinds, {}, wants_milan=False)
    for product, floor in typed.items():
        floors[product] = floors.get(product, STRICT_FLOORS[product]).changed_by(floor)
    for product, group in _by_product(machines).items():
        # A machine file is the customer's word, so it does not count as asking.
        if product == MILAN and MILAN not in floors:
            raise SemiOpenError(
                f"The machine with chip {group[0].chip_id[:16]} is a Milan, which the strict "
                "policy leaves out.",
                _ASK_FOR_MILAN,
            )
        floor = floors.get(product, STRICT_FLOORS[product])
        floors[product] = floor.raised_to(_floor_by_variant(group, floor))
    return floors


def raise_floors(old: Mapping[str, Floor], typed: Mapping[str, Floor]) -> dict[str, Floor]:
    """The result admits nothing that `old` refuses."""
    _warn_of_whole_products(typed)
    floors = dict(old)
    for product, floor in typed.items():
        own = floors.get(product, Floor())
        added = [product] if old and product not in old else []
        added += [
            f"{product}/{v}" for v in floor.variants if own.variants and v not in own.variants
        ]
        if added:
            raise SemiOpenError(
                f"The licence does not permit {added[0]}, so it has no such floor to raise.",
                "Leave that floor out, or permit more with `semiopen license issue --like`.",
            )
        floors[product] = own.raised_to(floor)
    return floors


def _is_from_strict(floors: Mapping[str, Floor]) -> bool:
    """A licence does not record that it is strict, so its floors must show it."""
    is_bare_tdx = floors == {TDX_PRODUCT: STRICT_FLOORS[TDX_PRODUCT]}
    return is_bare_tdx or any(floor.bits or floor.variants for floor in floors.values())


def _warn_of_whole_products(typed: Mapping[str, Floor]) -> None:
    for product, floor in typed.items():
        if (part := _SCALED_PARTS[PRODUCT_KINDS[product]]) in floor.levels:
            example = next(iter(STRICT_FLOORS[product].variants), "1")
            warnings.warn(
                f"The floor on {part} holds for every variant of {product}, beside any floor of "
                "the variant's own, though each counts on another scale. To set it for one, write "
                f"it as {product}/{example}:{part}={floor.levels[part]}.",
                SemiOpenWarning,
                stacklevel=2,
            )


def _plain_floors(
    tees: Sequence[str], given: Mapping[str, Floor], machines: Sequence[Machine]
) -> dict[str, Floor]:
    """Low enough for every machine, except that no customer's file lowers the vendor's floor.

    A machine adds nothing that release 0.1.0 could not enforce.
    """
    floors = {}
    for product, group in _by_product(machines).items():
        floors[product] = Floor(_lowest(group))
        if len({machine.variant for machine in group} - {None}) > 1:
            warnings.warn(
                f"The {product} machines count their {_SCALED_PARTS[group[0].tee]} levels on "
                "different scales, and the licence takes the lowest for all. With --strict, each "
                "variant has a floor of its own.",
                SemiOpenWarning,
                stacklevel=2,
            )
    for product, floor in given.items():
        require_known(product, floor, tees)
        floors[product] = floors.get(product, Floor()).raised_to(floor)
    return floors


def _raised_to_strict(
    tees: Sequence[str], old: Mapping[str, Floor], wants_milan: bool
) -> dict[str, Floor]:
    """An old policy that names products or variants keeps to them, so that it never widens."""
    floors = dict(old)
    # Only a vendor who asked for Milan gave it bits. Its levels may be from a customer's file.
    if MILAN in old and not (wants_milan or old[MILAN].bits):
        del floors[MILAN]
        if all(PRODUCT_KINDS[product] != SEV_SNP for product in floors):
            raise SemiOpenError(
                "The only AMD processor that the earlier terms permit is Milan, which the strict "
                "policy leaves out.",
                _ASK_FOR_MILAN,
            )
        warnings.warn(
            f"The earlier terms permit Milan, and these do not. {_ASK_FOR_MILAN}",
            SemiOpenWarning,
            stacklevel=2,
        )
    open_kinds = set(tees) - {PRODUCT_KINDS[product] for product in floors}
    for product, strict in STRICT_FLOORS.items():
        is_added = wants_milan if product == MILAN else PRODUCT_KINDS[product] in open_kinds
        if is_added or product in floors:
            own = floors.get(product, Floor())
            raised = strict.raised_to(own)
            variants = {name: raised.variants[name] for name in own.variants or raised.variants}
            floors[product] = Floor(raised.levels, variants, raised.bits)
    return floors


def _floor_by_variant(machines: Sequence[Machine], vendors: Floor) -> Floor:
    """For machines of one product. They add no variant to a list that the vendor's floor has."""
    levels, scaled = _lowest(machines), _SCALED_PARTS[machines[0].tee]
    variants: dict[str, Tcb] = {}
    for machine in machines:
        if machine.variant and (machine.variant in vendors.variants or not vendors.variants):
            same = [each for each in machines if each.variant == machine.variant]
            variants[machine.variant] = {scaled: _lowest(same)[scaled]}
    if all(machine.variant for machine in machines):
        levels = {part: level for part, level in levels.items() if part not in (scaled, "major")}
    return Floor(levels, variants)


def _by_product(machines: Sequence[Machine]) -> dict[str, list[Machine]]:
    groups: dict[str, list[Machine]] = {}
    for machine in machines:
        groups.setdefault(machine.product, []).append(machine)
    return groups


def _lowest(machines: Sequence[Machine]) -> Tcb:
    return {part: min(machine.tcb[part] for machine in machines) for part in machines[0].tcb}
