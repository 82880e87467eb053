"""`Licensing.renew`: a licence's next revision, from the vendor's options to the ledger."""

import contextlib
import datetime
import time
from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.errors import LicenseError, WrongPackageError
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.license import License, Terms
from semiopen.formats.signing import Envelope
from semiopen.vendor_sdk.evidence.policy_input import HardwareOptions
from semiopen.vendor_sdk.home.copies import warn_of_other_copies
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.naming import license_named
from semiopen.vendor_sdk.keys.lookup import seal_in_use
from semiopen.vendor_sdk.ledger.books import Books
from semiopen.vendor_sdk.ledger.records import LicenseState
from semiopen.vendor_sdk.licensing.broker_input import BrokerOptions
from semiopen.vendor_sdk.licensing.cautions import (
    warn_of_repeat,
    warn_of_short_certificates,
    warn_of_slow_leases,
    warn_of_weak_policy,
    warn_past_audit,
)
from semiopen.vendor_sdk.licensing.drafts import LeaseOptions
from semiopen.vendor_sdk.licensing.image_fit import images_for
from semiopen.vendor_sdk.licensing.license_files import (
    draw_nonces,
    holds_terms,
    writable_file,
    write_license,
)
from semiopen.vendor_sdk.licensing.renewals import Renewal
from semiopen.vendor_sdk.licensing.term_input import When, one_or_more


@dataclass(frozen=True)
class _Plan:
    old: Terms
    terms: Terms
    repeats: Terms | None = None  # The revision that an earlier try of this renewal made.
    envelope: Envelope | None = None  # If the terms stay as they are, and so are signed already.


class Renewing:
    _home: Home
    # The ids and revisions of this object's renewals, but for those whose calls failed.
    _renewed: set[tuple[str, int]]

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
        tokens: int | str | None = None,
        broker: str | Sequence[str] | None = None,
        broker_certificate: StrPath | Sequence[StrPath] | None = None,
        lease_time: str | datetime.timedelta | None = None,
        lease_tokens: int | str | None = None,
        again: bool = False,
    ) -> LicenseState:
        """Extend, top up or move a licence, and return it. The customer's file stays good.

        A renewal by a span is safe to retry. If the licence was given the same span and tokens
        within the last hour, and within half of that span, they are not added again. The call then
        warns, and does the rest. A call that has returned is never taken for a failed try by the
        same object. Without a span, `add_tokens` always adds, whereas `tokens` is safe to retry.

        Args:
            license_id: This is the licence's id, or the start of it, or the name of a customer who
                has only one licence that is not revoked.
            output: A fresh file for the customer is written here. `add_seal`, `nonces`, `broker`
                and `broker_certificate` need one.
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
            tokens: The whole allowance rises to this many tokens, or becomes `unlimited`.
            broker: This URL, or these, replace all the licence's brokers. One that it already
                names keeps its certificate.
            broker_certificate: This PEM file, or one for each broker, replaces the certificates
                that the licence pins. `none` pins none.
            lease_time: Later leases last this long.
            lease_tokens: Later leases hold at most this many tokens.
            again: The span and tokens are added even if this looks like a retry.
        """
        brokers = BrokerOptions.read(broker, broker_certificate)
        if (nonces or add_seal is not None or brokers) and output is None:
            raise LicenseError(
                "New nonces, seals and brokers reach the customer only in a file.", "Add -o FILE."
            )
        if tokens is not None and add_tokens is not None:
            raise LicenseError("Give --tokens or --add-tokens, but not both.")
        changes_policy = image or rtmr0 or strict or allow_milan or tcb_floors
        others = (expires, tokens, add_tokens, lease_time, lease_tokens, output)
        if not changes_policy and all(each is None for each in others):
            raise LicenseError(
                "Nothing to renew.",
                "Give --expires, --add-tokens, --image, --strict, --tcb-floor or -o.",
            )
        new_nonces = draw_nonces(nonces)
        with self._home.ledger.reading() as books:
            old = license_named(books, license_id).terms
        seal = self._home.keyring.seal(old.seal_ids[0])[0]
        added = None if add_seal is None else seal_in_use(self._home.keyring, add_seal)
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
        renewal = Renewal(
            expires=expires,
            tokens=tokens,
            added_tokens=add_tokens,
            added_seal_id=added.seal_id if added else None,
            hardware=hardware,
            higher_floors=tcb_floors,
            brokers=brokers,
            lease=LeaseOptions(lease_time, lease_tokens),
        )
        state = self._carry_out(renewal, old.license_id, seal.root, new_nonces, output, again)
        terms = state.terms
        if changes_policy:
            warn_of_weak_policy(terms)
        if terms.tokens > old.tokens:
            warn_past_audit(self._home, seal)
        if added:
            warn_of_other_copies(self._home, terms.customer, added.seal_id)
        warn_of_short_certificates(terms)
        if terms.broker and not old.broker and lease_time is None:
            warn_of_slow_leases(terms)
        return state

    def _carry_out(
        self,
        renewal: Renewal,
        license_id: str,
        root_name: str,
        new_nonces: list[str],
        output: StrPath | None,
        again: bool,
    ) -> LicenseState:
        root, _ = self._home.keyring.signing_root(root_name)
        holder = self._home.keyring.holder(license_id)
        # A signer may wait for a PIN, so no lock is held meanwhile. If another renewal gets in
        # first, this one starts again from its terms.
        while True:
            with self._home.ledger.reading() as books:
                plan = self._plan(books, renewal, license_id, root_name, again)
            terms, path = plan.terms, None
            is_delivered = (
                plan.envelope and not new_nonces and output and holds_terms(output, terms)
            )
            if output is not None and not is_delivered:
                path = writable_file(output)
            envelope = plan.envelope or root.sign(terms)
            with contextlib.ExitStack() as on_failure:
                with self._home.ledger.account(license_id) as account:
                    if _renewable(account.state(), root_name).terms != plan.old:
                        continue
                    account.add_revision(terms, envelope)
                    account.add_nonces(new_nonces)
                    state, unused = account.state(), account.nonces(is_used=False)
                    # Before the commit, when another thread could see it.
                    self._renewed.add(made := (license_id, (plan.repeats or terms).revision))
                    on_failure.callback(self._renewed.discard, made)
                if path is not None:
                    write_license(path, License(root.public, terms, envelope, holder, unused))
                on_failure.pop_all()
            if plan.repeats:
                warn_of_repeat(plan.repeats)
            return state

    def _plan(
        self, books: Books, renewal: Renewal, license_id: str, root_name: str, again: bool
    ) -> _Plan:
        account, now = books.account(license_id), int(time.time())
        old, revisions = _renewable(account.state(), root_name).terms, account.revisions()
        earlier = [] if again else renewal.made_lately([terms for _, terms in revisions], now)
        tries = [each for each in earlier if (license_id, each.revision) not in self._renewed]
        if not tries:
            return _Plan(old, renewal.terms(old, books.revision_to_pin, now))
        terms = renewal.without_additions().terms(old, books.revision_to_pin, now)
        if terms.model_copy(update={"revision": old.revision, "issued_at": old.issued_at}) != old:
            return _Plan(old, terms, repeats=tries[-1])
        envelope = next(envelope for envelope, each in revisions if each == old)
        return _Plan(old, old, repeats=tries[-1], envelope=envelope)


def _renewable(state: LicenseState, root_name: str) -> LicenseState:
    state.require_signed_by(root_name)
    if state.revoked_at is not None:
        raise LicenseError(f"Licence {state.terms.license_id} is revoked.", "Issue a new one.")
    return state
