"""Carrying one package's keys and licences to a broker in a file."""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.documents import Document, RandomId, Sha256, since
from semiopen.formats.errors import KeyStoreError, LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath, new_file
from semiopen.formats.licensing.license import Terms
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.administration.journal import moving_licenses
from semiopen.vendor_sdk.administration.merging import (
    AccountCopy,
    CheckedCopy,
    in_turns,
    merge_keys,
)
from semiopen.vendor_sdk.administration.placement import LeftOut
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
    ledger: RandomId | None = since(2, None)  # The database that they came from.


class _Export(Document):
    FORMAT = "semiopen.export"
    VERSION = 2

    keys: VaultFile
    accounts: Envelope  # Signed by the root.


@dataclass(frozen=True)
class ExportResult:
    """This tells what an export holds. Each list holds licences' ids.

    Attributes:
        output: The export is in this file.
        licenses: It holds these licences.
        moved: These of them were open in the builder's ledger, which now grants them no more.
        kept: These name no broker, so they are left out, and the builder still grants them.
    """

    output: Path
    licenses: list[str]
    moved: list[str]
    kept: list[str]


@dataclass(frozen=True)
class ImportResult:
    """This tells what an import took.

    Attributes:
        licenses: The licences with these ids were taken.
        left_out: These were not, since another ledger may have them.
    """

    licenses: list[str]
    left_out: list[LeftOut]


def write_export(
    home: Home, package_id: str, path: Path, passphrase_file: StrPath | None, air_gapped: bool
) -> ExportResult:
    vault = Vault(path, None)
    if passphrase_file is not None:
        vault.passphrase = read_passphrase(passphrase_file, "the export")
    contents = home.keyring.for_broker(package_id)
    (fingerprint,) = contents.catalog.roots
    root, _ = home.keyring.signing_root(fingerprint)
    new_file(path, KeyStoreError)
    keys, ledger, now = vault.encode(contents), home.ledger, int(time.time())
    result = ExportResult(path, [], [], [])
    # No broker shares a ledger that is a file, and without the id release 0.1 may read the export.
    source = ledger.id if home.ledger_url else None
    with ledger.reading() as books:
        is_shared = Role.BROKER in books.roles(fingerprint)
    try:
        with moving_licenses(home) as journal:
            with ledger.reading() if is_shared else ledger.transaction() as books:
                exported = []
                for account in books.accounts(package_id):
                    (state := account.state()).require_signed_by(fingerprint)
                    is_open = state.moved_at is None
                    if is_open and not (state.terms.brokers or air_gapped):
                        result.kept.append(account.license_id)
                        continue
                    # What stays open here must not be opened by any other ledger that imports it.
                    was_moved = is_shared or not is_open
                    exported.append(account.exported().model_copy(update={"was_moved": was_moved}))
                    result.licenses.append(account.license_id)
                    if not was_moved:
                        account.move(now)
                        result.moved.append(account.license_id)
                signed = root.sign(
                    _Accounts(keys_checksum=contents.checksum, accounts=exported, ledger=source)
                )
                data = _Export(keys=keys, accounts=signed).to_bytes(indent=1)
                if len(data) > _MAX_FILE_BYTES:
                    raise KeyStoreError(
                        f"The export would pass the limit of {_MAX_FILE_BYTES:,} bytes.",
                        "Use `semiopen broker sync`.",
                    )
                journal.write_draft(path, data, result.moved, now)
            journal.publish(path)
    except OSError as error:
        if path.exists():
            raise
        raise KeyStoreError(
            f"The export {path} cannot be written: {error.strerror}.", "No licence was moved."
        ) from None
    if result.kept and not is_shared:
        warnings.warn(
            f"Licences that name no broker, and so stay here: {len(result.kept)}. A broker will "
            "refuse them, even for `enclave serve --broker URL`. To move them too, export again "
            "with --air-gapped (in Python, air_gapped=True).",
            SemiOpenWarning,
            stacklevel=3,
        )
    return result


def read_export(
    home: Home, path: Path, passphrase_file: StrPath | None, reopen: bool
) -> ImportResult:
    """What this ledger has spent or revoked stays so, and a repeat changes nothing."""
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
    arrivals = [(_checked(each, root), each.was_moved) for each in signed.accounts]
    merge_keys(home, root, contents)
    result, is_source = ImportResult([], []), signed.ledger == home.ledger.id

    def take(books: Books, arrival: tuple[CheckedCopy, bool]) -> None:
        checked, was_moved = arrival
        account = books.account(license_id := checked.copy.license_id)
        if (state := account.find_state()) is None:
            may_take = reopen or not was_moved
        else:  # If it is closed here, it may come back only with the export that closed it.
            is_returning = is_source and not was_moved and state.moved_to is None
            may_take = state.moved_at is None or reopen or is_returning
        if not may_take:
            reason = (
                "Another ledger may have it. If an earlier export was meant for this one, import "
                "that first. If the other ledger is lost, import with --reopen."
            )
            result.left_out.append(LeftOut(license_id, checked.every_terms[-1].customer, reason))
            return
        checked.merge_into(account)
        if state and state.moved_at is not None:
            account.take_back()
        result.licenses.append(license_id)

    in_turns(home.ledger, arrivals, take)
    if result.left_out:
        warnings.warn(
            f"Licences left out: {len(result.left_out)}. They had already moved when this export "
            "was made, and this ledger does not have them.",
            SemiOpenWarning,
            stacklevel=3,
        )
    return result


def _checked(exported: ExportedAccount, root: PublicKey) -> CheckedCopy:
    license_id = root.open(exported.revisions[0], Terms, "An exported licence").license_id
    return CheckedCopy.check(AccountCopy.of(license_id, exported, exported.usage), root)
