"""Moving one package's keys and licences from the home that packed it to a broker's."""

import time
import warnings
from pathlib import Path
from typing import Annotated

import sqlalchemy as sql
from pydantic import Field

from semiopen.formats.documents import Base64, Count, Document, RandomId, Record, Sha256
from semiopen.formats.errors import KeyStoreError, LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath, new_file, read_carried, write_private
from semiopen.formats.license import Terms
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.vault import Vault, VaultFile, read_passphrase
from semiopen.vendor_sdk.release.accounts import (
    add_nonces,
    add_revision,
    find_license,
    nonces_of,
    open_account,
    update_account,
)
from semiopen.vendor_sdk.release.ledger import Ledger, enclaves, licenses, revisions

_MAX_FILE_BYTES = 256 << 20


class _Enclave(Record):
    enclave: Sha256
    key: Base64
    leases: Count
    granted: Count
    returned: Count | None


class _Account(Record):
    revisions: Annotated[list[Envelope], Field(min_length=1)]
    was_moved: bool  # By an earlier export, so the figures below may be stale.
    enclaves: list[_Enclave]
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
    keyring: Keyring, ledger: Ledger, package_id: str, path: Path, passphrase_file: StrPath | None
) -> int:
    """Returns the number of licences, which this ledger then no longer grants."""
    vault = Vault(path, None)
    if passphrase_file is not None:
        vault.passphrase = read_passphrase(passphrase_file, "the export")
    contents = keyring.for_broker(package_id)
    (fingerprint,) = contents.catalog.roots
    root, _ = keyring.signing_root(fingerprint)
    new_file(path, KeyStoreError)
    ours = licenses.c.package_id == package_id
    # Committed before the file exists, so that a crash cannot leave two ledgers open. The remedy
    # then is to export again, and import with `reopen`.
    with ledger.transaction() as database:
        rows = database.execute(sql.select(licenses).where(ours)).all()
        accounts = [
            _Account(
                revisions=_revisions(database, row.license_id),
                was_moved=row.moved_at is not None,
                enclaves=_enclaves(database, row.license_id),
                spent=row.spent,
                revoked_at=row.revoked_at,
                unused_nonces=nonces_of(database, row.license_id, is_used=False),
                used_nonces=nonces_of(database, row.license_id, is_used=True),
            )
            for row in rows
        ]
        database.execute(
            licenses.update()
            .where(ours, licenses.c.moved_at.is_(None))
            .values(moved_at=int(time.time()))
        )
    signed = root.sign(_Accounts(keys_checksum=contents.checksum, accounts=accounts))
    export = _Export(keys=vault.encode(contents), accounts=signed)
    write_private(path, export.to_bytes(indent=1), replace=False)
    return len(accounts)


def _revisions(database: sql.Connection, license_id: str) -> list[Envelope]:
    query = sql.select(revisions.c.envelope).where(revisions.c.license_id == license_id)
    rows = database.execute(query.order_by(revisions.c.revision)).scalars()
    return [Envelope.parse(envelope, "The ledger's licence") for envelope in rows]


def _enclaves(database: sql.Connection, license_id: str) -> list[_Enclave]:
    columns = (enclaves.c[name] for name in _Enclave.model_fields)
    rows = database.execute(sql.select(*columns).where(enclaves.c.license_id == license_id))
    return [_Enclave(**row._asdict()) for row in rows]


def import_package(
    keyring: Keyring, ledger: Ledger, path: Path, passphrase_file: StrPath | None, reopen: bool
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
    # By the key and not the ledger, since a restored home may not know that these have moved.
    if root.fingerprint in keyring.read().secrets:
        raise LicenseError(
            f"{path} was exported from this home, or from another with its root key.",
            "Import the file on the broker, under its own SEMIOPEN_HOME.",
        )
    with ledger.transaction() as database:
        merged = sum(_merge(database, root, account, reopen) for account in signed.accounts)
        keyring.merge(contents)
    if skipped := len(signed.accounts) - merged:
        warnings.warn(
            f"Licences left out: {skipped}. An earlier export moved them to a ledger that this is "
            "not. If that one is lost, --reopen takes them, without its usage or revocations.",
            SemiOpenWarning,
            stacklevel=3,
        )
    return merged


def _merge(database: sql.Connection, root: PublicKey, account: _Account, reopen: bool) -> bool:
    every_terms = [root.open(each, Terms, "An exported licence") for each in account.revisions]
    license_id = every_terms[0].license_id
    if find_license(database, license_id) is None:
        if account.was_moved and not reopen:
            return False
        open_account(database, every_terms[0], account.spent)
        for enclave in account.enclaves:
            database.execute(enclaves.insert().values(license_id=license_id, **dict(enclave)))
    for terms, envelope in zip(every_terms, account.revisions, strict=True):
        add_revision(database, terms, envelope)
    add_nonces(database, license_id, account.used_nonces, is_used=True)
    add_nonces(database, license_id, account.unused_nonces)
    if account.revoked_at is not None:
        update_account(database, license_id, revoked_at=account.revoked_at)
    return True
