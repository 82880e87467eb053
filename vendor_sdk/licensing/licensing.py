"""`Licensing`: all that a vendor does with licences, on one home's key store and ledger."""

import functools
import time

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Lease, Statement
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.administration import transfer
from semiopen.vendor_sdk.granting.air_gap import answer_file
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.naming import license_named, licenses_named
from semiopen.vendor_sdk.home.notices import Notice, is_in_force, notices
from semiopen.vendor_sdk.home.usage import Bound, usage_of
from semiopen.vendor_sdk.keys.lookup import seal_named, seals_named
from semiopen.vendor_sdk.ledger.records import GrantRecord, LicenseState, LicenseUsage
from semiopen.vendor_sdk.licensing.cautions import (
    warn_of_stranded,
)
from semiopen.vendor_sdk.licensing.issuing import Issuing
from semiopen.vendor_sdk.licensing.renewing import Renewing


class Licensing(Renewing, Issuing):
    """This class issues licences and grants their leases, from one home's keys and ledger.

    Its methods match the `license` and `grant` commands, and `keys retire`, `keys export` and `keys
    import`. Making one creates the ledger if the home has none.

    Wherever a method takes a licence, give its id, 4 or more of the id's first digits, or the
    customer's name. A name that could mean several raises `LicenseError`, which lists them.

    Args:
        home: This folder holds the keys and the ledger. By default it is SEMIOPEN_HOME.
        passphrase_file: This file holds the key store's passphrase, if it has one. By default it is
            SEMIOPEN_PASSPHRASE_FILE, and without that the terminal asks.
        ledger: The ledger is in the PostgreSQL database at this URL. By default it is at
            SEMIOPEN_LEDGER, and without that in the home.
    """

    def __init__(
        self,
        home: StrPath | None = None,
        *,
        passphrase_file: StrPath | None = None,
        ledger: str | None = None,
    ) -> None:
        self._home = Home(home, passphrase_file=passphrase_file, ledger=ledger)
        self._keyring, self._ledger = self._home.keyring, self._home.ledger
        self._renewed = set()

    def revoke(self, license_id: str) -> LicenseState:
        """Refuse every later request under a licence, and return the licence.

        A customer's name means their one licence that is neither revoked nor expired.

        A running enclave stops when its lease ends. If the licence has moved to a broker, this
        raises `LicenseError`, since it works there until the broker is told.
        """
        with self._ledger.reading() as books:
            in_force = functools.partial(is_in_force, now=time.time())
            license_id = license_named(books, license_id, could_be_meant=in_force).terms.license_id
        with self._ledger.account(license_id) as account:
            account.revoke(int(time.time()))
            state = account.state()
        if state.moved_at is not None:
            raise LicenseError(
                f"Licence {license_id} still works: it has moved to a broker's ledger.",
                "Run `semiopen broker sync`, or export to the broker, or run this command there.",
            )
        return state

    def retire(self, seal: StrPath) -> str:
        """Stop releasing a seal's key, for good, and return the seal's id.

        `seal` is that id, or the package's folder. A running enclave stops when its lease ends.
        """
        record = seal_named(self._keyring, seal)
        self._keyring.retire(record.seal_id)
        with self._ledger.transaction() as books:
            books.retire(record.seal_id, int(time.time()))
        warn_of_stranded(self._keyring.catalog(), record, self.licenses())
        return record.seal_id

    def licenses(self) -> list[LicenseState]:
        """Return every licence in this home's ledger, oldest first."""
        with self._ledger.reading() as books:
            return books.licenses()

    def usage(
        self, name: str | None = None, *, start: Bound | None = None, end: Bound | None = None
    ) -> list[LicenseUsage]:
        """Return the tokens that each licence has used, holds and has lost, oldest licence first.

        Args:
            name: Only this licence, or this customer's licences, are returned.
            start: Use and losses count from this moment, or from the start of this day in UTC.
            end: They count until just before this moment, or to the end of this day in UTC.
        """
        return usage_of(self._home, name, start, end)

    def notices(self) -> list[Notice]:
        """Return what will soon stop a customer: licences, certificates and keys near their end."""
        return notices(self._home, time.time())

    def grants(self, license_id: str | None = None) -> list[GrantRecord]:
        """Return the leases granted to one licence, to one customer or to all, oldest first."""
        with self._ledger.reading() as books:
            if license_id is None:
                return books.grants(None)
            named = [state.terms.license_id for state in licenses_named(books, license_id)]
            records = [record for each in named for record in books.grants(each)]
        return sorted(records, key=lambda record: record.issued_at) if named[1:] else records

    def grant(self, request: StrPath, output: StrPath, *, download: bool = True) -> Lease:
        """Answer the request of an enclave that cannot reach a broker, and return its lease.

        A refusal raises `RefusalError`, which lists the checks that failed.

        Args:
            request: The enclave wrote this file.
            output: The answer is written to this file, for you to send back. It may replace an
                earlier answer, but no other file.
            download: Unless this is false, AMD's and Intel's certificates are fetched when needed.
        """
        return answer_file(self._home, request, output, download)

    def settle(self, statement: StrPath) -> int:
        """Take a stopped enclave's `statement` file, and return how many tokens it gave back."""
        data = read_carried(statement, MAX_MESSAGE_BYTES, "The statement")
        return Granter(self._home, download=False).settle(Statement.parse(data, str(statement)))

    def export_keys(
        self,
        package: StrPath,
        output: StrPath,
        *,
        export_passphrase_file: StrPath | None = None,
        air_gapped: bool = False,
    ) -> int:
        """Write a package's keys and licences for a broker, and return the number of licences.

        This home then grants those licences no more. The root's private key stays here.

        Args:
            package: This is the package's folder, its id, or a seal's id.
            output: The export is written to this new file. Import it on one broker only.
            export_passphrase_file: The passphrase in this file encrypts the exported keys. Without
                one, whoever reads the export can open the package.
            air_gapped: This also moves licences that name no broker.
        """
        package_id = seals_named(self._keyring, package)[0].package_id
        path = user_path(output)
        result = transfer.write_export(
            self._home, package_id, path, export_passphrase_file, air_gapped
        )
        return len(result.licenses)

    def import_keys(
        self, file: StrPath, *, export_passphrase_file: StrPath | None = None, reopen: bool = False
    ) -> int:
        """Merge an export into a broker's home, and return the number of licences taken.

        A broker that is running in this home uses it at once.

        Args:
            file: `export_keys` wrote this file.
            export_passphrase_file: This file holds the export's passphrase, if it has one.
            reopen: This also takes licences that an earlier export moved to another ledger. Use it
                only if that ledger is lost, since they come with only their last synced usage.
        """
        result = transfer.read_export(self._home, user_path(file), export_passphrase_file, reopen)
        return len(result.licenses)
