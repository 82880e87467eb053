"""`Administration`: keeping brokers up to date, over the network or by file."""

import time
import warnings
from collections.abc import Sequence

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.vendor_sdk.administration import pins, transfer
from semiopen.vendor_sdk.administration.broker_keys import make_broker_key
from semiopen.vendor_sdk.administration.journal import moving_licenses
from semiopen.vendor_sdk.administration.pins import KnownBroker
from semiopen.vendor_sdk.administration.sync import SyncResult, Target, sync_brokers
from semiopen.vendor_sdk.administration.transfer import ExportResult, ImportResult
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.notices import is_in_force
from semiopen.vendor_sdk.keys.certificates import certificates_as_pem
from semiopen.vendor_sdk.keys.lookup import seals_named


class Administration:
    """This class carries keys and licences from a builder to its brokers, and usage back.

    Call `init_broker` and `import_keys` on a broker, and the other methods on the builder.

    Args:
        home: This folder holds the keys. By default it is SEMIOPEN_HOME.
        passphrase_file: This file holds the key store's passphrase, if it has one. By default it is
            SEMIOPEN_PASSPHRASE_FILE, and without that the terminal asks.
        ledger: This home's ledger is in the PostgreSQL database at this URL. By default it is
            SEMIOPEN_LEDGER, and without that a file in the home.
    """

    def __init__(
        self,
        home: StrPath | None = None,
        *,
        passphrase_file: StrPath | None = None,
        ledger: str | None = None,
    ) -> None:
        self._home = Home(home, passphrase_file=passphrase_file, ledger=ledger)

    def init_broker(self, vendor_key: StrPath | None = None, *, replace_key: bool = False) -> str:
        """Let a root administer this broker, and return the fingerprint of the broker's own key.

        A repeat returns the same fingerprint. A broker that is running need not stop.

        Args:
            vendor_key: This file holds the root's public key. A home that already knows exactly
                one root needs none.
            replace_key: This makes a new key, and retires the old one. Pin it with `sync`.
        """
        return make_broker_key(self._home, vendor_key, replace_key)

    def sync(
        self,
        url: str | None = None,
        *,
        fingerprint: str | None = None,
        certificate: StrPath | None = None,
        aliases: str | Sequence[str] | None = None,
        reopen: bool = False,
    ) -> list[SyncResult]:
        """Send brokers what they lack, fetch their usage, and return a result for each.

        One broker's failure does not stop the others, and is not raised, so check each result's
        `ok`. It is always safe to repeat. The builder remembers every argument but `reopen`.

        Args:
            url: Only the broker at this URL is synced. By default, every known one is.
            fingerprint: `init_broker` returned this on the broker. The first sync needs it.
            certificate: This PEM file holds the broker's TLS certificate or its private CA's.
            aliases: Licences that name one of these URLs also go to this broker, as when it is
                behind a load balancer.
            reopen: This says that the ledger which had the broker's licences is lost. They are
                then sent again, with their last synced usage.
        """
        home = self._home
        home.keyring.read_existing()  # Any passphrase is asked for before others must wait.
        if url is None and (fingerprint or certificate or aliases or reopen):
            raise LicenseError("These options concern one broker.", "Give its URL.")
        url = None if url is None else pins.checked_url(url)
        typed = None if fingerprint is None else pins.checked_fingerprint(fingerprint)
        pem = None if certificate is None else certificates_as_pem(certificate)
        names = None if aliases is None else pins.checked_urls(aliases)
        with moving_licenses(home):
            # Only now, since the sync that this one waited for may have changed them.
            every = pins.known_brokers(home.keyring.read().catalog)
            known = [broker for broker in every if url in (None, broker.url)]
            if url is not None and typed is not None:
                pem = pem or next((broker.certificate for broker in known), None)
                targets = [Target(url, typed, None, pem, names, reopen)]
            else:
                targets = [
                    Target(b.url, b.fingerprint, b, pem or b.certificate, names, reopen)
                    for b in known
                ]
            if not targets:
                raise LicenseError(
                    f"No broker is known at {url}." if url else "No broker is known yet.",
                    "Run `semiopen broker init` on the broker. Then sync with its URL, and with "
                    "what that printed as --fingerprint.",
                )
            home.note_roles()
            results = sync_brokers(home, targets)
        if all(result.error is None for result in results):
            self._warn_of_unsent()
        return results

    def _warn_of_unsent(self) -> None:
        brokers, now = self.brokers(), time.time()
        with self._home.ledger.reading() as books:
            waiting = [s for s in books.licenses() if s.moved_at is None and is_in_force(s, now)]
        unsent = [
            state.terms
            for state in waiting
            if state.terms.brokers
            and not any(b.root == state.signed_by and b.is_named_by(state.terms) for b in brokers)
        ]
        if unsent:
            warnings.warn(
                f"Licences that name no known broker, and so were not sent: {len(unsent)}. "
                f"{unsent[0].customer}'s names {unsent[0].brokers[0].url}. Sync that broker, or "
                "give its URL as another's --alias.",
                SemiOpenWarning,
                stacklevel=3,
            )

    def brokers(self) -> list[KnownBroker]:
        """Return the brokers that `sync` has pinned. This needs no passphrase."""
        return pins.known_brokers(self._home.keyring.catalog())

    def forget_broker(self, url: str) -> list[KnownBroker]:
        """Stop syncing the broker at `url`, and return what was known of it for each root.

        The broker keeps its keys and licences, and goes on granting them.
        """
        return pins.forget(self._home.keyring, url)

    def export_keys(
        self,
        package: StrPath,
        output: StrPath,
        *,
        export_passphrase_file: StrPath | None = None,
        air_gapped: bool = False,
    ) -> ExportResult:
        """Write a package's keys and licences to a file, for a broker that cannot be synced.

        This home then grants those licences no more, unless a broker shares its ledger. If the file
        cannot be written, nothing moves. The root's private key stays here.

        Args:
            package: This is the package's folder, its id, or a seal's id.
            output: The export is written to this new file. Import it into one ledger only.
            export_passphrase_file: The passphrase in this file encrypts the exported keys. Without
                one, whoever reads the export can open the package.
            air_gapped: This also moves licences that name no broker.
        """
        package_id = seals_named(self._home.keyring, package)[0].package_id
        return transfer.write_export(
            self._home, package_id, user_path(output), export_passphrase_file, air_gapped
        )

    def import_keys(
        self, file: StrPath, *, export_passphrase_file: StrPath | None = None, reopen: bool = False
    ) -> ImportResult:
        """Merge an export into a broker's home. A broker that is running uses it at once.

        Args:
            file: `export_keys` wrote this file.
            export_passphrase_file: This file holds the export's passphrase, if it has one.
            reopen: This also takes licences that had moved to another ledger. Use it only if that
                ledger is lost, since they come with no more than their last synced usage.
        """
        return transfer.read_export(self._home, user_path(file), export_passphrase_file, reopen)
