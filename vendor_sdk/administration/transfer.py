"""Moving one package's keys and licences from the home that packed it to a broker's."""

import time
import warnings
from pathlib import Path

from semiopen.formats.documents import Document, Sha256
from semiopen.formats.errors import KeyStoreError, LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath, new_file, write_private
from semiopen.formats.licensing.license import Terms
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Role
from semiopen.vendor_sdk.keys.vault import Vault, VaultFile, read_passphrase
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.usage_records import ExportedAccount

_MAX_FILE_BYTES = 256 << 20


class _Accounts(Document):
    FORMAT = "semiopen.accounts"
    VERSION = 2

    keys_checksum: Sha256
    accounts: list[ExportedAccount]


class _Export(Document):
    FORMAT = "semiopen.export"
    VERSION = 2

    keys: VaultFile
    accounts: Envelope  # Signed by the root.


def export_package(home: Home, package_id: str, path: Path, passphrase_file: StrPath | None) -> int:
    """Returns the number of licences, which this ledger then no longer grants."""
    vault = Vault(path, None)
    if passphrase_file is not None:
        vault.passphrase = read_passphrase(passphrase_file, "the export")
    contents = home.keyring.for_broker(package_id)
    (fingerprint,) = contents.catalog.roots
    root, _ = home.keyring.signing_root(fingerprint)
    new_file(path, KeyStoreError)
    # Committed before the file exists, so that a crash cannot leave two ledgers open. The remedy
    # then is to export again, and import with `reopen`.
    with home.ledger.transaction() as books:
        now = int(time.time())
        accounts = []
        for account in books.accounts(package_id):
            account.state().require_signed_by(fingerprint)
            accounts.append(account.exported())
            account.move(now)
    signed = root.sign(_Accounts(keys_checksum=contents.checksum, accounts=accounts))
    export = _Export(keys=vault.encode(contents), accounts=signed)
    write_private(path, export.to_bytes(indent=1), replace=False)
    return len(accounts)


def import_package(home: Home, path: Path, passphrase_file: StrPath | None, reopen: bool) -> int:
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
    if home.keyring.read().role(root.fingerprint) is Role.BUILDER:
        raise LicenseError(
            f"{path} was exported from this home, or from another with its root key.",
            "Import the file on the broker, under its own SEMIOPEN_HOME.",
        )
    with home.ledger.transaction() as books:
        merged = sum(_merge(books, root, account, reopen) for account in signed.accounts)
        home.keyring.merge(contents)
    home.note_roles()
    if skipped := len(signed.accounts) - merged:
        warnings.warn(
            f"Licences left out: {skipped}. An earlier export moved them to a ledger that this is "
            "not. If that one is lost, --reopen takes them, without its usage or revocations.",
            SemiOpenWarning,
            stacklevel=3,
        )
    return merged


def _merge(books: Books, root: PublicKey, exported: ExportedAccount, reopen: bool) -> bool:
    every_terms = [root.open(each, Terms, "An exported licence") for each in exported.revisions]
    account = books.account(every_terms[0].license_id)
    if account.find_state() is None:
        if exported.was_moved and not reopen:
            return False
        account.open(every_terms[0].package_id)
    account.merge_usage(exported.usage)
    for terms, envelope in zip(every_terms, exported.revisions, strict=True):
        books.account(terms.license_id).add_revision(terms, envelope)
    account.add_nonces(exported.used_nonces, is_used=True)
    account.add_nonces(exported.unused_nonces)
    if exported.revoked_at is not None:
        account.revoke(exported.revoked_at)
    return True
