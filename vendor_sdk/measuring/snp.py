"""SEV-SNP's launch digest. sev-snp-measure does the measuring; this feeds it digests, not paths."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sevsnpmeasure.gctx import GCTX
from sevsnpmeasure.guest import snp_update_metadata_pages
from sevsnpmeasure.ovmf import SectionType
from sevsnpmeasure.sev_hashes import SevHashes
from sevsnpmeasure.sev_mode import SevMode
from sevsnpmeasure.vcpu_types import CPU_SIGS
from sevsnpmeasure.vmm_types import VMMType
from sevsnpmeasure.vmsa import VMSA

from semiopen.formats.errors import FormatError
from semiopen.vendor_sdk.measuring.ovmf import PAGE_BYTES, read_ovmf

_MAX_SECTIONS_BYTES = 64 << 20
_LAST_TABLE_OFFSET = PAGE_BYTES - 176  # The table must end within its page.


class KernelHashes(SevHashes):  # type: ignore[misc]
    """The three SHA-256 digests that QEMU's `kernel-hashes=on` puts in a measured page."""

    def __init__(self, kernel_sha256: bytes, initrd_sha256: bytes, cmdline: str) -> None:
        self.kernel_hash = kernel_sha256
        self.initrd_hash = initrd_sha256
        self.cmdline_hash = hashlib.sha256(cmdline.encode() + b"\0").digest()


@dataclass(frozen=True)
class SnpFirmware:
    """All that the launch digest takes from a firmware."""

    digest: bytes  # The launch digest after the firmware's own pages.
    sections: list[Any]  # The further pages that it asks for, as sev-snp-measure describes them.
    table_address: int  # Zero if it has no place for the kernel hashes.
    reset_address: int  # Where every vCPU but the first starts.

    @classmethod
    def read(cls, path: Path) -> Self:
        ovmf = read_ovmf(path)
        try:
            sections = ovmf.metadata_items()
            kinds = {section.section_type() for section in sections}
            reset_address = ovmf.sev_es_reset_eip()
        except (RuntimeError, ValueError):
            kinds, reset_address = set(), 0
        if (
            not reset_address
            or SectionType.SNP_SECRETS not in kinds
            or any(section.size % PAGE_BYTES for section in sections)
            or sum(section.size for section in sections) > _MAX_SECTIONS_BYTES
        ):
            raise FormatError(
                f"{path} is not firmware for SEV-SNP.", "Use OVMF's AmdSev build (ovmf-amdsev)."
            )
        address = ovmf.sev_hashes_table_gpa() if ovmf.is_sev_hashes_table_supported() else 0
        # Only this section is measured, so a table anywhere else would bind nothing.
        pages = [
            (section.gpa, section.size)
            for section in sections
            if section.section_type() == SectionType.SNP_KERNEL_HASHES
        ]
        offset = address % PAGE_BYTES
        is_measured = pages == [(address - offset, PAGE_BYTES)] and offset <= _LAST_TABLE_OFFSET
        context = GCTX()
        context.update_normal_pages(ovmf.gpa(), ovmf.data())
        return cls(context.ld(), sections, address if is_measured else 0, reset_address)

    @classmethod
    def read_with_table(cls, path: Path) -> Self:
        firmware = cls.read(path)
        if not firmware.table_address:
            raise FormatError(
                f"The firmware {path} has no measured page for the kernel's hashes, "
                "so its measurement would fit any kernel.",
                "Use OVMF's AmdSev build (ovmf-amdsev).",
            )
        return firmware

    # sev-snp-measure asks these three things of a firmware.

    def metadata_items(self) -> list[Any]:
        return self.sections

    def sev_hashes_table_gpa(self) -> int:
        return self.table_address

    def has_metadata_section(self, kind: object) -> bool:
        return any(section.section_type() == kind for section in self.sections)


def launch_digests(
    firmware: SnpFirmware,
    hashes: KernelHashes | None,
    cpu: str,
    guest_features: int,
    max_vcpus: int,
    vmm: Any = VMMType.QEMU,
) -> Iterator[tuple[int, str]]:
    """Each count of vCPUs with its digest. The vCPUs come last, so each adds only one step."""
    context = GCTX(firmware.digest)
    snp_update_metadata_pages(context, firmware, hashes, vmm)
    registers = VMSA(SevMode.SEV_SNP, firmware.reset_address, CPU_SIGS[cpu], guest_features, vmm)
    for vcpus, page in enumerate(registers.pages(max_vcpus), 1):
        context.update_vmsa_page(page)
        yield vcpus, context.hex_ld()
