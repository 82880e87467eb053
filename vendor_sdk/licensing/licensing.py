"""`Licensing`: all that a vendor does with licences, on one home's key store and ledger."""

import datetime
import time
from collections.abc import Sequence

from semiopen.formats.errors import LicenseError, WrongPackageError
from semiopen.formats.files import StrPath, new_file, user_path
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Lease, Statement
from semiopen.formats.licensing.license import read_license
from semiopen.formats.signing import SigningKey
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.administration import transfer
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions
from semiopen.vendor_sdk.granting.air_gap import answer_file
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.lookup import seal_in_use, seals_named
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import GrantRecord, LicenseState
from semiopen.vendor_sdk.licensing.cautions import (
    warn_of_stranded,
    warn_of_unseen_revocation,
    warn_of_weak_policy,
    warn_past_audit,
)
from semiopen.vendor_sdk.licensing.drafts import Draft
from semiopen.vendor_sdk.licensing.image_fit import images_for
from semiopen.vendor_sdk.licensing.license_files import draw_nonces, publish
from semiopen.vendor_sdk.licensing.renewals import Renewal
from semiopen.vendor_sdk.licensing.term_input import When, one_or_more


class Licensing:
    """This class issues licences and grants their leases, from one home's keys and ledger.

    Its methods match the `license` and `grant` commands, and `keys retire`, `keys export` and `keys
    import`. Making one creates the ledger if the home has none.

    Args:
        home: This folder holds the keys and the ledger. By default it is SEMIOPEN_HOME.
        passphrase_file: This file holds the key store's passphrase, if it has one. By default it is
            SEMIOPEN_PASSPHRASE_FILE, and without that the terminal asks.
    """

    def __init__(
        self, home: StrPath | None = None, *, passphrase_file: StrPath | None = None
    ) -> None:
        self._home = Home(home, passphrase_file=passphrase_file)
        self._keyring, self._ledger = self._home.keyring, self._home.ledger

    def issue(
        self,
        package: StrPath,
        output: StrPath,
        *,
        like: StrPath | None = None,
        customer: str | None = None,
        expires: When | None = None,
        tokens: int | str | None = None,
        tee: str | Sequence[str] = (),
        broker: str | None = None,
        broker_certificate: StrPath | None = None,
        nonces: int | None = None,
        lease_time: str | datetime.timedelta | None = None,
        lease_tokens: int | str | None = None,
        image: StrPath | Sequence[StrPath] | None = None,
        rtmr0: str | Sequence[str] = (),
        strict: bool | None = None,
        allow_milan: bool = False,
        forbid_smt: bool | None = None,
        measurements: Sequence[str] = (),
        chip_ids: Sequence[str] = (),
        tcb_floors: Sequence[str] = (),
        machines: Sequence[StrPath] = (),
        vmpl: int | None = None,
        tdx_statuses: Sequence[str] = (),
        disclose_weights: bool = False,
    ) -> LicenseState:
        """Write a customer's licence file, enter the licence in the ledger, and return it.

        Without `like`, you must give `customer`, `expires`, `tokens`, and `image` or `tee`. Five
        options that repeat on the command line are plural here: `measurements`, `chip_ids`,
        `tcb_floors`, `machines` and `tdx_statuses`.

        Args:
            package: This is a package's folder, a seal's id, or the id of a package that has one
                seal in use.
            output: The licence is written to this new file. It holds a private key that spends the
                customer's tokens, so send it privately.
            like: This licence, given as its id or its file, fills every term that is left out,
                except `nonces` and `disclose_weights`.
            customer: This is your name for the customer, who can read it.
            expires: The licence ends on this day (`2030-12-31`), at this moment, or after this span
                (`90d`).
            tokens: This is the whole allowance, such as `500M`.
            tee: Enclaves may run on these kinds of trusted hardware: `sev-snp`, `tdx` or both. The
                kind `simulated` must stand alone. With `image`, the default is the kinds of the
                machines and chips. With none of those it is `sev-snp`, and `tdx` too with `rtmr0`.
            broker: Enclaves ask for leases at this URL. With none, they ask by file.
            broker_certificate: This PEM file holds the broker's TLS certificate or private CA.
            nonces: The file allows this many requests by file. The default is 100 with no broker,
                and otherwise none.
            lease_time: One lease lasts this long. The default is `1h`, or `30d` with no broker.
            lease_tokens: One lease holds this many tokens. The default is a tenth of the allowance,
                up to 1M, or up to 100M with no broker.
            image: An enclave may run the image in this folder, or in any of these. You must have
                built it yourself. Its measurements are computed from its files.
            rtmr0: Under TDX, the image's RTMR 0 must be this value or one of these, in hex. Take
                it from a boot on your own host.
            strict: If this is true, the firmware must meet semiopen's own floors and have the
                mitigation and platform bits, and Milan is left out. It is the default with `image`.
            allow_milan: This gives the strict policy with Milan, whose reports can reportedly be
                forged.
            forbid_smt: If this is true, an SEV-SNP host must run only one thread on each core.
            measurements: An enclave's image may also have one of these digests, in hex. A licence
                for hardware needs `image` or at least one of these.
            chip_ids: Only these chips may run an enclave. By default any may.
            tcb_floors: The firmware must reach these levels, such as `Genoa:snp=28`. Each takes
                the place of the strict policy's level for that part.
            machines: These files each give a chip id and a floor. Each is a machine file, an
                enclave's request, or a raw report or quote.
            vmpl: An SEV-SNP enclave must run at this privilege level. The default is 0.
            tdx_statuses: A TDX platform may have these statuses, besides `UpToDate`.
            disclose_weights: This must be true for `simulated`, whose evidence can be forged, so
                that the licence's holder can take the sealed weights.
        """
        seal, holder = seal_in_use(self._keyring, package), SigningKey.generate()
        images = images_for(seal, package, image)
        draft = Draft(
            customer=customer,
            expires=expires,
            tokens=tokens,
            tees=one_or_more(tee),
            broker=broker,
            broker_certificate=broker_certificate,
            lease_time=lease_time,
            lease_tokens=lease_tokens,
            hardware=HardwareOptions(
                measurements=measurements,
                chip_ids=chip_ids,
                tcb_floors=tcb_floors,
                machines=machines,
                vmpl=vmpl,
                tdx_statuses=tdx_statuses,
                images=images,
                rtmr0s=one_or_more(rtmr0),
                strict=True if images and strict is None else strict,
                allow_milan=allow_milan,
                forbid_smt=forbid_smt,
            ),
            disclose_weights=disclose_weights,
        )
        with self._ledger.transaction() as books:
            old = None if like is None else _license_to_carry(books, like)
            revision = books.revision_to_pin(seal.seal_id)
        terms = draft.terms(
            seal, holder.public, old.terms if old else None, revision, int(time.time())
        )
        if nonces is None:
            nonces = 0 if terms.broker else 100
        if not (terms.broker or nonces):
            raise LicenseError("With neither a broker nor nonces, no request could be made.")
        path = new_file(output, LicenseError)
        new_nonces = draw_nonces(nonces)
        warn_of_weak_policy(terms)
        root, _ = self._keyring.signing_root(seal.root)
        self._keyring.add_holder(terms.license_id, seal.package_id, holder)
        with self._ledger.account(terms.license_id) as account:
            account.open(terms.package_id)
            state = publish(account, terms, root, holder, new_nonces, path)
        warn_past_audit(
            self._keyring.catalog(), seal, self.licenses(), self._ledger.attack_results()
        )
        if old:
            warn_of_unseen_revocation(old)
        return state

    def renew(
        self,
        license_id: str,
        output: StrPath | None = None,
        *,
        expires: When | None = None,
        add_tokens: int | str | None = None,
        add_seal: StrPath | None = None,
        nonces: int = 0,
        image: StrPath | Sequence[StrPath] | None = None,
        rtmr0: str | Sequence[str] = (),
        strict: bool = False,
        allow_milan: bool = False,
        tcb_floors: Sequence[str] = (),
    ) -> LicenseState:
        """Extend, top up or move a licence, and return it. The customer's file stays good.

        Args:
            license_id: This is the licence's id, as in `LicenseState.terms.license_id`.
            output: A fresh file for the customer is written here. `add_seal` and `nonces` need one.
            expires: This is a later day or moment, or a span such as `90d`. A span is added to the
                present expiry, or to now if that has passed.
            add_tokens: The allowance grows by this many tokens, such as `100M`.
            add_seal: This rekeyed package, given as its folder or its seal's id, then shares the
                licence's allowance.
            nonces: The licence allows this many more requests by file.
            image: The measurements of the image in this folder, or in these, replace all that the
                licence lists. An enclave of any other image gets no further lease.
            rtmr0: Under TDX, the image has this RTMR 0, or one of these. By default it has those
                that the licence lists for the same firmware.
            strict: This raises the licence's floors and bits to those of the strict policy.
            allow_milan: This does the same, and keeps or adds Milan.
            tcb_floors: The firmware must also reach these levels, such as `Genoa:snp=30`. They
                lower no floor, and add no product or variant to those that the licence names.
        """
        if (nonces or add_seal is not None) and output is None:
            raise LicenseError(
                "New nonces and seals reach the customer only in a file.", "Add -o FILE."
            )
        changes_policy = image or rtmr0 or strict or allow_milan or tcb_floors
        if expires is None and add_tokens is None and output is None and not changes_policy:
            raise LicenseError(
                "Nothing to renew.",
                "Give --expires, --add-tokens, --image, --strict, --tcb-floor or -o.",
            )
        path = None if output is None else new_file(output, LicenseError)
        new_nonces = draw_nonces(nonces)
        with self._ledger.account(license_id) as account:
            seal_id = account.state().terms.seal_ids[0]
        seal = self._keyring.seal(seal_id)[0]
        added = None if add_seal is None else seal_in_use(self._keyring, add_seal)
        if added and added.package_id != seal.package_id:
            raise WrongPackageError(
                f"The licence is for {seal.name} {seal.version}, and {add_seal} is another "
                f"package: {added.name} {added.version}.",
                "Use `semiopen license issue --like`.",
            )
        hardware = HardwareOptions(
            images=images_for(seal, add_seal, image),
            rtmr0s=one_or_more(rtmr0),
            strict=strict or None,
            allow_milan=allow_milan,
        )
        root, _ = self._keyring.signing_root(seal.root)
        holder = self._keyring.holder(license_id)
        added_id = added.seal_id if added else None
        renewal = Renewal(expires, add_tokens, added_id, hardware, tcb_floors)
        with self._ledger.transaction() as books:
            account = books.account(license_id)
            if (state := account.state()).revoked_at is not None:
                raise LicenseError(f"Licence {license_id} is revoked.", "Issue a new one.")
            terms = renewal.terms(state.terms, books.revision_to_pin, int(time.time()))
            state = publish(account, terms, root, holder, new_nonces, path)
        if changes_policy:
            warn_of_weak_policy(terms)
        if add_tokens is not None:
            warn_past_audit(
                self._keyring.catalog(), seal, self.licenses(), self._ledger.attack_results()
            )
        return state

    def revoke(self, license_id: str) -> LicenseState:
        """Refuse every later request under the licence with this id, and return the licence.

        A running enclave stops when its lease ends. If the licence has moved to a broker, this
        raises `LicenseError`, since it works there until the next export or a revocation there.
        """
        with self._ledger.account(license_id) as account:
            if account.state().revoked_at is None:
                account.revoke(int(time.time()))
            state = account.state()
        if state.moved_at is not None:
            raise LicenseError(
                f"Licence {license_id} still works: it has moved to a broker's ledger.",
                "Run this command there. The next export will carry the revocation too.",
            )
        return state

    def retire(self, seal: StrPath) -> str:
        """Stop releasing a seal's key, for good, and return the seal's id.

        `seal` is that id, or the package's folder. A running enclave stops when its lease ends.
        """
        records = seals_named(self._keyring, seal)
        if str(seal).strip().lower() == records[0].package_id:
            raise LicenseError(f"{seal} is a package's id.", "Give the seal's, or its folder.")
        self._keyring.retire(records[0].seal_id)
        warn_of_stranded(self._keyring.catalog(), records[0], self.licenses())
        return records[0].seal_id

    def licenses(self) -> list[LicenseState]:
        """Return every licence in this home's ledger, oldest first."""
        with self._ledger.transaction() as books:
            return books.licenses()

    def grants(self, license_id: str | None = None) -> list[GrantRecord]:
        """Return the leases that this ledger has granted, to one licence or all, oldest first."""
        with self._ledger.transaction() as books:
            return books.grants(license_id)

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
        self, package: StrPath, output: StrPath, *, export_passphrase_file: StrPath | None = None
    ) -> int:
        """Write a package's keys and licences for a broker, and return the number of licences.

        This home then grants those licences no more. The root's private key stays here.

        Args:
            package: This is the package's folder, its id, or a seal's id.
            output: The export is written to this new file. Import it on one broker only.
            export_passphrase_file: The passphrase in this file encrypts the exported keys. Without
                one, whoever reads the export can open the package.
        """
        package_id = seals_named(self._keyring, package)[0].package_id
        return transfer.export_package(
            self._home, package_id, user_path(output), export_passphrase_file
        )

    def import_keys(
        self, file: StrPath, *, export_passphrase_file: StrPath | None = None, reopen: bool = False
    ) -> int:
        """Merge an export into a broker's home, and return the number of licences taken.

        A broker that is running in this home uses it at once.

        Args:
            file: `export_keys` wrote this file.
            export_passphrase_file: This file holds the export's passphrase, if it has one.
            reopen: This also takes licences that an earlier export moved to another ledger. Use it
                only if that ledger is lost, since its usage and revocations are unknown here.
        """
        return transfer.import_package(self._home, user_path(file), export_passphrase_file, reopen)


def _license_to_carry(books: Books, like: StrPath) -> LicenseState:
    """From the ledger, since a file knows nothing of later renewals or a revocation."""
    license_id = read_license(like).terms.license_id if user_path(like).is_file() else str(like)
    state = books.account(license_id).state()
    if state.revoked_at is not None:
        raise LicenseError(f"Licence {license_id} is revoked.", "Give the terms in full.")
    return state
