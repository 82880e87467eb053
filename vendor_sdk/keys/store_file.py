"""A home's live key store file: its mode, its lock, and the public copies of its roots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.files import StrPath, sync, write_private
from semiopen.formats.home import own_root_path
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.keys.records import StoreContents
from semiopen.vendor_sdk.keys.vault import Vault, read_passphrase


class StoreFile(Vault):
    def __init__(self, home: Path, passphrase_file: StrPath | None) -> None:
        super().__init__(home / "keys" / "keystore.json", passphrase_file)
        self._home = home

    def exists(self) -> bool:
        """Raises if other users could read it."""
        try:
            mode = self.path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise KeyStoreError(f"{self.path} cannot be read: {error.strerror}.") from None
        if mode & 0o077:
            raise KeyStoreError(f"{self.path} is open to other users.", "Run `chmod 600` on it.")
        return True

    def read(self) -> StoreContents:
        """A store that is yet to be made is empty, and will have the passphrase that was given."""
        if self.exists():
            return super().read()
        if self.passphrase is None and self.passphrase_file:
            self.passphrase = read_passphrase(self.passphrase_file, "the keys")
        return StoreContents()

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
