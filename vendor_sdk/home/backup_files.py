"""A backup's file: a zip archive of the keys and the ledger, or with no ledger just the keys.

The ledger passes through memory a piece at a time. It is encrypted under a key of its own, which
is among the secrets beside it, so the backup's passphrase covers both.
"""

import gzip
import lzma
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import open_regular, write_private
from semiopen.vendor_sdk.keys.records import StoreContents
from semiopen.vendor_sdk.keys.vault import MAX_FILE_BYTES, Vault

_KEYS, _LEDGER = "keys.json", "ledger"
_LEDGER_KEY = "ledger_key"  # That secret is the key, and then the tag.
_NONCE = bytes(12)  # Each key encrypts once.
_PIECE_BYTES = 1 << 20
_UNREADABLE = (
    OSError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    KeyError,
    EOFError,
    RuntimeError,
    ValueError,
)

Unpack = Callable[[Path], None]
"""Writes a backup's ledger to a new SQLite file, or raises `KeyStoreError`."""


def write_backup_file(vault: Vault, keys: StoreContents, ledger: Path | None) -> None:
    if ledger is None:
        vault.write(keys, replace=False)
        return

    def write_archive(file: IO[bytes]) -> None:
        key = secrets.token_bytes(32)
        cipher = Cipher(algorithms.AES(key), modes.GCM(_NONCE)).encryptor()
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open(_LEDGER, "w", force_zip64=True) as member:
                member.writelines(map(cipher.update, _compressed(ledger)))
                member.write(cipher.finalize())
            whole = keys.merged(StoreContents(secrets={_LEDGER_KEY: key + cipher.tag}))
            archive.writestr(_KEYS, vault.to_bytes(whole))

    write_private(vault.path, write_archive, replace=False)


def read_backup_file(vault: Vault) -> tuple[StoreContents, Unpack | None]:
    whole = _keys_in_archive(vault) if _is_archive(vault.path) else vault.read()
    held = dict(whole.secrets)
    # Release 0.1 kept the compressed ledger itself among the secrets.
    key, inline = held.pop(_LEDGER_KEY, None), held.pop(_LEDGER, None)

    def unpack(path: Path) -> None:
        try:
            if inline:
                path.write_bytes(zlib.decompress(inline))
            elif key:
                _decrypt(vault.path, key, path)
        except (InvalidTag, *_UNREADABLE) as error:
            if getattr(error, "errno", None):  # The system's fault, and not the backup's.
                raise KeyStoreError(f"The backup's ledger cannot be unpacked: {error}.") from None
            raise damaged_ledger("It fails its check.") from None

    return whole.model_copy(update={"secrets": held}), unpack if key or inline else None


def damaged_ledger(reason: str) -> KeyStoreError:
    return KeyStoreError(
        f"The backup's ledger is damaged. {reason}",
        "Restore an earlier backup, or only the keys of this one with --keys-only.",
    )


def _is_archive(path: Path) -> bool:
    """By its start, so that one which was cut short is still known for what it is."""
    try:
        with open_regular(path) as file:
            return file.read(4) == b"PK\x03\x04"
    except OSError as error:
        raise KeyStoreError(f"{path} cannot be read: {error.strerror}.") from None


def _keys_in_archive(vault: Vault) -> StoreContents:
    try:
        with zipfile.ZipFile(vault.path) as archive, archive.open(_KEYS) as member:
            data = member.read(MAX_FILE_BYTES)
    except _UNREADABLE:
        raise KeyStoreError(
            f"{vault.path} is damaged or cut short, or is no backup.",
            "Copy it again as a binary file, or restore an earlier backup.",
        ) from None
    return vault.decode(vault.parse(data))


def _compressed(path: Path) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=31)  # As gzip.
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield compressor.compress(piece)
    yield compressor.flush()


def _decrypt(backup: Path, key_and_tag: bytes, path: Path) -> None:
    """Nothing is decompressed until all of it has been authenticated."""
    cipher = Cipher(algorithms.AES(key_and_tag[:32]), modes.GCM(_NONCE, key_and_tag[32:]))
    decryptor, compressed = cipher.decryptor(), path.with_suffix(".gz")
    with (
        zipfile.ZipFile(backup) as archive,
        archive.open(_LEDGER) as member,
        compressed.open("xb") as file,
    ):
        while piece := member.read(_PIECE_BYTES):
            file.write(decryptor.update(piece))
        file.write(decryptor.finalize())
    with gzip.open(compressed) as source, path.open("xb") as target:
        shutil.copyfileobj(source, target)
