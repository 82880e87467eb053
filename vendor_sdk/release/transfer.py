"""Moving one package's keys and licences from the home that packed it to a broker's."""

import time
from pathlib import Path

import sqlalchemy as sql

from semiopen.formats.documents import Count, Document, RandomId, Record, Sha256
from semiopen.formats.errors import KeyStoreError, LicenseError
from semiopen.formats.files import StrPath, read_carried, write_private
from semiopen.formats.license import Terms
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.keys.store import KeyStore
from semiopen.vendor_sdk.keys.vault import Vault, VaultFile, read_passphrase
from semiopen.vendor_sdk.release.accounts import (
    add_nonces,
    add_revision,
    find_license,
    nonces_of,
    open_account,
    update_account,
)
from semiopen.vendor_sdk.release.ledger import Ledger, licenses, revisions

_MAX_FILE_BYTES = 256 << 20


class _Account(Record):
    revisions: list[Envelope]
    spent: Count
    revoked_at: Count | None
    unused_nonces: list[RandomId]
    used_nonces: list[RandomId]


class _Accounts(Document):
    FORMAT = "semiopen.accounts"

    keys_checksum: Sha256
    accounts: list[_Account]


class _Export(Document):
    FORMAT = "semiopen.export"

    keys: VaultFile
    accounts: Envelope  # Signed by the root.


def export_package(
    store: KeyStore, ledger: Ledger, package_id: str, path: Path, passphrase_file: StrPath | None
) -> int:
    """Returns the number of licences, which this ledger then no longer grants."""
    vault = Vault(path, None)
    if passphrase_file is not None:
        vault.passphrase = read_passphrase(passphrase_file, "the export")
    contents = store._for_broker(package_id)
    (fingerprint,) = contents.catalog.roots
    root, _ = store._signing_root(fingerprint)
    if path.exists() or not path.parent.is_dir():
        raise KeyStoreError(f"{path} exists, or its folder does not.", "Choose a new file name.")
    ours = licenses.c.package_id == package_id
    # Committed before the file exists, so that a crash cannot leave two ledgers open. Exporting
    # again is always possible.
    with ledger.transaction() as database:
        database.execute(
            licenses.update()
            .where(ours, licenses.c.moved_at.is_(None))
            .values(moved_at=int(time.time()))
        )
        rows = database.execute(sql.select(licenses).where(ours)).all()
        accounts = [
            _Account(
                revisions=_revisions(database, row.license_id),
                spent=row.spent,
                revoked_at=row.revoked_at,
                unused_nonces=nonces_of(database, row.license_id, is_used=False),
                used_nonces=nonces_of(database, row.license_id, is_used=True),
            )
            for row in rows
        ]
    signed = root.sign(_Accounts(keys_checksum=contents.checksum, accounts=accounts))
    export = _Export(keys=vault.encode(contents), accounts=signed)
    write_private(path, export.to_bytes(indent=1), replace=False)
    return len(accounts)


def _revisions(database: sql.Connection, license_id: str) -> list[Envelope]:
    query = sql.select(revisions.c.envelope).where(revisions.c.license_id == license_id)
    rows = database.execute(query.order_by(revisions.c.revision)).scalars()
    return [Envelope.parse(envelope, "The ledger's licence") for envelope in rows]


def import_package(
    store: KeyStore, ledger: Ledger, path: Path, passphrase_file: StrPath | None
) -> int:
    """Returns the number of licences. What this ledger has spent or revoked stays so."""
    export = _Export.parse(read_carried(path, _MAX_FILE_BYTES, "The export"), str(path))
    contents = Vault(path, passphrase_file).decode(export.keys)
    if len(contents.catalog.roots) != 1:
        raise KeyStoreError(f"{path} must name exactly one root key.")
    (record,) = contents.catalog.roots.values()
    root = PublicKey.load(record.public_key, str(path))
    signed = root.open(export.accounts, _Accounts, str(path))
    if signed.keys_checksum != contents.checksum:
        raise KeyStoreError(f"The keys in {path} are not the ones that were exported.")
    with ledger.transaction() as database:
        for account in signed.accounts:
            _merge(database, root, account)
        store._merge(contents)
    return len(signed.accounts)


def _merge(database: sql.Connection, root: PublicKey, account: _Account) -> None:
    for envelope in account.revisions:
        terms = root.open(envelope, Terms, "An exported licence")
        state = find_license(database, terms.license_id)
        if state is None:
            open_account(database, terms, account.spent)
        elif state.moved_at is not None:
            raise LicenseError(
                f"Licence {terms.license_id} was exported from this home.",
                "Import the file on the broker, under its own SEMIOPEN_HOME.",
            )
        add_revision(database, terms, envelope)
        add_nonces(database, terms.license_id, account.used_nonces, is_used=True)
        add_nonces(database, terms.license_id, account.unused_nonces)
        if account.revoked_at is not None:
            update_account(database, terms.license_id, revoked_at=account.revoked_at)
