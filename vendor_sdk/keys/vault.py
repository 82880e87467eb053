"""One key store file, live or a backup, with or without a passphrase."""

import secrets
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import Field

from semiopen.formats.documents import Base64, Document, Record, Sha256, parse_json_object
from semiopen.formats.errors import FormatError, KeyStoreError, NewerFormatError
from semiopen.formats.files import StrPath, read_capped, write_private
from semiopen.formats.signing import PublicKey
from semiopen.formats.text import as_utf8
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.keys.secret_input import read_secret

MAX_FILE_BYTES = 1 << 30
_CONTEXT = b"semiopen.keystore.v1"


class _Locked(Record):
    salt: Annotated[Base64, Field(min_length=16, max_length=16)]
    nonce: Annotated[Base64, Field(min_length=12, max_length=12)]
    ciphertext: Base64


class _Unlocked(Record):
    secrets: dict[str, Base64] = Field(repr=False)
    checksum: Sha256


class VaultFile(Record):
    catalog: Catalog  # When locked, only a copy for listing: the ciphertext holds the real one.
    unlocked: _Unlocked | None = None
    locked: _Locked | None = None


class _File(Document, VaultFile):
    FORMAT = "semiopen.keystore"
    VERSION = 2


class _BackupFile(_File):
    FORMAT = "semiopen.backup"


class Passphrase:
    """Keeps the keys derived from it, since each costs 128 MiB. Vaults may share one."""

    def __init__(self, text: str) -> None:
        self._text = unicodedata.normalize("NFC", text).encode()
        self._keys: dict[bytes, AESGCM] = {}
        self.salt = secrets.token_bytes(16)  # For writing: that of the last file that it opened.

    def cipher(self, salt: bytes) -> AESGCM:
        if salt not in self._keys:
            self._keys[salt] = AESGCM(Scrypt(salt, 32, n=2**17, r=8, p=1).derive(self._text))
        return self._keys[salt]

    def is_same_as(self, other: "Passphrase | None") -> bool:
        return other is not None and secrets.compare_digest(self._text, other._text)  # noqa: SLF001


class Vault:
    def __init__(
        self, path: Path, passphrase_file: StrPath | None, *, is_backup: bool = False
    ) -> None:
        self.path = path
        self._kind = _BackupFile if is_backup else _File
        self.passphrase_file = passphrase_file
        self.passphrase: Passphrase | None = None  # Set by `read`, and used by `write`.

    def prepare(self) -> None:
        """Derive the key for writing now, so that its memory is not needed beside large data."""
        if self.passphrase is not None:
            self.passphrase.cipher(self.passphrase.salt)

    def peek(self) -> VaultFile:
        """The file with its secrets undecoded, so no passphrase is asked for."""
        file = self.parse()
        for fingerprint, root in file.catalog.roots.items():
            if PublicKey(root.public_key).fingerprint != fingerprint:
                raise self._damaged()
        return file

    def read(self) -> StoreContents:
        return self.decode(self.parse())

    def write(self, contents: StoreContents, *, replace: bool = True) -> None:
        write_private(self.path, self.to_bytes(contents), replace=replace)

    def to_bytes(self, contents: StoreContents) -> bytes:
        file = self._kind.model_construct(**dict(self.encode(contents)))
        data = file.to_bytes(indent=1)
        if len(data) > MAX_FILE_BYTES:
            raise KeyStoreError(f"{self.path} would pass the limit of {MAX_FILE_BYTES:,} bytes.")
        return data

    def decode(self, file: VaultFile) -> StoreContents:
        if file.locked is not None:
            contents = self._unlock(file.locked, self._passphrases(file.locked.salt))
            if contents.catalog == file.catalog:
                return contents
        elif file.unlocked is not None:
            contents = StoreContents(catalog=file.catalog, secrets=file.unlocked.secrets)
            if contents.checksum == file.unlocked.checksum:
                self.passphrase = None
                return contents
        raise self._damaged()

    def _damaged(self) -> KeyStoreError:
        return KeyStoreError(
            f"{self.path} is damaged: its contents fail their check.",
            "Move it aside and run `semiopen keys restore` on a good backup.",
        )

    def encode(self, contents: StoreContents) -> VaultFile:
        if self.passphrase is None:
            plain = _Unlocked(secrets=contents.secrets, checksum=contents.checksum)
            return VaultFile(catalog=contents.catalog, unlocked=plain)
        salt, nonce = self.passphrase.salt, secrets.token_bytes(12)
        ciphertext = self.passphrase.cipher(salt).encrypt(nonce, contents.to_bytes(), _CONTEXT)
        locked = _Locked(salt=salt, nonce=nonce, ciphertext=ciphertext)
        return VaultFile(catalog=contents.catalog, locked=locked)

    def parse(self, data: bytes | None = None) -> VaultFile:
        """The file's own bytes, unless they were taken out of an archive."""
        try:
            data = read_capped(self.path, MAX_FILE_BYTES) if data is None else data
            fields = parse_json_object(as_utf8(data), str(self.path))
            # A plain copy of a store serves as a backup, but a backup is no store.
            kind = _File if fields.get("format") == _File.FORMAT else self._kind
            return kind.from_fields(fields, str(self.path))
        except OSError as error:
            raise KeyStoreError(f"{self.path} cannot be read: {error.strerror}.") from None
        except NewerFormatError:
            raise
        except FormatError as error:
            hint = "It is damaged, or is no key store. `semiopen keys restore` brings in a backup."
            raise KeyStoreError(error.message, hint) from None

    def _passphrases(self, salt: bytes) -> Iterator[Passphrase]:
        """Those to try on a file that has this salt. The next is asked for only if one fails."""
        yield self.passphrase or read_passphrase(self.passphrase_file, str(self.path))

    def _unlock(self, locked: _Locked, passphrases: Iterator[Passphrase]) -> StoreContents:
        for passphrase in passphrases:
            try:
                cipher = passphrase.cipher(locked.salt)
                plain = cipher.decrypt(locked.nonce, locked.ciphertext, _CONTEXT)
            except InvalidTag:
                continue
            self.passphrase, passphrase.salt = passphrase, locked.salt
            return StoreContents.parse(plain, str(self.path))
        raise KeyStoreError(f"The passphrase is wrong for {self.path}, or the file is damaged.")


def read_passphrase(file: StrPath | None, what: str, *, is_new: bool = False) -> Passphrase:
    variable = "SEMIOPEN_PASSPHRASE_FILE"
    return Passphrase(read_secret(file, "passphrase", what, variable, is_new=is_new))
