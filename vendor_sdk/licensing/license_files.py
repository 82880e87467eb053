"""The customer's licence file.

It is written only once the ledger has its terms, so no kill leaves a signed licence that the
vendor does not know of. The key store keeps the holder's key, so a renewal can write it again.
"""

import secrets
import tempfile
from pathlib import Path

from semiopen.formats.errors import LicenseError, SemiOpenError
from semiopen.formats.files import StrPath, new_file, write_private
from semiopen.formats.licensing.license import MAX_NONCES, License, LicenseFile, Terms, read_license


def draw_nonces(count: int) -> list[str]:
    if not 0 <= count <= MAX_NONCES:
        raise LicenseError(f"A licence may hold up to {MAX_NONCES:,} nonces.")
    return [secrets.token_hex(16) for _ in range(count)]


def writable_file(output: StrPath) -> Path:
    """Find a full or read-only folder now, while the ledger is still unchanged."""
    path = new_file(output, LicenseError)
    try:
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            trial.write(b"\n")
    except OSError as error:
        raise LicenseError(
            f"{path} cannot be written: {error.strerror}.", "Nothing was changed."
        ) from None
    return path


def holds_terms(output: StrPath, terms: Terms) -> bool:
    try:
        return read_license(output).terms == terms
    except SemiOpenError:
        return False


def write_license(path: Path, license: License) -> None:
    file = LicenseFile(
        root_key=license.root.der,
        terms=license.envelope,
        holder_private_key=license.holder.private_der(),
        nonces=license.nonces[-MAX_NONCES:],
    )
    try:
        write_private(path, file.to_bytes(indent=1), replace=False)
    except OSError as error:
        raise LicenseError(
            f"The ledger has the new terms, but {path} cannot be written: {error.strerror}.",
            f"`semiopen license renew {license.terms.license_id} -o FILE` writes the file, and "
            "adds nothing.",
        ) from None
