"""A broker's own key, which a builder pins, and the root that may administer it."""

import time

from semiopen.formats.errors import KeyStoreError, MissingKeyError
from semiopen.formats.files import StrPath
from semiopen.formats.signing import PublicKey, SigningKey
from semiopen.formats.vendor_key import read_public_key
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.broker_records import BrokerKeyRecord
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import Catalog, Role, RootRecord, StoreContents


def make_broker_key(home: Home, vendor_key: StrPath | None, replace: bool) -> str:
    """Returns its fingerprint. A home that has one for this root keeps it, unless `replace`."""
    contents = home.keyring.read()
    root = _only_root(contents.catalog) if vendor_key is None else read_public_key(vendor_key)
    if contents.role(root.fingerprint) is Role.BUILDER:
        raise KeyStoreError(
            f"{home.folder} can sign with root {root.fingerprint}, so it is the builder's home.",
            "Run this on the broker, under its own SEMIOPEN_HOME.",
        )
    home.note_roles()  # Before any change, in case the ledger cannot be used.
    earlier = [
        name for name, key in _own_keys(contents.catalog).items() if key.root_key == root.der
    ]
    if earlier and not replace:
        return earlier[0]
    key, now = SigningKey.generate(), int(time.time())
    name = key.public.fingerprint
    record = BrokerKeyRecord(fingerprint=name, root_key=root.der, created=now)
    catalog = Catalog(
        roots={root.fingerprint: RootRecord(public_key=root.der, created=now)},
        broker_keys={name: record},
        retired=dict.fromkeys(earlier, now),
    )
    home.keyring.merge(StoreContents(catalog=catalog, secrets={name: key.private_der()}))
    home.note_roles()
    return name


def find_broker_key(keyring: Keyring, fingerprint: str) -> tuple[SigningKey, PublicKey] | None:
    """The key with this fingerprint, and the root that it obeys."""
    contents = keyring.read()
    if (record := _own_keys(contents.catalog).get(fingerprint)) is None:
        return None
    key = SigningKey.load(contents.secrets[fingerprint], "The broker's key")
    return key, PublicKey(record.root_key)


def _own_keys(catalog: Catalog) -> dict[str, BrokerKeyRecord]:
    return {
        name: record
        for name, record in catalog.broker_keys.items()
        if record.pin is None and name not in catalog.retired
    }


def _only_root(catalog: Catalog) -> PublicKey:
    roots = {record.public_key for record in catalog.roots.values()}
    if len(roots) != 1:
        raise MissingKeyError(
            f"This home knows {len(roots)} root keys, so it cannot tell which one to obey.",
            "Give --vendor-key, with the file from `semiopen keys public` on the builder.",
        )
    return PublicKey(roots.pop())
