"""`KeyStore`: what a vendor does with a home's keys."""

from semiopen.formats.files import StrPath
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import Catalog
from semiopen.vendor_sdk.keys.vault import read_passphrase


class KeyStore:
    """The keys under `home`, by default SEMIOPEN_HOME. No method drops or overwrites a key.

    A protected store's passphrase comes from `passphrase_file`, else from the file named by
    SEMIOPEN_PASSPHRASE_FILE, else from the terminal.
    """

    def __init__(
        self, home: StrPath | None = None, *, passphrase_file: StrPath | None = None
    ) -> None:
        self._keyring = Keyring(home, passphrase_file=passphrase_file)
        self.home = self._keyring.home

    def catalog(self) -> Catalog:
        """Every key's public facts. Needs no passphrase."""
        return self._keyring.catalog()

    def is_protected(self) -> bool:
        return self._keyring.is_protected()

    def create(self) -> tuple[str, bool]:
        """Make a root key unless there is one. Returns its fingerprint, and whether it is new."""
        self._keyring.prepare_to_sign(None)
        root, is_new = self._keyring.signing_root(None)
        return root.public.fingerprint, is_new

    def public_key(self, fingerprint: str | None = None) -> str:
        """A root's public key as PEM, which customers pass as `vendor_key`."""
        catalog = self.catalog()
        record = catalog.roots[self._keyring.find_root(catalog, fingerprint)]
        return PublicKey(record.public_key).pem.decode()

    def use(self, fingerprint: str) -> None:
        """Make this root the one that `pack` signs with by default."""
        self._keyring.use(fingerprint)

    def rotate(self, fingerprint: str | None = None) -> str:
        """Replace a root's grant key, and return the new one's fingerprint."""
        return self._keyring.replace_grant_key(fingerprint)

    def protect(self, new_passphrase_file: StrPath | None = None) -> None:
        """Set or change the passphrase, to a file's contents or to one that is typed."""
        self._keyring.set_passphrase(
            lambda: read_passphrase(new_passphrase_file, "the keys", is_new=True)
        )

    def unprotect(self) -> None:
        self._keyring.set_passphrase(lambda: None)

    def backup(self, path: StrPath, *, backup_passphrase_file: StrPath | None = None) -> None:
        """Copy every key and the ledger to a new file, under this store's passphrase or its own."""
        from semiopen.vendor_sdk.backups import write_backup

        write_backup(self._keyring, path, backup_passphrase_file)

    def restore(self, path: StrPath, *, backup_passphrase_file: StrPath | None = None) -> int:
        """Merge a backup's keys and ledger in, and return how many keys were new."""
        from semiopen.vendor_sdk.backups import restore_backup

        return restore_backup(self._keyring, path, backup_passphrase_file)
