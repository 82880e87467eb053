"""What a licence asks of the hardware, and what a customer reports of a machine.

docs/spec/attestation.md specifies both. Licences that embed a policy must stay readable for ever.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from semiopen.formats.documents import Document, Record, since

SEV_SNP = "sev-snp"
TDX = "tdx"
HARDWARE_KINDS = (SEV_SNP, TDX)

TDX_PRODUCT = "TDX"
PRODUCT_KINDS = {"Milan": SEV_SNP, "Genoa": SEV_SNP, "Turin": SEV_SNP, TDX_PRODUCT: TDX}
# The byte that holds each part, in AMD's TCB_VERSION and in Intel's TEE_TCB_SVN.
TCB_LAYOUTS = {
    "Milan": {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7},
    "Genoa": {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7},
    "Turin": {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7},
    TDX_PRODUCT: {"module": 0, "major": 1, "microcode": 2},
}
CHIP_ID_DIGITS = {SEV_SNP: 128, TDX: 32}
UP_TO_DATE = "UpToDate"
SMT_BIT = 0  # In SEV-SNP's platform_info. It is set while the host runs two threads on a core.

Measurement = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{96}(?:(?::[0-9a-f]{96}){3})?$")]
ChipId = Annotated[str, StringConstraints(pattern=r"^(?:[0-9a-f]{32}|[0-9a-f]{128})$")]
# Not a closed list: a licence that also names a later product still serves the earlier ones.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Tcb = dict[Name, Annotated[int, Field(ge=0, le=255)]]
Bits = Annotated[list[Annotated[int, Field(ge=0, le=63)]], Field(max_length=64)]
Cpuid = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{8}$")]


def split_tcb(product: str, packed: bytes) -> dict[str, int]:
    return {part: packed[index] for part, index in TCB_LAYOUTS[product].items()}


def higher_tcb(ours: Tcb, theirs: Tcb) -> Tcb:
    return ours | {part: max(level, ours.get(part, 0)) for part, level in theirs.items()}


def bits_of(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def name_bits(bits: Iterable[int]) -> str:
    """Such as `bit 1`, or `bits 0, 1`."""
    numbers = [str(bit) for bit in sorted(bits)]
    return f"bit{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def is_masked(chip_id: str) -> bool:
    """A host can have the firmware report zeros in place of the chip's id."""
    return not chip_id.strip("0")


