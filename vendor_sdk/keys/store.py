"""The vendor's root keys, grant keys and content keys."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from semiopen.formats.errors import KeyStoreError, MissingKeyError, SemiOpenWarning, SignerError
from semiopen.formats.files import StrPath, sync, user_path, write_private
from semiopen.formats.home import home_folder, own_root_path
from semiopen.formats.release import GrantKeyCertificate
from semiopen.formats.signing import Envelope, PublicKey, SigningKey
from semiopen.vendor_sdk.keys.records import (
    Catalog,
    Contents,
    GrantKeyRecord,
    HolderRecord,
    RootRecord,
    SealRecord,
)
from semiopen.vendor_sdk.keys.vault import Vault, read_passphrase

_DAY = 86_400
_GRANT_KEY_LIFE = 365 * _DAY
_GRANT_KEY_RENEWAL = 90 * _DAY
_GRANT_KEY_NOTICE = 30 * _DAY


class KeyStore:
    """The keys under `home`, by default SEMIOPEN_HOME. No method drops or overwrites a key.

    A protected store's passphrase comes from `passphrase_file`, else from the file named by
    SEMIOPEN_PASSPHRASE_FILE, else from the terminal.
    """

    def __init__(
        self, home: StrPath | None = None, *, passphrase_file: StrPath | None = None
    ) -> None:
        self.home = home_folder() if home is None else user_path(home).absolute()
        passphrase_file = passphrase_file or os.environ.get("SEMIOPEN_PASSPHRASE_FILE") or None
        self._vault = Vault(self.home / "keys" / "keystore.json", passphrase_file)

    def catalog(self) -> Catalog:
        """Every key's public facts. Needs no passphrase."""
        return self._vault.peek()[0] if self._exists() else Catalog()

    def is_protected(self) -> bool:
        return self._exists() and self._vault.peek()[1]

    def create(self) -> tuple[str, bool]:
        """Make a root key unless there is one. Returns its fingerprint, and whether it is new."""
        self._prepare_to_sign(None)
        root, is_new = self._signing_root(None)
        return root.public.fingerprint, is_new

    def public_key(self, fingerprint: str | None = None) -> str:
        """A root's public key as PEM, which customers pass as `vendor_key`."""
        catalog = self.catalog()
        return PublicKey(
            catalog.roots[self._find_root(catalog, fingerprint)].public_key
        ).pem.decode()

    def use(self, fingerprint: str) -> None:
        """Make this root the one that `pack` signs with by default."""
        with self._locked():
            contents = self._read()
            signer = self._find_root(contents.catalog, fingerprint)
            self._root_key(contents, signer)
            self._write(Contents(catalog=Catalog(signer=signer)).merged(contents))

    def protect(self, new_passphrase_file: StrPath | None = None) -> None:
        """Set or change the passphrase, to a file's contents or to one that is typed."""
        with self._locked():
            contents = self._read_existing()
            self._vault.passphrase = read_passphrase(new_passphrase_file, "the keys", is_new=True)
            self._write(contents)

    def unprotect(self) -> None:
        with self._locked():
            contents = self._read_existing()
            self._vault.passphrase = None
            self._write(contents)

    def backup(self, path: StrPath, *, backup_passphrase_file: StrPath | None = None) -> None:
        """Copy every key to a new owner-only file, under this store's passphrase or its own."""
        contents = self._read_existing()
        backup = Vault(user_path(path), None)
        backup.passphrase = self._vault.passphrase
        if backup_passphrase_file is not None:
            backup.passphrase = read_passphrase(backup_passphrase_file, "the backup")
        try:
            backup.write(contents, replace=False)
        except OSError as error:
            raise KeyStoreError(
                f"The backup {path} cannot be written: {error.strerror}.", "Choose a new file name."
            ) from None

    def restore(self, path: StrPath, *, backup_passphrase_file: StrPath | None = None) -> int:
        """Merge a backup in, and return how many keys were new."""
        backup = Vault(user_path(path), backup_passphrase_file or self._vault.passphrase_file)
        restored = backup.read()
        with self._locked():
            if not self._exists() and not self._vault.passphrase_file:
                # A new store is no less protected than its backup.
                self._vault.passphrase = backup.passphrase
            before = self._read()
            after = before.merged(restored)
            self._write(after)
        if backup.passphrase is not None:
            self._warn_if_unprotected("The backup has a passphrase")
        if restored.catalog.signer != after.catalog.signer:
            warnings.warn(
                f"The backup's root key is {restored.catalog.signer}, but `pack` still signs with "
                f"{after.catalog.signer}. `semiopen keys use FINGERPRINT` changes that.",
                SemiOpenWarning,
                stacklevel=2,
            )
        return len(after.secrets) - len(before.secrets)

    def _prepare_to_sign(self, fingerprint: str | None) -> None:
        """Raise now whatever would stop a signature after the long work."""
        if fingerprint is not None:
            self._find_root(self.catalog(), fingerprint)
        with self._locked():
            self._read()
        if self._vault.passphrase_file:
            self._warn_if_unprotected("A passphrase file was given")

    def _warn_if_unprotected(self, expectation: str) -> None:
        if self._vault.passphrase is None:
            warnings.warn(
                f"{expectation}, but the key store has none. `semiopen keys protect` sets one.",
                SemiOpenWarning,
                stacklevel=3,
            )

    def _signing_root(self, fingerprint: str | None) -> tuple[SigningKey, bool]:
        with self._locked():
            contents = self._read()
            if contents.catalog.signer or fingerprint is not None:
                return self._root_key(
                    contents, self._find_root(contents.catalog, fingerprint)
                ), False
            root = SigningKey.generate()
            name = root.public.fingerprint
            record = RootRecord(public_key=root.public.der, created=int(time.time()))
            added = Contents(
                catalog=Catalog(signer=name, roots={name: record}),
                secrets={name: root.private_der()},
            )
            self._write(contents.merged(added).merged(_new_grant_key(root)))
            return root, True

    def _add_seal(self, record: SealRecord, key: bytes) -> None:
        catalog = Catalog(seals={record.seal_id: record})
        self._merge(Contents(catalog=catalog, secrets={record.seal_id: key}))

    def _add_holder(self, license_id: str, package_id: str, key: SigningKey) -> None:
        catalog = Catalog(holders={license_id: HolderRecord(package_id=package_id)})
        self._merge(Contents(catalog=catalog, secrets={license_id: key.private_der()}))

    def _holder(self, license_id: str) -> SigningKey:
        if (secret := self._read().secrets.get(license_id)) is None:
            raise MissingKeyError(
                f"The key store in {self.home} did not issue licence {license_id}.",
                "Run `semiopen keys restore` on a later backup.",
            )
        return SigningKey.load(secret, "The holder key")

    def _for_broker(self, package_id: str) -> Contents:
        """One package's content keys and a grant key, with only the public half of their root."""
        seals = {n: s for n, s in self._read().catalog.seals.items() if s.package_id == package_id}
        (root,) = {seal.root for seal in seals.values()}
        name = self._grant_key(root)[0].public.fingerprint
        contents = self._read()
        catalog = Catalog(
            roots={root: contents.catalog.roots[root]},
            grant_keys={name: contents.catalog.grant_keys[name]},
            seals=seals,
        )
        return Contents(catalog=catalog, secrets={n: contents.secrets[n] for n in (name, *seals)})

    def _merge(self, added: Contents) -> Contents:
        with self._locked():
            contents = self._read().merged(added)
            self._write(contents)
        return contents

    def _root_key(self, contents: Contents, fingerprint: str) -> SigningKey:
        if fingerprint not in contents.secrets:
            raise MissingKeyError(
                f"{self.home} has only the public half of root {fingerprint}, as a broker should.",
                "Do this in the home that packed the model.",
            )
        return SigningKey.load(contents.secrets[fingerprint], "The root key")

    def _seal(self, seal_id: str) -> tuple[SealRecord, bytes]:
        if seal_id not in self.catalog().seals:
            raise MissingKeyError(
                f"The key store in {self.home} has no key for seal {seal_id}.",
                "Set SEMIOPEN_HOME to the home that packed it, or run `semiopen keys restore`.",
            )
        contents = self._read()
        return contents.catalog.seals[seal_id], contents.secrets[seal_id]

    def _grant_key(self, root: str) -> tuple[SigningKey, Envelope]:
        """This root's newest grant key with its certificate, replaced when it nears its end."""
        contents = self._read()
        keys = {
            name: key
            for name, key in contents.catalog.grant_keys.items()
            if key.root == root and key.not_before <= time.time()  # A fast clock may have made one.
        }
        name = max(keys, key=lambda name: keys[name].not_after, default=None)
        seconds_left = keys[name].not_after - time.time() if name else 0
        if seconds_left < _GRANT_KEY_RENEWAL and root in contents.secrets:
            added = _new_grant_key(self._root_key(contents, root))
            contents = self._merge(added)
            (name,) = added.secrets
        elif name is None or seconds_left <= 0:
            raise MissingKeyError(
                f"The grant key for root {root} has expired.",
                "Run `semiopen keys export` in the home that packed the model, and import it here.",
            )
        elif seconds_left < _GRANT_KEY_NOTICE:
            warnings.warn(
                f"The grant key expires in {seconds_left // _DAY:.0f} days. Export the package "
                "again, and import it here.",
                SemiOpenWarning,
                stacklevel=2,
            )
        key = SigningKey.load(contents.secrets[name], "The grant key")
        return key, contents.catalog.grant_keys[name].certificate

    def _find_root(self, catalog: Catalog, fingerprint: str | None) -> str:
        name = catalog.signer if fingerprint is None else fingerprint.strip().lower()
        if name is None:
            raise self._empty()
        if name not in catalog.roots:
            raise SignerError(
                f"The key store in {self.home} has no root key {name!r}; "
                f"it has {', '.join(catalog.roots) or 'none'}.",
                "Check SEMIOPEN_HOME, or run `semiopen keys restore`.",
            )
        return name

    def _empty(self) -> MissingKeyError:
        return MissingKeyError(
            f"There are no keys in {self.home} yet.",
            "Run `semiopen keys create`, or set SEMIOPEN_HOME.",
        )

    def _exists(self) -> bool:
        try:
            mode = self._vault.path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise KeyStoreError(f"{self._vault.path} cannot be read: {error.strerror}.") from None
        if mode & 0o077:
            raise KeyStoreError(
                f"{self._vault.path} is open to other users.", "Run `chmod 600` on it."
            )
        return True

    def _read(self) -> Contents:
        if self._exists():
            return self._vault.read()
        if self._vault.passphrase is None and self._vault.passphrase_file:
            self._vault.passphrase = read_passphrase(self._vault.passphrase_file, "the keys")
        return Contents()

    def _read_existing(self) -> Contents:
        if not self._exists():
            raise self._empty()
        return self._vault.read()

    def _write(self, contents: Contents) -> None:
        # A killed writer's copy could outlive a new passphrase. The lock is held, so none is live.
        for leftover in self._vault.path.parent.glob(f".{self._vault.path.name}.*"):
            leftover.unlink()
        self._vault.write(contents)
        for record in contents.catalog.roots.values():
            key = PublicKey(record.public_key)
            path = own_root_path(self.home, key)
            if not path.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                write_private(path, key.pem)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Held from a read to the write that follows it, so that no other writer's key is lost."""
        folder = self._vault.path.parent
        try:
            if not folder.is_dir():
                self.home.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                for parent in (self.home, self.home.parent):
                    sync(parent)
            with FileLock(folder / "lock", mode=0o600):
                yield
        except OSError as error:
            raise KeyStoreError(
                f"The key store in {self.home} cannot be written: {error.strerror}."
            ) from error


def _new_grant_key(root: SigningKey) -> Contents:
    key = SigningKey.generate()
    now = int(time.time())
    certificate = GrantKeyCertificate(
        key=key.public.der, not_before=now - _DAY, not_after=now + _GRANT_KEY_LIFE
    )
    record = GrantKeyRecord(
        root=root.public.fingerprint,
        certificate=root.sign(certificate),
        not_before=certificate.not_before,
        not_after=certificate.not_after,
    )
    name = key.public.fingerprint
    return Contents(catalog=Catalog(grant_keys={name: record}), secrets={name: key.private_der()})
