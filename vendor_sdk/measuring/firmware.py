"""The rule for SEV-SNP's firmware: it must refuse whatever the measured hashes do not name."""

from pathlib import Path

from semiopen.formats.errors import IntegrityError
from semiopen.formats.files import sha256_file
from semiopen.formats.image.description import SNP_FIRMWARE_FILE

KNOWN = {
    "3e4fd0b3fe3b2dbe481c3d9e99418a034174f26cbe1f55aa212b0f18c12d2d6f": "ovmf-amdsev 2026.08+ds-2",
}


def require_enforcing(folder: Path) -> None:
    if sha256_file(folder / SNP_FIRMWARE_FILE) not in KNOWN:
        raise IntegrityError(
            f"{folder / SNP_FIRMWARE_FILE} is not known to enforce the kernel's hashes.",
            "Use OVMF's AmdSev build (ovmf-amdsev).",
        )
