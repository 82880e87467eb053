"""The vendor's folder of certificates and collateral: dropped in by hand, or downloaded."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.errors import FormatError
from semiopen.formats.files import read_capped, write_private
from semiopen.vendor_sdk.evidence._amd_certificates import (
    Certificate,
    RevocationList,
    load_certificates,
    load_revocation_list,
)

MAX_FILE_BYTES = 4 << 20
_CERTIFICATE_SUFFIXES = (".pem", ".der", ".crt", ".cer")


class Folder:
    """Read anew for each appraisal, so a new file takes effect without a restart."""

    def __init__(self, path: Path) -> None:
        self._amd, self._intel = path / "amd", path / "intel"

    def certificates(self) -> tuple[list[Certificate], list[str]]:
        """With a note on each unreadable file. One such must not shut out every other chip."""
        certificates, notes = [], []
        for path in self._amd_files(_CERTIFICATE_SUFFIXES):
            what = f"The vendor's file {path.name}"
            try:
                certificates += load_certificates(_read(path), what)
            except FormatError as error:
                notes.append(error.message)
        return certificates, notes

    def revocation_lists(self) -> list[RevocationList]:
        """Raises for an unreadable one, which might be the one that revokes."""
        return [
            load_revocation_list(_read(path), f"The vendor's file {path.name}")
            for path in self._amd_files((".crl",))
        ]

    def collateral(self, fmspc: str) -> bytes | None:
        path = self._intel / f"{fmspc}.json"
        return _read(path) if path.exists() else None

    def keep_certificates(self, certificates: Iterable[Certificate]) -> None:
        for certificate in certificates:
            path = self._amd / f"{certificate.name}-{certificate.sha256[:16]}.der"
            _keep(path, certificate.parsed.public_bytes(Encoding.DER))

    def keep_collateral(self, fmspc: str, collateral: bytes) -> None:
        _keep(self._intel / f"{fmspc}.json", collateral)

    def _amd_files(self, suffixes: tuple[str, ...]) -> list[Path]:
        try:
            paths = sorted(self._amd.iterdir())
        except FileNotFoundError:
            return []
        return [p for p in paths if p.suffix.lower() in suffixes and not p.name.startswith(".")]


def _read(path: Path) -> bytes:
    """Errors name the file but not its folder, since they travel to the customer."""
    try:
        return read_capped(path, MAX_FILE_BYTES)
    except (OSError, FormatError):
        raise FormatError(f"The vendor's file {path.name} cannot be read.") from None


def _keep(path: Path, data: bytes) -> None:
    with suppress(OSError):  # A read-only folder costs another download, not a refusal.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, data)
