"""The byte layouts of SEV-SNP evidence: the report, and the host's table of certificates.

Parsing authenticates nothing.
"""

import struct
import uuid
from dataclasses import dataclass
from typing import Self

from semiopen.formats.errors import FormatError
from semiopen.formats.tee.hardware_policy import bits_of

REPORT_BYTES = 1184
VERSIONS = range(2, 7)  # Version 6 adds fields only for Venice, whose root is not pinned.
VCEK = "VCEK"
VLEK = "VLEK"

_SIGNED_BYTES = 0x2A0
_SIGNATURE_END = 0x330
_ECDSA_P384_SHA384 = 1
_SIGNERS = {0: VCEK, 1: VLEK}
_POLICY_MIGRATION_AGENT = 1 << 18
_POLICY_DEBUG = 1 << 19

_TABLE_ENTRY = struct.Struct("<16sII")
_MAX_TABLE_ENTRIES = 16
_CERTIFICATE_GUIDS = {
    uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes,  # VCEK
    uuid.UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1").bytes,  # VLEK
    uuid.UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782").bytes,  # ASK or ASVK
    uuid.UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae").bytes,  # ARK
}


@dataclass(frozen=True)
class SnpReport:
    policy: int
    vmpl: int
    signer: str
    report_data: bytes
    measurement: bytes
    chip_id: bytes
    cpu: tuple[int, int] | None  # Family and model, which version 2 lacks.
    cpuid: str | None  # Those and the stepping, in the form of AMD's bulletins.
    platform_bits: list[int]
    mitigation_bits: list[int] | None  # This and the next came with version 5.
    launch_mitigation_bits: list[int] | None
    reported_tcb: bytes  # Packed, since the layout depends on the product.
    launch_tcb: bytes
    signed_bytes: bytes
    signature: tuple[int, int]

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) != REPORT_BYTES:
            raise FormatError(f"An SEV-SNP report has {REPORT_BYTES} bytes, not {len(data)}.")

        def field(offset: int, size: int) -> bytes:
            return data[offset : offset + size]

        def number(offset: int, size: int) -> int:
            return int.from_bytes(field(offset, size), "little")

        version = number(0x000, 4)
        if version not in VERSIONS:
            raise FormatError(
                f"The SEV-SNP report has version {version}; "
                f"this semiopen reads {VERSIONS[0]} to {VERSIONS[-1]}."
            )
        signer = _SIGNERS.get(number(0x048, 4) >> 2 & 0b111)
        if signer is None:
            raise FormatError("The SEV-SNP report is signed by neither a VCEK nor a VLEK.")
        if number(0x034, 4) != _ECDSA_P384_SHA384:
            raise FormatError("The SEV-SNP report names an unknown signature algorithm.")
        if any(data[_SIGNATURE_END:]):  # No signature covers these.
            raise FormatError("The SEV-SNP report has data after its signature.")
        return cls(
            policy=number(0x008, 8),
            vmpl=number(0x030, 4),
            signer=signer,
            report_data=field(0x050, 64),
            measurement=field(0x090, 48),
            chip_id=field(0x1A0, 64),
            cpu=(data[0x188], data[0x189]) if version >= 3 else None,
            cpuid=_cpuid(*field(0x188, 3)) if version >= 3 else None,
            platform_bits=bits_of(number(0x040, 8)),
            mitigation_bits=bits_of(number(0x200, 8)) if version >= 5 else None,
            launch_mitigation_bits=bits_of(number(0x1F8, 8)) if version >= 5 else None,
            reported_tcb=field(0x180, 8),
            launch_tcb=field(0x1F0, 8),
            signed_bytes=data[:_SIGNED_BYTES],
            signature=(number(0x2A0, 72), number(0x2E8, 72)),
        )

    @property
    def allows_debug(self) -> bool:
        return bool(self.policy & _POLICY_DEBUG)

    @property
    def allows_migration(self) -> bool:
        return bool(self.policy & _POLICY_MIGRATION_AGENT)


def _cpuid(family: int, model: int, stepping: int) -> str:
    """EAX of CPUID's first leaf, which splits the family and the model in two."""
    base = min(family, 0xF)
    return f"0{family - base:02x}{model >> 4:x}0{base:x}{model & 0xF:x}{stepping & 0xF:x}"


def product_of_cpu(family: int, model: int) -> str | None:
    if family == 0x19 and model <= 0x0F:
        return "Milan"
    if family == 0x19 and (model <= 0x1F or 0xA0 <= model <= 0xAF):
        return "Genoa"
    if family == 0x1A and model <= 0x11:
        return "Turin"
    return None


def parse_certificate_table(table: bytes) -> list[bytes]:
    """The certificates in an extended report's table. Entries of other kinds are passed over."""
    if not table:
        return []
    certificates: list[bytes] = []
    for index in range(min(_MAX_TABLE_ENTRIES + 1, len(table) // _TABLE_ENTRY.size)):
        guid, offset, length = _TABLE_ENTRY.unpack_from(table, index * _TABLE_ENTRY.size)
        if not any(guid):
            return certificates
        if offset + length > len(table):
            raise FormatError("The host's certificate table points past its own end.")
        if guid in _CERTIFICATE_GUIDS:
            certificates.append(table[offset : offset + length])
    raise FormatError("The host's certificate table has no closing entry.")
