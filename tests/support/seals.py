"""A seal in a key store, with no package behind it."""

import secrets

from semiopen.vendor_sdk.keys.records import Catalog, SealRecord, StoreContents


def add_seal(store, seal_id=None, key=None):
    record = SealRecord(
        seal_id=seal_id or secrets.token_hex(16),
        package_id="00" * 16,
        name="model",
        version="1",
        root=store.catalog().signer or "00" * 32,
        manifest_sha256="00" * 32,
        source_sha256="00" * 32,
        layer_sha256=[],
        sealed_layers=1,
        created=0,
    )
    key = key or secrets.token_bytes(32)
    catalog = Catalog(seals={record.seal_id: record})
    store._keyring.merge(StoreContents(catalog=catalog, secrets={record.seal_id: key}))
    return record.seal_id, key