class HardwarePolicy(Record):
    measurements: list[Measurement] = Field(default_factory=list)  # Empty matches nothing.
    chip_ids: list[ChipId] = Field(default_factory=list)  # Empty permits any chip.
    tcb_floors: dict[Name, Tcb] = Field(default_factory=dict)  # By product. Empty sets no floor.
    vmpl: Annotated[int, Field(ge=0, le=3)] = 0
    tdx_statuses: list[Name] = Field(default_factory=lambda: [UP_TO_DATE])
    # By product, and then by variant: an AMD processor's CPUID, or the TDX module's major version.
    # Each variant counts one part of the TCB on a scale of its own.
    variant_floors: dict[Name, dict[Name, Tcb]] = since(2, {})
    mitigation_bits: dict[Name, Bits] = since(2, {})  # By product, as is the next.
    platform_bits: dict[Name, Bits] = since(2, {})
    forbids_smt: bool = since(2, False)

    @model_validator(mode="after")
    def _each_product_has_a_floor(self) -> Self:
        """So the floors alone say which products pass, and an unknown one escapes no bit."""
        if {*self.variant_floors, *self.mitigation_bits, *self.platform_bits} - {*self.tcb_floors}:
            raise ValueError("a product that has bits or variants must be in tcb_floors")
        return self

    def vmpl_failures(self, vmpl: int | None) -> list[str]:
        if vmpl == self.vmpl:
            return []
        return [f"The report's VMPL is {'unknown' if vmpl is None else vmpl}, not {self.vmpl}."]

    def measurement_failures(self, measurement: str | None) -> list[str]:
        if measurement is None:
            return ["The evidence gives no measurement."]
        if measurement in self.measurements:
            return []
        failure = f"The measurement {measurement} is not one that the licence lists."
        if without_rtmr0(measurement) in map(without_rtmr0, self.measurements):
            failure += (
                " Only its RTMR 0 differs, which depends on the VM's memory, processors and "
                "devices, and on QEMU's version."
            )
        return [failure]

    def chip_failures(self, chip_id: str | None) -> list[str]:
        if not self.chip_ids:
            return []
        if chip_id is None or is_masked(chip_id):
            return ["The evidence does not show its chip id, and the licence lists chips."]
        if chip_id not in self.chip_ids:
            return [f"The chip {chip_id} is not one that the licence lists."]
        return []

    def floor_failures(
        self, product: str | None, variant: str | None, tcbs: Mapping[str, Tcb | None]
    ) -> list[str]:
        """`tcbs` are by the word that a failure uses for each."""
        if not self.tcb_floors:
            return []
        if product is None or product not in self.tcb_floors:
            return [
                f"The licence permits {', '.join(self.tcb_floors)}, "
                f"and sets no TCB floor for {product or 'an unknown product'}."
            ]
        failures, floors = [], dict(self.tcb_floors[product])
        variants = self.variant_floors.get(product, {})
        if variant is not None and variant in variants:
            floors = higher_tcb(floors, variants[variant])
        elif variants:
            which = f"{product}/{variant}" if variant else f"an unknown variant of {product}"
            failures.append(f"The licence sets TCB floors by variant, but none for {which}.")
        for which, tcb in tcbs.items():
            for part, floor in floors.items():
                level = (tcb or {}).get(part)
                if level is None:
                    failures.append(f"The {which} TCB has no part named {part}.")
                elif level < floor:
                    failures.append(
                        f"The {which} TCB has {part}={level}, below the floor of {floor}."
                    )
        return failures

    def mitigation_failures(
        self, product: str | None, vectors: Mapping[str, Bits | None]
    ) -> list[str]:
        """`vectors` are by the word that a failure uses for each."""
        required = set(self.mitigation_bits.get(product or "", ()))
        if required and None in vectors.values():
            return [
                f"The licence requires mitigation {name_bits(required)}, which only a report of "
                "version 5 or later can show."
            ]
        return [
            f"The {which} mitigation vector lacks {name_bits(missing)}."
            for which, bits in vectors.items()
            if (missing := required.difference(bits or ()))
        ]

    def platform_failures(self, product: str | None, bits: Bits | None) -> list[str]:
        """For SEV-SNP. A bit that the policy does not name may be either way."""
        failures = []
        if missing := set(self.platform_bits.get(product or "", ())).difference(bits or ()):
            failures.append(f"The report's platform_info lacks {name_bits(missing)}.")
        if self.forbids_smt and (bits is None or SMT_BIT in bits):
            failures.append("The licence forbids SMT, and the report does not show that it is off.")
        return failures


def without_rtmr0(measurement: str) -> list[str]:
    mrtd, *rtmrs = measurement.split(":")
    return [mrtd, *rtmrs[1:]]


class Machine(Document):
    """The customer's own word, unsigned. That is why it can never carry a measurement."""

    FORMAT = "semiopen.machine"
    VERSION = 2

    tee: Name
    product: Name
    chip_id: ChipId
    tcb: Tcb
    # These are SEV-SNP's. Each is None where the report, or the release that read it, lacked it.
    cpuid: Cpuid | None = since(2, None)
    mitigation_bits: Bits | None = since(2, None)  # Those that were set at launch, and still are.
    platform_bits: Bits | None = since(2, None)

    @property
    def variant(self) -> str | None:
        return str(self.tcb["major"]) if self.tee == TDX else self.cpuid

    def firmware_failures(self, policy: HardwarePolicy) -> list[str]:
        """The floors and mitigation bits on which a report of this machine would fail."""
        return [
            *policy.floor_failures(self.product, self.variant, {"machine's": self.tcb}),
            *policy.mitigation_failures(self.product, {"machine's": self.mitigation_bits}),
        ]

    def platform_failures(self, policy: HardwarePolicy) -> list[str]:
        is_snp = self.tee == SEV_SNP
        return policy.platform_failures(self.product, self.platform_bits) if is_snp else []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if PRODUCT_KINDS.get(self.product) != self.tee:
            raise ValueError(f"{self.product} is not a known {self.tee} product")
        if len(self.chip_id) != CHIP_ID_DIGITS[self.tee]:
            raise ValueError(f"a {self.tee} chip_id has {CHIP_ID_DIGITS[self.tee]} digits")
        if self.tcb.keys() != TCB_LAYOUTS[self.product].keys():
            raise ValueError(f"tcb must hold {', '.join(TCB_LAYOUTS[self.product])}")
        return self
