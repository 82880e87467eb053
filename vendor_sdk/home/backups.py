"""A home's keys and ledger in one file: a key store, with the ledger among its secrets."""

import warnings

from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import StoreContents
from semiopen.vendor_sdk.keys.vault import Vault, read_passphrase
from semiopen.vendor_sdk.ledger.snapshots import restoring, take_snapshot

_LEDGER = "ledger"


def write_backup(home: Home, path: StrPath, passphrase_file: StrPath | None) -> None:
    # The ledger first: a licence enters it after its holder key is stored, so none lacks its key.
    snapshot = take_snapshot(home.folder)
    contents = home.keyring.read_existing()
    if snapshot is not None:
        contents = contents.merged(StoreContents(secrets={_LEDGER: snapshot}))
    backup = Vault(user_path(path), None, is_backup=True)
    backup.passphrase = home.keyring.passphrase
    if passphrase_file is not None:
        backup.passphrase = read_passphrase(passphrase_file, "the backup")
    try:
        backup.write(contents, replace=False)
    except OSError as error:
        raise KeyStoreError(
            f"The backup {path} cannot be written: {error.strerror}.", "Choose a new file name."
        ) from None


def restore_backup(home: Home, path: StrPath, passphrase_file: StrPath | None) -> int:
    backup = Vault(user_path(path), passphrase_file or home.keyring.passphrase_file, is_backup=True)
    whole = backup.read()
    secrets = dict(whole.secrets)
    before = home.keyring.read()  # Asks for any passphrase now, not while the ledger is locked.
    _refuse_other_role(before, whole)
    with restoring(home.folder, secrets.pop(_LEDGER, None)) as opened:
        added = home.keyring.restore(
            StoreContents(catalog=whole.catalog, secrets=secrets), backup.passphrase
        )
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


def _refuse_other_role(home: StoreContents, backup: StoreContents) -> None:
    """A mix would put a root's private key on a server, or open one licence in two ledgers."""
    for root in sorted(home.catalog.roots.keys() & backup.catalog.roots.keys()):
        if (ours := home.role(root)) is not (theirs := backup.role(root)):
            raise KeyStoreError(
                f"This home is a {ours} for root {root}, and the backup is of a {theirs}. "
                "Nothing was changed.",
                "Restore it under a SEMIOPEN_HOME of its own.",
            )
