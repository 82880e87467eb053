"""A vendor's home: one folder, with a keyring and a ledger in it."""

from functools import cached_property
from typing import TYPE_CHECKING

from semiopen.formats.environment import setting
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import home_folder
from semiopen.formats.signing import PublicKey
from semiopen.vendor_sdk.keys.keyring import Keyring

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

        return Ledger(self.folder, self.ledger_url, self.find_root)

    def find_ledger(self) -> "Ledger | None":
        """The ledger, unless its file would have to be created."""
        from semiopen.vendor_sdk.ledger.ledger import Ledger

        return Ledger.find(self.folder, self.ledger_url, self.find_root)

    def find_root(self, fingerprint: str) -> PublicKey | None:
        record = self.keyring.catalog().roots.get(fingerprint)
        return None if record is None else PublicKey(record.public_key)

    def note_roles(self) -> None:
        """Record what this home is in the ledger too, which may outlive the key store."""
        roles = self.keyring.roles()
        with self.ledger.reading() as books:
            new = {root: role for root, role in roles.items() if role not in books.roles(root)}
        if new:
            with self.ledger.transaction() as books:
                for root, role in new.items():
                    books.note_role(root, role)
