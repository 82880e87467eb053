"""What a licence asks of the hardware, and what a customer reports of a machine.

docs/spec/attestation.md specifies both. Licences that embed a policy must stay readable for ever.
"""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from semiopen.formats.documents import Document, Record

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

Measurement = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{96}(?:(?::[0-9a-f]{96}){3})?$")]
ChipId = Annotated[str, StringConstraints(pattern=r"^(?:[0-9a-f]{32}|[0-9a-f]{128})$")]
# Not a closed list: a licence that also names a later product still serves the earlier ones.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Tcb = dict[Name, Annotated[int, Field(ge=0, le=255)]]


def split_tcb(product: str, packed: bytes) -> dict[str, int]:
    return {part: packed[index] for part, index in TCB_LAYOUTS[product].items()}


def is_masked(chip_id: str) -> bool:
    """A host can have the firmware report zeros in place of the chip's id."""
    return not chip_id.strip("0")


class HardwarePolicy(Record):
    measurements: list[Measurement] = Field(default_factory=list)  # Empty matches nothing.
    chip_ids: list[ChipId] = Field(default_factory=list)  # Empty permits any chip.
    tcb_floors: dict[Name, Tcb] = Field(default_factory=dict)  # By product. Empty sets no floor.
    vmpl: Annotated[int, Field(ge=0, le=3)] = 0
    tdx_statuses: list[Name] = Field(default_factory=lambda: [UP_TO_DATE])

    def vmpl_failures(self, vmpl: int | None) -> list[str]:
        if vmpl == self.vmpl:
            return []
        return [f"The report's VMPL is {'unknown' if vmpl is None else vmpl}, not {self.vmpl}."]

    def measurement_failures(self, measurement: str | None) -> list[str]:
        if measurement is None:
            return ["The evidence gives no measurement."]
        if measurement not in self.measurements:
            return [f"The measurement {measurement} is not one that the licence lists."]
        return []

    def chip_failures(self, chip_id: str | None) -> list[str]:
        if not self.chip_ids:
            return []
        if chip_id is None or is_masked(chip_id):
            return ["The evidence does not show its chip id, and the licence lists chips."]
        if chip_id not in self.chip_ids:
            return [f"The chip {chip_id} is not one that the licence lists."]
        return []

    def floor_failures(self, product: str | None, tcbs: Mapping[str, Tcb | None]) -> list[str]:
        """`tcbs` are by the word that a failure uses for each."""
        if not self.tcb_floors:
            return []
        if product is None or product not in self.tcb_floors:
            return [f"The licence sets TCB floors, but none for {product or 'an unknown product'}."]
        failures = []
        for which, tcb in tcbs.items():
            for part, floor in self.tcb_floors[product].items():
                level = (tcb or {}).get(part)
                if level is None:
                    failures.append(f"The {which} TCB has no part named {part}.")
                elif level < floor:
                    failures.append(
                        f"The {which} TCB has {part}={level}, below the floor of {floor}."
                    )
        return failures


class Machine(Document):
    """The customer's own word, unsigned. That is why it can never carry a measurement."""

    FORMAT = "semiopen.machine"

    tee: Name
    product: Name
    chip_id: ChipId
    tcb: Tcb

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if PRODUCT_KINDS.get(self.product) != self.tee:
            raise ValueError(f"{self.product} is not a known {self.tee} product")
        if len(self.chip_id) != CHIP_ID_DIGITS[self.tee]:
            raise ValueError(f"a {self.tee} chip_id has {CHIP_ID_DIGITS[self.tee]} digits")
        if self.tcb.keys() != TCB_LAYOUTS[self.product].keys():
            raise ValueError(f"tcb must hold {', '.join(TCB_LAYOUTS[self.product])}")
        return self
