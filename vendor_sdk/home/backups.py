"""A home's keys and ledger in one file: a key store, with the ledger among its secrets."""

import contextlib
import functools
import warnings

from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.vendor_sdk.home.home import Home, root_in
from semiopen.vendor_sdk.keys.records import Role, StoreContents
from semiopen.vendor_sdk.keys.vault import Vault, read_passphrase

_LEDGER = "ledger"


def write_backup(
    home: Home, path: StrPath, passphrase_file: StrPath | None, keys_only: bool = False
) -> None:
    backup = Vault(user_path(path), None, is_backup=True)
    if passphrase_file is not None:
        backup.passphrase = read_passphrase(passphrase_file, "the backup")
        backup.prepare()  # Before the store is parsed, so that their memory does not add up.
    home.keyring.read_existing()
    backup.passphrase = backup.passphrase or home.keyring.passphrase
    # The ledger first: a licence enters it after its holder key is stored, so none lacks its key.
    ledger = {} if keys_only else _ledger_as_a_secret(home)
    contents = home.keyring.read_existing().merged(StoreContents(secrets=ledger))
    try:
        backup.write(contents, replace=False)
    except OSError as error:
        raise KeyStoreError(
            f"The backup {path} cannot be written: {error.strerror}.", "Choose a new file name."
        ) from None


def _ledger_as_a_secret(home: Home) -> dict[str, bytes]:
    # Imported only once the passphrases' keys are derived, so that their memory is free again.
    from semiopen.vendor_sdk.ledger.snapshots import take_snapshot

    ledger = home.find_ledger()
    return {_LEDGER: take_snapshot(ledger)} if ledger else {}


def restore_backup(
    home: Home, path: StrPath, passphrase_file: StrPath | None, keys_only: bool = False
) -> int:
    from semiopen.vendor_sdk.ledger.snapshots import restoring

    backup = Vault(user_path(path), passphrase_file or home.keyring.passphrase_file, is_backup=True)
    whole = backup.read()
    secrets = dict(whole.secrets)
    home.keyring.read()  # Asks for any passphrase now, not while the ledger is locked.
    _refuse_other_role(home, whole)
    snapshot = secrets.pop(_LEDGER, b"")
    merging: contextlib.AbstractContextManager[int] = contextlib.nullcontext(0)
    if has_ledger := snapshot and not keys_only:
        merging = restoring(home.ledger, snapshot, functools.partial(root_in, whole.catalog))
    with merging as opened:
        added = home.keyring.restore(
            StoreContents(catalog=whole.catalog, secrets=secrets), backup.passphrase
        )
    if has_ledger:
        home.note_roles()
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
