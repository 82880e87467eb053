"""`KeyStore`: what a vendor does with a home's keys."""

import time

from semiopen.formats.files import StrPath
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.grant_keys import notice_of_end
from semiopen.vendor_sdk.keys.hsm_roots import create_in_hsm, move_to_hsm
from semiopen.vendor_sdk.keys.records import Catalog
from semiopen.vendor_sdk.keys.vault import read_passphrase


class KeyStore:
    """This class manages a vendor's keys. No method overwrites a key, and only `move` drops one.

    A `fingerprint` names a root key, and may be just its first digits. Where it is optional, the
    default is the root that `pack` signs with.

    Args:
        home: This folder holds the keys and the ledger. By default it is SEMIOPEN_HOME.
        passphrase_file: This file holds the key store's passphrase, if it has one. By default it is
            SEMIOPEN_PASSPHRASE_FILE, and without that the terminal asks.
        ledger: This is the URL of the PostgreSQL database that holds the ledger. By default it is
            SEMIOPEN_LEDGER, and without that the ledger is in the home.
    """

    def __init__(
        self,
        home: StrPath | None = None,
        *,
        passphrase_file: StrPath | None = None,
        ledger: str | None = None,
    ) -> None:
        self._home = Home(home, passphrase_file=passphrase_file, ledger=ledger)
        self.home, self._keyring = self._home.folder, self._home.keyring

    def catalog(self) -> Catalog:
        """Return every key's public facts. This needs no passphrase."""
        return self._keyring.catalog().model_copy(deep=True)

    def is_protected(self) -> bool:
        """Tell whether the keys are under a passphrase."""
        return self._keyring.is_protected()

    def notices(self) -> list[str]:
        """Return a warning for each grant key that is needed, and ends within 30 days."""
        catalog, ends = self._keyring.catalog(), self._keyring.grant_key_ends()
        found = (notice_of_end(catalog, root, end, time.time()) for root, end in ends.items())
        return list(filter(None, found))

    def create(self, *, hsm: str | None = None) -> tuple[str, bool]:
        """Make a root key unless there is one. Return its fingerprint, and whether it is new.

        `hsm` is a `pkcs11:` URI. The key is then made in that token, unless the URI names a key
        that is there already, which becomes the root.
        """
        self._keyring.check_writable()
        if hsm is not None:
            return create_in_hsm(self._keyring, hsm)
        if signer := self._keyring.catalog().signer:
            return signer, False
        root, is_new = self._keyring.signing_root(None)
        return root.public.fingerprint, is_new

    def move(self, fingerprint: str | None = None, *, hsm: str) -> tuple[str, bool]:
        """Move a root key into the token at the `pkcs11:` URI `hsm`, and out of the key store.

        The store's copy is dropped only once the token has signed with the key. Earlier backups
        keep theirs. For a root that is in an HSM already, this checks and records the new URI.
        Return the root's fingerprint, and whether the store had a copy.
        """
        return move_to_hsm(self._keyring, hsm, fingerprint)

    def public_key(self, fingerprint: str | None = None) -> str:
        """Return a root's public key as PEM. Customers pass a file of it as `vendor_key`."""
        catalog = self.catalog()
        record = catalog.roots[self._keyring.find_root(catalog, fingerprint)]
        return PublicKey(record.public_key).pem.decode()

    def use(self, fingerprint: str) -> None:
        """Make the root with this fingerprint the one that `pack` signs with by default."""
        self._keyring.use(fingerprint)

    def rotate(self, fingerprint: str | None = None) -> str:
        """Replace the key that signs a root's grants, and return the new one's fingerprint."""
        return self._keyring.replace_grant_key(fingerprint)

    def protect(self, new_passphrase_file: StrPath | None = None) -> None:
        """Set or change the passphrase, to the one in this file or else to one that is typed."""
        self._keyring.set_passphrase(
            lambda: read_passphrase(new_passphrase_file, "the keys", is_new=True)
        )

    def unprotect(self) -> None:
        """Remove the passphrase, so that only the file's mode protects the keys."""
        self._keyring.set_passphrase(lambda: None)

    def backup(
        self,
        path: StrPath,
        *,
        backup_passphrase_file: StrPath | None = None,
        keys_only: bool = False,
    ) -> None:
        """Copy every key and the ledger to the new file `path`.

        The backup has the passphrase in `backup_passphrase_file`, or else the key store's.
        If `keys_only` is true, the ledger is left out, as it must be when it is damaged.
        """
        from semiopen.vendor_sdk.home.backups import write_backup

        write_backup(self._home, path, backup_passphrase_file, keys_only)

    def restore(
        self,
        path: StrPath,
        *,
        backup_passphrase_file: StrPath | None = None,
        keys_only: bool = False,
    ) -> int:
        """Merge the backup at `path` into this home, and return how many keys were new.

        `backup_passphrase_file` holds the backup's passphrase, if that is not the key store's.
        With `keys_only`, the backup's ledger is left out.
        """
        from semiopen.vendor_sdk.home.backups import restore_backup

        return restore_backup(self._home, path, backup_passphrase_file, keys_only)
