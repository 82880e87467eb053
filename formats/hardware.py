"""What a licence asks of the hardware, and what a customer reports of a machine.

docs/attestation.md specifies both. Licences that embed a policy must stay readable for ever.
"""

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
