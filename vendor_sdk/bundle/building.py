"""Writing a bundle."""

import hashlib
import io
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path, write_private
from semiopen.formats.signing import PublicKey
from semiopen.formats.vendor_key import read_public_key
from semiopen.vendor_sdk.bundle.contents import bundle_files
from semiopen.vendor_sdk.home.key_store import KeyStore

_TOP = "semiopen-enclave"


@dataclass(frozen=True)
class BundleResult:
    """This describes the file that `bundle_enclave` wrote.

    Attributes:
        output: This is the tar file.
        sha256: This is the file's digest.
        signer: This is the fingerprint of the only root key that this enclave will accept.
    """

    output: Path
    sha256: str
    signer: str


def bundle_enclave(
    output: StrPath = "semiopen-enclave.tar",
    *,
    vendor_key: StrPath | None = None,
    overwrite: bool = False,
) -> BundleResult:
    """Write the enclave's runtime for a confidential VM, as a tar file. This needs no network.

    The file's bytes depend only on semiopen's code and on the public root key, so anyone can
    build it again and compare.

    Args:
        output: This is the tar file to write.
        vendor_key: This file holds the public root key that the enclave will trust. By default the
            key is this home's.
        overwrite: If true, a file that is at `output` already is replaced.
    """
    path = user_path(output).absolute()
    if path.exists() and not path.is_file():
        raise SemiOpenError(f"{path} is not a file.", f"Give a name such as {_TOP}.tar.")
    if path.exists() and not overwrite:
        raise SemiOpenError(f"{path} exists already.", "Choose another name, or pass --overwrite.")
    root = root_key(vendor_key)
    archive = _archive(bundle_files(root))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_private(path, archive, replace=overwrite)
    path.chmod(0o644)
    return BundleResult(path, hashlib.sha256(archive).hexdigest(), root.fingerprint)


def root_key(vendor_key: StrPath | None) -> PublicKey:
    if vendor_key is None:
        return PublicKey.load(KeyStore().public_key().encode(), "The root key")
    return read_public_key(vendor_key)


def _archive(files: Mapping[str, bytes]) -> bytes:
    """Not compressed, since builds of zlib differ in their output."""
    placed = {PurePosixPath(_TOP, name): data for name, data in files.items()}
    # Listed, or the umask of whoever unpacks them would set their modes.
    folders = {folder for path in placed for folder in path.parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for path in sorted({*placed, *folders}, key=lambda path: path.parts):
            entry = tarfile.TarInfo(str(path))  # Root's, from 1970.
            data = placed.get(path, b"")
            entry.type = tarfile.DIRTYPE if path in folders else tarfile.REGTYPE
            entry.mode = 0o755 if path in folders or data.startswith(b"#!") else 0o644
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()
