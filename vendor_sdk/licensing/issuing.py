"""`Licensing.issue`: a new licence."""

import datetime
import time
from collections.abc import Sequence

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions
from semiopen.vendor_sdk.home.copies import warn_of_other_copies
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.naming import license_named
from semiopen.vendor_sdk.keys.lookup import seal_in_use
from semiopen.vendor_sdk.keys.records import Role
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import LicenseState
from semiopen.vendor_sdk.licensing.broker_input import BrokerOptions
from semiopen.vendor_sdk.licensing.cautions import (
    warn_of_short_certificates,
    warn_of_unseen_revocation,
    warn_of_weak_policy,
    warn_past_audit,
)
from semiopen.vendor_sdk.licensing.drafts import Draft, LeaseOptions
from semiopen.vendor_sdk.licensing.image_fit import images_for
from semiopen.vendor_sdk.licensing.license_files import draw_nonces, writable_file, write_license
from semiopen.vendor_sdk.licensing.term_input import When, one_or_more


class Issuing:
    _home: Home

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
        broker: str | Sequence[str] | None = None,
        broker_certificate: StrPath | Sequence[StrPath] | None = None,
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
            like: This licence, given as its file, id or customer, fills every term that is left
                out, except `nonces` and `disclose_weights`.
            customer: This is your name for the customer, who can read it.
            expires: The licence ends on this day (`2030-12-31`), at this moment, or after this span
                (`90d`).
            tokens: This is the whole allowance, such as `500M`. If it is `unlimited`, use is
                metered and never runs out.
            tee: Enclaves may run on these kinds of trusted hardware: `sev-snp`, `tdx` or both. The
                kind `simulated` must stand alone. With `image`, the default is the kinds of the
                machines and chips. With none of those it is `sev-snp`, and `tdx` too with `rtmr0`.
            broker: Enclaves ask for leases at this URL, or at any of these, whose brokers must
                share a ledger. With none, they ask by file.
            broker_certificate: This PEM file holds the brokers' TLS certificate or private CA. Or
                give a file for each broker, with `none` for one that a public authority signed.
            nonces: The file allows this many requests by file. The default is 100 with no broker,
                and otherwise none.
            lease_time: One lease lasts this long. The default is `1h`, or `30d` with no broker.
            lease_tokens: One lease holds at most this many tokens. The default is a tenth of the
                allowance, up to 1M, or up to 100M with no broker.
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
        seal, holder = seal_in_use(self._home.keyring, package), SigningKey.generate()
        images = images_for(seal, package, image)
        draft = Draft(
            customer=customer,
            expires=expires,
            tokens=tokens,
            tees=one_or_more(tee),
            brokers=BrokerOptions.read(broker, broker_certificate),
            lease=LeaseOptions(lease_time, lease_tokens),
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
        with self._home.ledger.reading() as books:
            old = None if like is None else _license_to_carry(books, like)
            revision = books.revision_to_pin(seal.seal_id)
        if old:  # An earlier package may have had another root of this builder's.
            own = [n for n, role in self._home.keyring.roles().items() if role is Role.BUILDER]
            old.require_signed_by(next((n for n in own if n == old.signed_by), seal.root))
        terms = draft.terms(
            seal, holder.public, old.terms if old else None, revision, int(time.time())
        )
        if nonces is None:
            nonces = 0 if terms.broker else 100
        if not (terms.broker or nonces):
            raise LicenseError("With neither a broker nor nonces, no request could be made.")
        path = writable_file(output)
        new_nonces = draw_nonces(nonces)
        warn_of_weak_policy(terms)
        warn_of_short_certificates(terms)
        root, _ = self._home.keyring.signing_root(seal.root)
        envelope = root.sign(terms)
        self._home.note_roles()
        self._home.keyring.add_holder(terms.license_id, seal.package_id, holder)
        with self._home.ledger.account(terms.license_id) as account:
            account.open(terms.package_id)
            account.add_revision(terms, envelope)
            account.add_nonces(new_nonces)
            state = account.state()
        write_license(path, License(root.public, terms, envelope, holder, new_nonces))
        warn_past_audit(self._home, seal)
        warn_of_other_copies(self._home, terms.customer, seal.seal_id)
        if old:
            warn_of_unseen_revocation(old)
        return state


def _license_to_carry(books: Books, like: StrPath) -> LicenseState:
    """From the ledger, since a file knows nothing of later renewals or a revocation."""
    name = read_license(like).terms.license_id if user_path(like).is_file() else str(like)
    state = license_named(books, name)
    if state.revoked_at is not None:
        raise LicenseError(
            f"Licence {state.terms.license_id} is revoked.", "Give the terms in full."
        )
    return state
