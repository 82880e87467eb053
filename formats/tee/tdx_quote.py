"""The byte layout of a TDX quote's header and body, which its signature covers.

Parsing authenticates nothing.
"""

from dataclasses import dataclass
from typing import Self

from semiopen.formats.errors import FormatError
from semiopen.formats.tee.hardware_policy import TDX_PRODUCT, split_tcb

_BODY_OFFSETS = {4: 48, 5: 54}  # By version. Version 5 puts the body's type and size before it.
_TD_BODY_TYPES = (2, 3, 4)  # Each extends the one before. Type 1 is an SGX enclave's.
_BODY_BYTES = 584
_ATTRIBUTE_DEBUG = 1 << 0
_ATTRIBUTE_MIGRATABLE = 1 << 29


@dataclass(frozen=True)
class TdxQuote:
    tcb: dict[str, int]
    attributes: int
    mrtd: bytes
    rtmrs: list[bytes]
    report_data: bytes

    @classmethod
    def parse(cls, data: bytes) -> Self:
        version = int.from_bytes(data[:2], "little")
        if version not in _BODY_OFFSETS:
            raise FormatError(f"The TDX quote has version {version}; this semiopen reads 4 and 5.")
        body = data[_BODY_OFFSETS[version] :][:_BODY_BYTES]
        is_of_a_td = version == 4 or int.from_bytes(data[48:50], "little") in _TD_BODY_TYPES
        if len(body) < _BODY_BYTES or not is_of_a_td:
            raise FormatError("The TDX quote holds no report of a TDX guest.")
        return cls(
            tcb=split_tcb(TDX_PRODUCT, body[:16]),
            attributes=int.from_bytes(body[120:128], "little"),
            mrtd=body[136:184],
            rtmrs=[body[start : start + 48] for start in range(328, 520, 48)],
            report_data=body[520:584],
        )

    @property
    def measurement(self) -> str:
        """As a licence lists it: MRTD:RTMR0:RTMR1:RTMR2."""
        return ":".join(register.hex() for register in (self.mrtd, *self.rtmrs[:3]))

    @property
    def allows_debug(self) -> bool:
        return bool(self.attributes & _ATTRIBUTE_DEBUG)

    @property
    def allows_migration(self) -> bool:
        return bool(self.attributes & _ATTRIBUTE_MIGRATABLE)
