"""A home's live key store file: its mode, its lock, and the public copies of its roots."""

import base64
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from semiopen.formats.errors import FormatError, KeyStoreError, SemiOpenWarning
from semiopen.formats.files import StrPath, open_regular, sync, user_path, write_private
from semiopen.formats.home import own_root_path
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents
from semiopen.vendor_sdk.keys.vault import (
    MAX_FILE_BYTES,
    Passphrase,
    Vault,
    VaultFile,
    read_passphrase,
)

_NO_FILE = VaultFile(catalog=Catalog())
_TAIL_BYTES = 256
_LINE_BYTES = 1 << 16
_SALT = re.compile(rb'"salt": "([A-Za-z0-9+/]{22}==)"')


class _PassphraseChangedError(KeyStoreError):
    pass


class StoreFile(Vault):
    """Safe across threads. It parses and decrypts the file only when that has changed."""

    def __init__(self, home: Path, passphrase_file: StrPath | None) -> None:
        super().__init__(home / "keys" / "keystore.json", passphrase_file)
        self._home = home
        self._mutex = threading.RLock()  # Never held while waiting for `locked`.
        self._stamp: object = None
        self._file = _NO_FILE
        self._opened: tuple[VaultFile, StoreContents] | None = None
        self._early: Passphrase | None = None
        self._recalled: tuple[VaultFile, StoreContents] | None = None
        self._refused: tuple[bytes, list[Passphrase]] = b"", []  # By the salt that they failed on.

    def exists(self) -> bool:
        """Raises if other users could read it."""
        return self._take_stamp() is not None

    def _take_stamp(self) -> object:
        """Differs between any two versions of the file, and is None if there is no file.

        Inodes are reused and times are coarse, so those alone could miss a write. But every writer
        ends the file with a digest of all its contents: the checksum, or the cipher's tag.
        """
        try:
            with open_regular(self.path) as file:  # Opening makes NFS ask its server.
                facts = os.fstat(file.fileno())
                tail = os.pread(file.fileno(), _TAIL_BYTES, max(facts.st_size - _TAIL_BYTES, 0))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise KeyStoreError(f"{self.path} cannot be read: {error.strerror}.") from None
        except FormatError as error:
            raise KeyStoreError(error.message) from None
        if facts.st_mode & 0o077:
            raise KeyStoreError(f"{self.path} is open to other users.", "Run `chmod 600` on it.")
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, tail

    def peek(self) -> VaultFile:
        """A store that is yet to be made is empty."""
        with self._mutex:
            # The stamp comes first, so a write that lands during the parse is seen next time.
            if (stamp := self._take_stamp()) != self._stamp:
                self._file = _NO_FILE if stamp is None else super().peek()
                self._stamp = stamp
            return self._file

    def read(self) -> StoreContents:
        """A store that is yet to be made will have the passphrase that was given."""
        with self._mutex:
            if self._stamp is None and self.passphrase is None and self.exists():
                self._derive_before_parsing()
            if (file := self.peek()) is _NO_FILE:
                if self.passphrase is None and self.passphrase_file:
                    self.passphrase = read_passphrase(self.passphrase_file, "the keys")
                return StoreContents()
            if self._opened is None or self._opened[0] is not file:
                self._opened, self._recalled = (file, self.decode(file)), None
            return self._opened[1]

    def _derive_before_parsing(self) -> None:
        """So that scrypt's memory and a large store's are not needed at once."""
        found = None
        with suppress(OSError), open_regular(self.path) as file:
            is_sane = os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES
            while is_sane and not found and (line := file.readline(_LINE_BYTES)):
                if line == b' "locked": {\n':  # As we lay it out. Any other layout just costs more.
                    found = _SALT.search(file.readline(_LINE_BYTES))
        if found:
            self._early = self._early or read_passphrase(self.passphrase_file, str(self.path))
            self._early.cipher(base64.b64decode(found[1]))

    def read_or_recall(self) -> StoreContents:
        """After a change to an unknown passphrase, the keys read before, less any retired since.

        The file's open catalog cannot then be checked, so it is heeded only where it forbids.
        """
        with self._mutex:
            try:
                return self.read()
            except _PassphraseChangedError as error:
                file, last = self._file, self._recalled or self._opened
                if last is None:
                    raise
                if last[0] is not file:
                    if not _lists_all(file.catalog, last[1].catalog):  # It is another store.
                        raise
                    if self._recalled is None:
                        message = f"{error.message} Only keys that were read before can be used."
                        warnings.warn(f"{message} {error.hint}", SemiOpenWarning, stacklevel=2)
                    retired = StoreContents(catalog=Catalog(retired=file.catalog.retired))
                    last = self._recalled = file, last[1].merged(retired)
                return last[1]

    def _passphrases(self, salt: bytes) -> Iterator[Passphrase]:
        """Only the first reading may ask on the terminal. Later, no one may be there."""
        if self._opened is None and self.passphrase is None:
            early, self._early = self._early, None  # If it is wrong, the next reading asks again.
            yield from [early] if early else super()._passphrases(salt)
            return
        # A new passphrase comes with a new salt. Without one, a failure means damage.
        is_changed = self.passphrase is None or self.passphrase.salt != salt
        if not is_changed and self.passphrase is not None:
            yield self.passphrase
        if self._refused[0] != salt:
            self._refused = salt, []
        for passphrase in (self._passphrase_in_file(), self.passphrase):
            if passphrase and not any(map(passphrase.is_same_as, self._refused[1])):
                yield passphrase
                self._refused[1].append(passphrase)
        if is_changed:
            raise _PassphraseChangedError(
                f"The passphrase of {self.path} has changed since this process read it.",
                "Put the new one in its passphrase file, or start it again.",
            )

    def _passphrase_in_file(self) -> Passphrase | None:
        """As it is now. A pipe has been drained, and opening it again could block."""
        if self.passphrase_file and os.path.isfile(user_path(self.passphrase_file)):
            with suppress(KeyStoreError):  # It may be half written.
                return read_passphrase(self.passphrase_file, "the keys")
        return None

    def write_under(self, passphrase: Passphrase | None, contents: StoreContents) -> None:
        with self._mutex:
            before, self.passphrase = self.passphrase, passphrase
            try:
                self.write(contents)
            except BaseException:
                self.passphrase = before
                raise

    def write(self, contents: StoreContents, *, replace: bool = True) -> None:
        # A killed writer's copy could outlive a new passphrase. The lock is held, so none is live.
        for leftover in self.path.parent.glob(f".{self.path.name}.*"):
            leftover.unlink()
        super().write(contents, replace=replace)
        for record in contents.catalog.roots.values():
            key = PublicKey(record.public_key)
            path = own_root_path(self._home, key)
            if not path.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                write_private(path, key.pem)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held from a read to the write that follows it, so that no other writer's key is lost."""
        folder = self.path.parent
        try:
            if not folder.is_dir():
                self._home.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                for parent in (self._home, self._home.parent):
                    sync(parent)
            with FileLock(folder / "lock", mode=0o600):
                yield
        except OSError as error:
            raise KeyStoreError(
                f"The key store in {self._home} cannot be written: {error.strerror}."
            ) from error


def _lists_all(later: Catalog, earlier: Catalog) -> bool:
    return later.roots.keys() >= earlier.roots.keys() and later.seals.keys() >= earlier.seals.keys()
