"""The root, grant, content and holder keys of one home."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import KeyStoreError, MissingKeyError, SemiOpenWarning, SignerError
from semiopen.formats.files import StrPath
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.signing import PublicKey, Signer, SigningKey
from semiopen.vendor_sdk.keys import grant_keys
from semiopen.vendor_sdk.keys.hsm import access
from semiopen.vendor_sdk.keys.hsm.signer import HsmSigner, token_at
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri
from semiopen.vendor_sdk.keys.prefixes import complete
from semiopen.vendor_sdk.keys.records import (
    Catalog,
    GrantKeyRecord,
    HolderRecord,
    Role,
    SealRecord,
    StoreContents,
)
from semiopen.vendor_sdk.keys.store_file import StoreFile
from semiopen.vendor_sdk.keys.unfinished import FinishedView, abandoned
from semiopen.vendor_sdk.keys.vault import Passphrase

_SECONDS_BETWEEN_RENEWALS = 3600


@dataclass
class Change:
    contents: StoreContents


class Keyring:
    """Hands out secrets, so it stays behind `KeyStore`.

    It overwrites no key, and drops none but a root that an HSM has been shown to hold.

    It is safe across threads, and each call sees every earlier write of any process. While the
    file is unchanged, calls take constant time and share their results, which no one may alter.
    """

    def __init__(self, home: Path, passphrase_file: StrPath | None) -> None:
        self.home, self.passphrase_file = home, passphrase_file
        self._store = StoreFile(home, passphrase_file)
        self._listed, self._opened = FinishedView(), FinishedView()
        self._in_use: tuple[Catalog, set[str]] = Catalog(), set()
        self._hsm_signers: dict[str, tuple[KeyUri, HsmSigner]] = {}  # So a PIN is asked for once.
        self._next_renewals: dict[str, float] = {}

    def catalog(self) -> Catalog:
        return self._listed.of(self._store.peek().catalog)

    def read(self) -> StoreContents:
        """If the passphrase has changed to an unknown one, the keys that were read before."""
        return self._finished(self._store.read_or_recall())

    def read_existing(self) -> StoreContents:
        """All that the file holds now, or an error."""
        if not self._store.exists():
            raise self._empty()
        return self._finished(self._store.read())

    def _finished(self, contents: StoreContents) -> StoreContents:
        catalog = self._opened.of(contents.catalog)
        is_same = catalog is contents.catalog
        return contents if is_same else contents.model_copy(update={"catalog": catalog})

    @contextmanager
    def changing(self) -> Iterator[Change]:
        """Keeps other writers out, and stores any new `contents` if the block succeeds."""
        with self._store.locked():
            stored = self._store.read()
            yield (change := Change(self._finished(stored)))
            if change.contents is not stored:
                self._store.write(change.contents)

    def merge(self, added: StoreContents) -> StoreContents:
        """Whatever an import or a peer sends comes through here, and so cannot make a builder."""
        with self.changing() as change:
            roots = change.contents.catalog.roots | added.catalog.roots
            if added.catalog.hsm_roots or added.catalog.signer or roots.keys() & added.secrets:
                raise KeyStoreError(
                    "These keys include a root's private half or its place in an HSM, which only "
                    "a backup may bring.",
                    "Nothing was changed.",
                )
            change.contents = change.contents.merged(added)
        return change.contents

    def restore(self, restored: StoreContents, passphrase: Passphrase | None) -> int:
        """Merge in a backup that had this passphrase, and return how many keys were new."""
        with self.changing() as change:
            if not self._store.exists() and not self.passphrase_file:
                self._store.passphrase = passphrase  # No less protected than its backup.
            before = change.contents
            after = change.contents = before.merged(restored)
        if passphrase is not None:
            self._warn_if_unprotected("The backup has a passphrase")
        _warn_of_roots_elsewhere(before, restored)
        return after.key_count - before.key_count

    def is_protected(self) -> bool:
        return self._store.peek().locked is not None

    @property
    def passphrase(self) -> Passphrase | None:
        """Known once the store has been read."""
        return self._store.passphrase

    def set_passphrase(self, ask: Callable[[], Passphrase | None]) -> None:
        with self._store.locked():
            contents = self.read_existing()
            self._store.write_under(ask(), contents)

    def _warn_if_unprotected(self, expectation: str) -> None:
        if self._store.passphrase is None:
            _warn(f"{expectation}, but the key store has none. `semiopen keys protect` sets one.")

    def roles(self) -> dict[str, Role]:
        """What this home is for each of its roots."""
        contents = self.read()
        return {root: contents.role(root) for root in contents.catalog.roots}

    def find_root(self, catalog: Catalog, fingerprint: str | None) -> str:
        """The root whose fingerprint begins so, or else the default one."""
        if fingerprint is None:
            if catalog.signer is None:
                raise self._empty()
            return catalog.signer
        if (name := complete(fingerprint, dict.fromkeys(catalog.roots, "root"))) is None:
            raise SignerError(
                f"The key store in {self.home} has no root key {fingerprint.strip().lower()!r}; "
                f"it has {', '.join(catalog.roots) or 'none'}.",
                "Check SEMIOPEN_HOME, or run `semiopen keys restore`.",
            )
        return name

    def require_builder(self, contents: StoreContents, root: str) -> None:
        if contents.role(root) is not Role.BUILDER:
            raise MissingKeyError(
                f"{self.home} has only the public half of root {root}, as a broker should.",
                "Do this in the home that packed the model.",
            )

    def use(self, fingerprint: str) -> None:
        with self.changing() as change:
            root = self.find_root(change.contents.catalog, fingerprint)
            self.require_builder(change.contents, root)
            change.contents = StoreContents(catalog=Catalog(signer=root)).merged(change.contents)

    def check_writable(self) -> None:
        with self.changing():
            pass
        if self.passphrase_file:
            self._warn_if_unprotected("A passphrase file was given")

    def prepare_to_sign(self, fingerprint: str | None) -> Signer | None:
        """Raise now whatever would stop a signature after the long work.

        Returns the root, unless the home has none yet.
        """
        if fingerprint is not None:
            self.find_root(self.catalog(), fingerprint)
        self.check_writable()
        if fingerprint is None and self.catalog().signer is None:
            return None
        return self.signing_root(fingerprint)[0]

    def signing_root(self, fingerprint: str | None) -> tuple[Signer, bool]:
        """This root or else the default one, and whether it had to be made.

        A root in an HSM has just signed. Its grant key is renewed here, since granting must not
        wait for a token.
        """
        with self.changing() as change:
            if fingerprint is None and change.contents.catalog.signer is None:
                key = SigningKey.generate()
                private = StoreContents(secrets={key.public.fingerprint: key.private_der()})
                change.contents = change.contents.merged(grant_keys.new_root(key)).merged(private)
                return key, True
        catalog = change.contents.catalog
        root = self.find_root(catalog, fingerprint)
        signer = self._root_signer(change.contents, root)
        if root in catalog.hsm_roots and grant_keys.is_due_for_renewal(catalog, root):
            self._renew_grant_key(signer)
        return signer, False

    def _root_signer(self, contents: StoreContents, root: str, is_attended: bool = True) -> Signer:
        """Every signature by a stored root is made through what this returns."""
        self.require_builder(contents, root)
        if (in_hsm := contents.catalog.hsm_roots.get(root)) is None:
            return SigningKey.load(contents.secrets[root], "The root key")
        uri = access.as_remembered(self.home, root, in_hsm.uri)
        known_uri, signer = self._hsm_signers.get(root, (None, None))
        if signer is None or known_uri != uri:
            signer = HsmSigner(PublicKey(contents.catalog.roots[root].public_key), token_at(uri))
            self._hsm_signers[root] = uri, signer
        signer.prove(is_attended=is_attended)
        return signer

    def keys_of(self, package: SignedPackage) -> tuple[SealRecord, bytes, Signer]:
        """The record, content key and root key of a package that was made in this home."""
        record, key = self.seal(package.manifest.seal_id)
        if record.manifest_sha256 != package.manifest_sha256:
            raise SignerError(
                f"{package.folder} names seal {record.seal_id}, but is not the package that this "
                "home made with it."
            )
        return record, key, self.signing_root(record.root)[0]

    def abandon(self, seal_id: str) -> None:
        """Note that an unfinished seal's package will never get its name."""
        with self._store.locked():
            if seal_id in (stored := self._store.read()).catalog.unfinished:
                self._store.write(abandoned(stored, seal_id))

    def seal(self, seal_id: str) -> tuple[SealRecord, bytes]:
        contents = self._open_for(seal_id)
        return contents.catalog.seals[seal_id], contents.secrets[seal_id]

    def read_unless_retired(self, seal_id: str) -> StoreContents | None:
        """All that a grant of this seal needs, from one version of the file."""
        if seal_id in self.catalog().retired:
            return None
        contents = self._open_for(seal_id)
        return None if seal_id in contents.catalog.retired else contents

    def _open_for(self, seal_id: str) -> StoreContents:
        catalog = self.catalog()  # Before any passphrase is asked for.
        if unfinished := catalog.unfinished.get(seal_id):  # Its package has turned up after all.
            return self.merge(unfinished.listing)
        if seal_id in catalog.seals:
            for read in (self.read, self.read_existing):  # The second says why the first lacks it.
                if seal_id in (contents := read()).catalog.seals:
                    return contents
        raise MissingKeyError(
            f"The key store in {self.home} has no key for seal {seal_id}.",
            "Set SEMIOPEN_HOME to the home that packed it, or run `semiopen keys restore`.",
        )

    def retire(self, seal_id: str) -> None:
        self.merge(StoreContents(catalog=Catalog(retired={seal_id: int(time.time())})))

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
        ours = self.read_existing().catalog
        seals = {n: seal for n, seal in ours.seals.items() if seal.package_id == package_id}
        (root,) = {seal.root for seal in seals.values()}
        if root in ours.hsm_roots and grant_keys.is_due_for_renewal(ours, root):
            self.signing_root(root)
        name = self.grant_key(root)[0].public.fingerprint
        contents = self.read_existing()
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

    def grant_key(
        self, root: str, contents: StoreContents | None = None
    ) -> tuple[SigningKey, GrantKeyRecord]:
        """This root's newest grant key, which a builder replaces when it nears its end.

        A caller that has just read the store passes its `contents`.
        """
        contents = contents or self.read()
        is_builder = contents.role(root) is Role.BUILDER
        if is_builder and grant_keys.is_due_for_renewal(contents.catalog, root):
            contents = self._renew_while_granting(contents, root)
        name, end = grant_keys.newest_grant_key(contents.catalog, root)
        if name is None or end <= time.time():
            self.read_existing()  # Raises if a changed passphrase hides a newer key.
            raise _expired(contents.catalog, root)
        if notice := grant_keys.notice_of_end(contents.catalog, root, end, time.time()):
            _warn(notice)
        key = SigningKey.load(contents.secrets[name], "The grant key")
        return key, contents.catalog.grant_keys[name]

    def _renew_while_granting(self, contents: StoreContents, root: str) -> StoreContents:
        """A key that is still valid never waits for a token, and outlasts a failure to renew."""
        is_valid = grant_keys.newest_grant_key(contents.catalog, root)[1] > time.time()
        is_too_soon = time.monotonic() < self._next_renewals.get(root, 0)
        if is_valid and (root in contents.catalog.hsm_roots or is_too_soon):
            return contents
        try:
            return self._renew_grant_key(self._root_signer(contents, root, False))
        except KeyStoreError as error:
            if not is_valid:
                raise _expired(contents.catalog, root, f" {error.message}") from None
            self._next_renewals[root] = time.monotonic() + _SECONDS_BETWEEN_RENEWALS
            _warn(f"The grant key is still valid, but cannot be renewed. {error.message}")
            return contents

    def _renew_grant_key(self, root: Signer) -> StoreContents:
        with self.changing() as change:  # Another thread or process may just have done it.
            if grant_keys.is_due_for_renewal(change.contents.catalog, root.public.fingerprint):
                change.contents = change.contents.merged(grant_keys.new_grant_key(root))
        return change.contents

    def replace_grant_key(self, fingerprint: str | None) -> str:
        contents = self.read_existing()
        root = self.find_root(contents.catalog, fingerprint)
        added = grant_keys.new_grant_key(self._root_signer(contents, root))
        with self.changing() as change:
            earlier = [n for n, k in change.contents.catalog.grant_keys.items() if k.root == root]
            retired = Catalog(retired=dict.fromkeys(earlier, int(time.time())))
            change.contents = change.contents.merged(StoreContents(catalog=retired)).merged(added)
        return next(iter(added.secrets))

    def grant_key_ends(self) -> dict[str, int]:
        """For each root with a seal in use, when its last grant key ends, or 0 if it has none."""
        catalog, (counted, roots) = self.catalog(), self._in_use
        if counted is not catalog:
            roots = {s.root for name, s in catalog.seals.items() if name not in catalog.retired}
            self._in_use = catalog, roots
        return {root: grant_keys.newest_grant_key(catalog, root)[1] for root in sorted(roots)}

    def _empty(self) -> MissingKeyError:
        return MissingKeyError(
            f"There are no keys in {self.home} yet.",
            "Run `semiopen keys create`, or set SEMIOPEN_HOME.",
        )


def _expired(catalog: Catalog, root: str, reason: str = "") -> MissingKeyError:
    return MissingKeyError(
        f"The grant key for root {root} has expired.{reason}",
        grant_keys.how_to_renew(catalog, root),
    )


def _warn_of_roots_elsewhere(home: StoreContents, backup: StoreContents) -> None:
    for root in home.catalog.hsm_roots.keys() & backup.secrets.keys():
        _warn(
            f"The backup holds the private half of root {root}, which is now in an HSM. It was "
            "not restored. Destroy that backup, or lock it away."
        )
    for root in backup.catalog.hsm_roots.keys() - home.catalog.hsm_roots.keys():
        if root in home.secrets:
            _warn(
                f"The backup has root {root} in an HSM, but this key store still holds its "
                "private half. `semiopen keys move --hsm URI` checks the HSM, and drops that copy."
            )
        else:
            _warn(
                f"Root {root} is in an HSM, as {backup.catalog.hsm_roots[root].uri}. A backup "
                "names no module, so give this machine's with `semiopen keys move --hsm URI`."
            )


def _warn(message: str) -> None:
    warnings.warn(message, SemiOpenWarning, stacklevel=4)
