"""The root, grant, content and holder keys of one home."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

from semiopen.formats.errors import MissingKeyError, SemiOpenWarning, SignerError
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.key_release import GrantKeyCertificate
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.signing import Signer, SigningKey
from semiopen.vendor_sdk.keys.records import (
    Catalog,
    GrantKeyRecord,
    HolderRecord,
    Role,
    RootRecord,
    SealRecord,
    StoreContents,
)
from semiopen.vendor_sdk.keys.store_file import StoreFile
from semiopen.vendor_sdk.keys.vault import Passphrase

_DAY = 86_400
_GRANT_KEY_LIFE = 365 * _DAY
_GRANT_KEY_RENEWAL = 90 * _DAY
_GRANT_KEY_NOTICE = 30 * _DAY


class Keyring:
    """Hands out secrets, so it stays behind `KeyStore`. No method drops or overwrites a key.

    It is safe across threads, and each call sees every earlier write of any process. While the
    file is unchanged, calls take constant time and share their results, which no one may alter.
    """

    def __init__(self, home: Path, passphrase_file: StrPath | None) -> None:
        self.home, self.passphrase_file = home, passphrase_file
        self._store = StoreFile(home, passphrase_file)
        self._in_use: tuple[Catalog, set[str]] = Catalog(), set()

    def catalog(self) -> Catalog:
        return self._store.peek().catalog

    def is_protected(self) -> bool:
        return self._store.peek().locked is not None

    def roles(self) -> dict[str, Role]:
        """What this home is for each of its roots."""
        contents = self.read()
        return {root: contents.role(root) for root in contents.catalog.roots}

    def grant_key_ends(self) -> dict[str, int]:
        """For each root with a seal in use, when its last grant key ends, or 0 if it has none."""
        catalog, (counted, roots) = self.catalog(), self._in_use
        if counted is not catalog:
            roots = {s.root for name, s in catalog.seals.items() if name not in catalog.retired}
            self._in_use = catalog, roots
        return {
            root: max((key.not_after for key in _grant_keys(catalog, root).values()), default=0)
            for root in sorted(roots)
        }

    def use(self, fingerprint: str) -> None:
        with self._store.locked():
            contents = self.read()
            signer = self.find_root(contents.catalog, fingerprint)
            self._root_signer(contents, signer)
            self._store.write(StoreContents(catalog=Catalog(signer=signer)).merged(contents))

    @property
    def passphrase(self) -> Passphrase | None:
        """Known once the store has been read."""
        return self._store.passphrase

    def set_passphrase(self, ask: Callable[[], Passphrase | None]) -> None:
        with self._store.locked():
            contents = self.read_existing()
            self._store.write_under(ask(), contents)

    def restore(self, restored: StoreContents, passphrase: Passphrase | None) -> int:
        """Merge in a backup that had this passphrase, and return how many keys were new."""
        with self._store.locked():
            if not self._store.exists() and not self.passphrase_file:
                self._store.passphrase = passphrase  # No less protected than its backup.
            before = self.read()
            after = before.merged(restored)
            self._store.write(after)
        if passphrase is not None:
            self._warn_if_unprotected("The backup has a passphrase")
        return len(after.secrets) - len(before.secrets)

    def prepare_to_sign(self, fingerprint: str | None) -> None:
        """Raise now whatever would stop a signature after the long work."""
        if fingerprint is not None:
            self.find_root(self.catalog(), fingerprint)
        with self._store.locked():
            self.read()
        if self.passphrase_file:
            self._warn_if_unprotected("A passphrase file was given")

    def _warn_if_unprotected(self, expectation: str) -> None:
        if self._store.passphrase is None:
            warnings.warn(
                f"{expectation}, but the key store has none. `semiopen keys protect` sets one.",
                SemiOpenWarning,
                stacklevel=3,
            )

    def signing_root(self, fingerprint: str | None) -> tuple[Signer, bool]:
        """This root or else the default one, and whether it had to be made."""
        with self._store.locked():
            contents = self.read()
            if contents.catalog.signer or fingerprint is not None:
                name = self.find_root(contents.catalog, fingerprint)
                return self._root_signer(contents, name), False
            root = SigningKey.generate()
            name = root.public.fingerprint
            record = RootRecord(public_key=root.public.der, created=int(time.time()))
            added = StoreContents(
                catalog=Catalog(signer=name, roots={name: record}),
                secrets={name: root.private_der()},
            )
            self._store.write(contents.merged(added).merged(_new_grant_key(root)))
            return root, True

    def add_seal(self, record: SealRecord, key: bytes) -> None:
        catalog = Catalog(seals={record.seal_id: record})
        self.merge(StoreContents(catalog=catalog, secrets={record.seal_id: key}))

    def add_holder(self, license_id: str, package_id: str, key: SigningKey) -> None:
        catalog = Catalog(holders={license_id: HolderRecord(package_id=package_id)})
        self.merge(StoreContents(catalog=catalog, secrets={license_id: key.private_der()}))

    def holder(self, license_id: str) -> SigningKey:
        if (secret := self.read().secrets.get(license_id)) is None:
            raise MissingKeyError(
                f"The key store in {self.home} did not issue licence {license_id}.",
                "Run `semiopen keys restore` on a later backup.",
            )
        return SigningKey.load(secret, "The holder key")

    def for_broker(self, package_id: str) -> StoreContents:
        """One package's content keys and a grant key, with only the public half of their root."""
        seals = {n: s for n, s in self.read().catalog.seals.items() if s.package_id == package_id}
        (root,) = {seal.root for seal in seals.values()}
        name = self.grant_key(root)[0].public.fingerprint
        contents = self.read()
        ours = contents.catalog
        related = {*seals, *(name for name, key in ours.grant_keys.items() if key.root == root)}
        in_use = {n: seal for n, seal in seals.items() if n not in ours.retired}
        catalog = Catalog(
            roots={root: ours.roots[root]},
            grant_keys={name: ours.grant_keys[name]},
            seals=in_use,
            retired={n: when for n, when in ours.retired.items() if n in related},
        )
        return StoreContents(
            catalog=catalog, secrets={n: contents.secrets[n] for n in (name, *in_use)}
        )

    def retire(self, seal_id: str) -> None:
        self.merge(StoreContents(catalog=Catalog(retired={seal_id: int(time.time())})))

    def replace_grant_key(self, fingerprint: str | None) -> str:
        with self._store.locked():
            contents = self.read_existing()
            root = self.find_root(contents.catalog, fingerprint)
            earlier = [n for n, key in contents.catalog.grant_keys.items() if key.root == root]
            retired = StoreContents(
                catalog=Catalog(retired=dict.fromkeys(earlier, int(time.time())))
            )
            added = _new_grant_key(self._root_signer(contents, root))
            self._store.write(contents.merged(retired).merged(added))
        return next(iter(added.secrets))

    def merge(self, added: StoreContents) -> StoreContents:
        with self._store.locked():
            contents = self.read().merged(added)
            self._store.write(contents)
        return contents

    def _root_signer(self, contents: StoreContents, fingerprint: str) -> Signer:
        """Every signature by a stored root is made through what this returns."""
        if contents.role(fingerprint) is not Role.BUILDER:
            raise MissingKeyError(
                f"{self.home} has only the public half of root {fingerprint}, as a broker should.",
                "Do this in the home that packed the model.",
            )
        return SigningKey.load(contents.secrets[fingerprint], "The root key")

    def seal(self, seal_id: str) -> tuple[SealRecord, bytes]:
        contents = self._open_for(seal_id)
        return contents.catalog.seals[seal_id], contents.secrets[seal_id]

    def read_unless_retired(self, seal_id: str) -> StoreContents | None:
        """All that a grant of this seal needs, from one reading of the file."""
        if seal_id in self.catalog().retired:
            return None
        contents = self._open_for(seal_id)
        return None if seal_id in contents.catalog.retired else contents

    def _open_for(self, seal_id: str) -> StoreContents:
        # The catalog comes first, before any passphrase is asked for.
        if seal_id not in self.catalog().seals or seal_id not in (contents := self.read()).secrets:
            raise MissingKeyError(
                f"The key store in {self.home} has no key for seal {seal_id}.",
                "Set SEMIOPEN_HOME to the home that packed it, or run `semiopen keys restore`.",
            )
        return contents

    def keys_of(self, package: SignedPackage) -> tuple[SealRecord, bytes, Signer]:
        """The record, content key and root key of a package that was made in this home."""
        record, key = self.seal(package.manifest.seal_id)
        if record.manifest_sha256 != package.manifest_sha256:
            raise SignerError(
                f"{package.folder} names seal {record.seal_id}, but is not the package that this "
                "home made with it."
            )
        return record, key, self.signing_root(record.root)[0]

    def grant_key(
        self, root: str, contents: StoreContents | None = None
    ) -> tuple[SigningKey, GrantKeyRecord]:
        """This root's newest grant key, replaced when it nears its end.

        A caller that has just read the store passes its `contents`.
        """
        contents = contents or self.read()
        name, seconds_left = _newest_grant_key(contents.catalog, root)
        if seconds_left < _GRANT_KEY_RENEWAL and contents.role(root) is Role.BUILDER:
            contents = self._renew_grant_key(self._root_signer(contents, root))
            name, seconds_left = _newest_grant_key(contents.catalog, root)
        if name is None or seconds_left <= 0:
            raise MissingKeyError(
                f"The grant key for root {root} has expired.",
                "Run `semiopen keys export` in the home that packed the model, and import it here.",
            )
        if seconds_left < _GRANT_KEY_NOTICE:
            warnings.warn(
                f"The grant key expires in {seconds_left // _DAY:.0f} days. Export the package "
                "again, and import it here.",
                SemiOpenWarning,
                stacklevel=2,
            )
        key = SigningKey.load(contents.secrets[name], "The grant key")
        return key, contents.catalog.grant_keys[name]

    def _renew_grant_key(self, root: Signer) -> StoreContents:
        with self._store.locked():  # Another thread or process may just have done it.
            contents = self.read()
            if _newest_grant_key(contents.catalog, root.public.fingerprint)[1] < _GRANT_KEY_RENEWAL:
                contents = contents.merged(_new_grant_key(root))
                self._store.write(contents)
        return contents

    def find_root(self, catalog: Catalog, fingerprint: str | None) -> str:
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

    def read(self) -> StoreContents:
        return self._store.read()

    def read_existing(self) -> StoreContents:
        if not self._store.exists():
            raise self._empty()
        return self._store.read()


def _grant_keys(catalog: Catalog, root: str) -> dict[str, GrantKeyRecord]:
    return {
        name: key
        for name, key in catalog.grant_keys.items()
        if key.root == root
        and name not in catalog.retired
        and key.not_before <= time.time()  # A fast clock may have made one.
    }


def _newest_grant_key(catalog: Catalog, root: str) -> tuple[str | None, float]:
    """Its fingerprint, and the seconds that it has left."""
    keys = _grant_keys(catalog, root)
    name = max(keys, key=lambda name: keys[name].not_after, default=None)
    return name, keys[name].not_after - time.time() if name else 0


def _new_grant_key(root: Signer) -> StoreContents:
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
    return StoreContents(
        catalog=Catalog(grant_keys={name: record}), secrets={name: key.private_der()}
    )
