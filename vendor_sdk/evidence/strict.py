"""The strict policy's floors, and how another policy falls short of it."""

from collections.abc import Iterator, Sequence

from semiopen.formats.tee.hardware_policy import (
    SEV_SNP,
    TDX_PRODUCT,
    UP_TO_DATE,
    HardwarePolicy,
    name_bits,
)
from semiopen.vendor_sdk.evidence.floors import MITIGATIONS, PLATFORM, Floor, floors_of

MILAN = "Milan"

_ALIAS_CHECK_BIT = 5


def _amd(snp: int, mitigation_bit: int, microcode: dict[str, int]) -> Floor:
    return Floor(
        {"snp": snp},
        {cpuid: {"microcode": level} for cpuid, level in microcode.items()},
        {MITIGATIONS: {mitigation_bit}, PLATFORM: {_ALIAS_CHECK_BIT}},
    )


# AMD's bulletins as other verifiers quote them, not checked at AMD: SB-3034 for `snp`, SB-3020 for
# the mitigation bit, SB-3023 and SB-3027 for microcode, and SB-3015 for the alias check.
# docs/spec/attestation.md lists the later bulletins that these do not cover.
STRICT_FLOORS = {
    MILAN: _amd(29, 1, {"00a00f11": 222, "00a00f12": 71}),
    "Genoa": _amd(28, 1, {"00a10f11": 86, "00a10f12": 81, "00aa0f02": 27}),
    "Turin": _amd(5, 0, {"00b00f21": 81, "00b10f10": 78}),
    TDX_PRODUCT: Floor(),  # Intel rates each platform itself, and only UpToDate passes.
}
_AMD_PRODUCTS = [product for product in STRICT_FLOORS if product != TDX_PRODUCT]


def cautions(tees: Sequence[str], policy: HardwarePolicy) -> Iterator[str]:
    """Name all that a policy admits and the strict one would not."""
    if statuses := [status for status in policy.tdx_statuses if status != UP_TO_DATE]:
        yield (
            f"The licence admits TDX platforms that Intel rates {', '.join(statuses)}. "
            f"The strict policy admits only {UP_TO_DATE}."
        )
    if SEV_SNP not in tees:
        return
    floors = floors_of(policy) or dict.fromkeys(_AMD_PRODUCTS, Floor())
    gaps = [
        f"{product} {', '.join(gap)}"
        for product in _AMD_PRODUCTS
        if product in floors and (gap := _gap(floors[product], STRICT_FLOORS[product]))
    ]
    if gaps:
        yield (
            "The licence admits firmware with known flaws that let a host into the enclave: "
            f"{'; '.join(gaps)}. The strict policy (--strict) refuses it."
        )
    if MILAN in floors:
        yield (
            "The licence admits Milan processors, whose reports can reportedly be forged at any "
            "firmware level. The strict policy (--strict) leaves them out, unless you ask for them."
        )
    if policy.vmpl:
        yield (
            f"The licence admits an enclave at VMPL {policy.vmpl}, whose memory is open to "
            "whatever runs at VMPL 0. The strict policy admits only VMPL 0."
        )


def _gap(floor: Floor, strict: Floor) -> list[str]:
    gap = [
        f"below {part}={level}"
        for part, level in strict.levels.items()
        if floor.levels.get(part, 0) < level
    ]
    for name, words in ((MITIGATIONS, "mitigation"), (PLATFORM, "platform")):
        if missing := strict.bits[name] - floor.bits.get(name, set()):
            gap.append(f"without {words} {name_bits(missing)}")
    if unknown := [variant for variant in floor.variants if variant not in strict.variants]:
        gap.append(f"with the unknown CPUID {' or '.join(unknown)}")
    # A floor that lists no variants admits them all.
    if any(
        _microcode(floor, variant) < _microcode(strict, variant)
        for variant in floor.variants or strict.variants
    ):
        gap.append("with old microcode")
    return gap


def _microcode(floor: Floor, variant: str) -> int:
    return max(each.get("microcode", 0) for each in (floor.levels, floor.variants.get(variant, {})))
