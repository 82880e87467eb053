"""Backing a home's keys and ledger up, and merging a backup into a home."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from semiopen.formats.errors import KeyStoreError, LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.vendor_sdk.home.backup_files import (
    Unpack,
    damaged_ledger,
    read_backup_file,
    write_backup_file,
)
from semiopen.vendor_sdk.home.home import Home, root_in
from semiopen.vendor_sdk.keys.records import Role, StoreContents
from semiopen.vendor_sdk.keys.vault import Vault, read_passphrase


def write_backup(
    home: Home, path: StrPath, passphrase_file: StrPath | None, keys_only: bool = False
) -> None:
    backup = Vault(user_path(path), None, is_backup=True)
    if passphrase_file is not None:
        backup.passphrase = read_passphrase(passphrase_file, "the backup")
        backup.prepare()  # Before the store is parsed, so that their memory does not add up.
    home.keyring.read_existing()
    backup.passphrase = backup.passphrase or home.keyring.passphrase
    # Not in the home, since a backup is most wanted when that disk is full or failing.
    with tempfile.TemporaryDirectory(prefix="semiopen-backup-") as folder:
        # The ledger first: a licence enters it after its holder key is stored, so none lacks that.
        ledger = None if keys_only else _copy_ledger(home, Path(folder))
        keys = home.keyring.read_existing()
        try:
            write_backup_file(backup, keys, ledger)
        except OSError as error:
            raise KeyStoreError(
                f"The backup {path} cannot be written: {error.strerror}.", "Choose a new file name."
            ) from None


def _copy_ledger(home: Home, folder: Path) -> Path | None:
    # Imported only once the passphrases' keys are derived, so that their memory is free again.
    from semiopen.vendor_sdk.ledger.snapshots import take_snapshot

    ledger = home.find_ledger()
    return take_snapshot(ledger, folder) if ledger else None


@contextlib.contextmanager
def _merging_ledger(home: Home, backup: StoreContents, unpack: Unpack | None) -> Iterator[int]:
    """Gives the number of licences that are new. Nothing is merged if the block raises."""
    from semiopen.vendor_sdk.ledger.snapshots import open_snapshot, restoring

    if unpack is None:
        yield 0
        return
    with tempfile.TemporaryDirectory(prefix="semiopen-restore-") as folder:
        try:
            find_root = functools.partial(root_in, backup.catalog)
            snapshot = open_snapshot(Path(folder), unpack, find_root)
        except LicenseError as error:
            raise damaged_ledger(error.message) from None
        with restoring(home.ledger, snapshot) as opened:
            yield opened
    home.note_roles()


def restore_backup(
    home: Home, path: StrPath, passphrase_file: StrPath | None, keys_only: bool = False
) -> int:
    backup = Vault(user_path(path), passphrase_file or home.keyring.passphrase_file, is_backup=True)
    whole, unpack = read_backup_file(backup)
    home.keyring.read()  # Asks for any passphrase now, not while the ledger is locked.
    _refuse_other_role(home, whole)
    with _merging_ledger(home, whole, None if keys_only else unpack) as opened:
        added = home.keyring.restore(whole, backup.passphrase)
    notes = []
    if opened:
        notes.append(
            f"Licences restored: {opened}. They stand as they did at the backup, so repeat any "
            "later export, revocation or retirement."
        )
    if whole.catalog.signer != (signer := home.keyring.catalog().signer) and whole.catalog.signer:
        notes.append(
            f"The backup's root key is {whole.catalog.signer}, but `pack` still signs with "
            f"{signer}. `semiopen keys use FINGERPRINT` changes that."
        )
    for note in notes:
        warnings.warn(note, SemiOpenWarning, stacklevel=3)
    return added


def _refuse_other_role(home: Home, backup: StoreContents) -> None:
    """A mix would put a root's private key on a server, or open one licence in two ledgers."""
    in_store = home.keyring.roles()
    for root in sorted(backup.catalog.roots):
        ours: str | None = in_store.get(root)
        if ours is None and (ledger := home.find_ledger()):
            with ledger.reading() as books:
                known = books.roles(root)
            # A builder may share its brokers' ledger. Then this home could be either.
            ours = Role.BROKER if Role.BROKER in known else next(iter(known), None)
        if ours not in (None, theirs := backup.role(root)):
            raise KeyStoreError(
                f"This home is a {ours} for root {root}, and the backup is of a {theirs}. "
                "Nothing was changed.",
                "Restore it under a SEMIOPEN_HOME of its own, and with no --ledger.",
            )
