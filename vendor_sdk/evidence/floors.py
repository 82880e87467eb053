"""What a policy asks of one product's firmware, in a form that can be typed and combined."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.tee.hardware_policy import (
    PRODUCT_KINDS,
    SEV_SNP,
    TCB_LAYOUTS,
    TDX,
    HardwarePolicy,
    Tcb,
    bits_of,
    higher_tcb,
)
from semiopen.vendor_sdk.evidence.typed_values import choose, plain_hex, quoted, require_kind

MITIGATIONS = "mitigations"
PLATFORM = "platform"
FLOOR_HINT = "Write a floor such as Genoa:snp=28, Genoa/00a10f11:microcode=86 or TDX/1:module=6."

_POLICY_FIELDS = {MITIGATIONS: "mitigation_bits", PLATFORM: "platform_bits"}


@dataclass(frozen=True)
class Floor:
    levels: Tcb = field(default_factory=dict)
    variants: dict[str, Tcb] = field(default_factory=dict)
    bits: dict[str, set[int]] = field(default_factory=dict)  # By MITIGATIONS and PLATFORM.

    def raised_to(self, other: "Floor") -> "Floor":
        """The higher of each level, and the bits of both."""
        return Floor(
            higher_tcb(self.levels, other.levels),
            self.variants
            | {
                name: higher_tcb(self.variants.get(name, {}), n)
                for name, n in other.variants.items()
            },
            self.bits | {name: self.bits.get(name, set()) | n for name, n in other.bits.items()},
        )

    def changed_by(self, other: "Floor") -> "Floor":
        """Whatever `other` names is as it says, even if that is lower."""
        return Floor(
            self.levels | other.levels,
            self.variants
            | {name: self.variants.get(name, {}) | n for name, n in other.variants.items()},
            self.bits | other.bits,
        )


def floors_of(policy: HardwarePolicy) -> dict[str, Floor]:
    return {
        product: Floor(
            levels,
            policy.variant_floors.get(product, {}),
            {
                name: set(bits)
                for name, policy_field in _POLICY_FIELDS.items()
                if (bits := getattr(policy, policy_field).get(product))
            },
        )
        for product, levels in policy.tcb_floors.items()
    }


def policy_fields(floors: Mapping[str, Floor]) -> dict[str, Any]:
    """The reverse of `floors_of`. Nothing empty is written, since it would need version 2."""
    return {
        "tcb_floors": {product: floor.levels for product, floor in floors.items()},
        "variant_floors": {p: floor.variants for p, floor in floors.items() if floor.variants},
        **{
            policy_field: {p: sorted(f.bits[name]) for p, f in floors.items() if f.bits.get(name)}
            for name, policy_field in _POLICY_FIELDS.items()
        },
    }


def parse_floors(texts: Iterable[str], tees: Sequence[str]) -> dict[str, Floor]:
    floors: dict[str, Floor] = {}
    for text in texts:
        product, floor = _parse_floor(text, tees)
        floors[product] = floors.get(product, Floor()).raised_to(floor)
    return floors


def require_known(product: str, floor: Floor, tees: Sequence[str]) -> None:
    """For a floor from another licence, which may have had other kinds, or a later release."""
    _choose_product(product, tees)
    for part in floor.levels:
        choose(part, TCB_LAYOUTS[product], f"part of the {product} TCB")


def _choose_product(name: str, tees: Sequence[str]) -> str:
    product = choose(name, PRODUCT_KINDS, "product")
    require_kind(PRODUCT_KINDS[product], tees, f"The TCB floor of {product}")
    return product


def _parse_floor(text: str, tees: Sequence[str]) -> tuple[str, Floor]:
    subject, colon, settings = text.partition(":")
    if not colon:
        raise SemiOpenError(f"The TCB floor {quoted(text)} names no product.", FLOOR_HINT)
    name, slash, variant = subject.partition("/")
    product = _choose_product(name, tees)
    masks = [*_POLICY_FIELDS] if PRODUCT_KINDS[product] == SEV_SNP and not slash else []
    values: dict[str, int] = {}
    for given, value in map(_parse_setting, settings.lower().split(",")):
        part = choose(given, [*TCB_LAYOUTS[product], *masks], f"part of the {subject.strip()} TCB")
        if part in values:
            raise SemiOpenError(f"The TCB floor of {product} gives {part} twice.")
        values[part] = value
    bits = {mask: set(bits_of(values.pop(mask))) for mask in masks if mask in values}
    if slash:
        return product, Floor(variants={_parse_variant(variant, product): values})
    return product, Floor(values, bits=bits)


def _parse_setting(setting: str) -> tuple[str, int]:
    found = re.fullmatch(r"\s*(\w+)\s*=\s*(?:0x([0-9a-f]{1,16})|([0-9]{1,19}))\s*", setting)
    if found:
        value = int(found[2], 16) if found[2] else int(found[3])
        if value <= 255 or found[1] in _POLICY_FIELDS:
            return found[1], value
    raise SemiOpenError(
        f"{quoted(setting)} is not a TCB part with a level from 0 to 255.", FLOOR_HINT
    )


def _parse_variant(text: str, product: str) -> str:
    if PRODUCT_KINDS[product] == TDX:
        if re.fullmatch(r"[0-9]{1,3}", text.strip()) and int(text) <= 255:
            return str(int(text))
        raise SemiOpenError(f"{quoted(text)} is not a TDX module's major version.", FLOOR_HINT)
    if re.fullmatch(r"(00)?[0-9a-f]{6}", digits := plain_hex(text)):
        return digits.zfill(8)
    raise SemiOpenError(
        f"{quoted(text)} is not a processor's CPUID.",
        "Give it as AMD's bulletins and a machine file do, such as 00a10f11.",
    )
