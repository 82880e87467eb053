"""A vendor's home: one folder, with a keyring and a ledger in it."""

from functools import cached_property
from typing import TYPE_CHECKING

from semiopen.formats.environment import setting
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import home_folder
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import Catalog, Role

if TYPE_CHECKING:
    from semiopen.vendor_sdk.ledger.ledger import Ledger


class Home:
    """Making one touches no file. Whoever needs both locks takes the ledger's first."""

    def __init__(
        self,
        folder: StrPath | None = None,
        *,
        passphrase_file: StrPath | None = None,
        ledger: str | None = None,
    ) -> None:
        self.folder = home_folder() if folder is None else user_path(folder).absolute()
        self.keyring = Keyring(self.folder, passphrase_file or setting("SEMIOPEN_PASSPHRASE_FILE"))
        self.ledger_url = ledger or setting("SEMIOPEN_LEDGER")

    @cached_property
    def ledger(self) -> "Ledger":
        """The ledger, which is created if there is none."""
        # SQLAlchemy is slow to import, and every local load starts a child that needs only keys.
        from semiopen.vendor_sdk.ledger.ledger import Ledger

        return self._with_roles(Ledger(self.folder, self.ledger_url, self.find_root))

    def find_ledger(self) -> "Ledger | None":
        """The ledger, unless its file would have to be created."""
        from semiopen.vendor_sdk.ledger.ledger import Ledger

        found = Ledger.find(self.folder, self.ledger_url, self.find_root)
        return found and self._with_roles(found)

    def find_root(self, fingerprint: str) -> PublicKey | None:
        return root_in(self.keyring.catalog(), fingerprint)

    def note_roles(self) -> None:
        """Record what this home is in the ledger too, which may outlive the key store."""
        _note(self.ledger, self.keyring.roles())

    def _with_roles(self, ledger: "Ledger") -> "Ledger":
        """Release 0.1 noted none. Only a builder has a signer, so no passphrase is needed."""
        if ledger.was_migrated:
            catalog = self.keyring.catalog()
            as_broker = dict.fromkeys(catalog.roots, Role.BROKER)
            _note(ledger, {catalog.signer: Role.BUILDER} if catalog.signer else as_broker)
        return ledger


def root_in(catalog: Catalog, fingerprint: str) -> PublicKey | None:
    record = catalog.roots.get(fingerprint)
    return None if record is None else PublicKey(record.public_key)


def _note(ledger: "Ledger", roles: dict[str, Role]) -> None:
    with ledger.reading() as books:
        new = {root: role for root, role in roles.items() if role not in books.roles(root)}
    if new:
        with ledger.transaction() as books:
            for root, role in new.items():
                books.note_role(root, role)
