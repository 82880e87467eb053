"""The vendor's folder of certificates and collateral: dropped in by hand, or downloaded."""

from contextlib import suppress
from pathlib import Path

from semiopen.formats.errors import FormatError
from semiopen.formats.files import read_capped, write_private

MAX_FILE_BYTES = 4 << 20


class CollateralFolder:
    """Read anew for each appraisal, so a new file takes effect without a restart.

    Each chip maker has a subfolder.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self, maker: str, *suffixes: str) -> list[str]:
        try:
            paths = sorted((self._path / maker).iterdir())
        except FileNotFoundError:
            return []
        return [p.name for p in paths if p.suffix.lower() in suffixes and p.name[0] != "."]

    def has(self, maker: str, name: str) -> bool:
        return (self._path / maker / name).exists()

    def read(self, maker: str, name: str) -> bytes:
        """Errors name the file but not its folder, since they travel to the customer."""
        try:
            return read_capped(self._path / maker / name, MAX_FILE_BYTES)
        except (OSError, FormatError):
            raise FormatError(f"The vendor's file {name} cannot be read.") from None

    def keep(self, maker: str, name: str, data: bytes) -> None:
        """Only for what proved some evidence genuine, so that forgeries cannot fill the folder."""
        with suppress(OSError):  # A read-only folder costs another download, not a refusal.
            (self._path / maker).mkdir(parents=True, exist_ok=True)
            write_private(self._path / maker / name, data)
