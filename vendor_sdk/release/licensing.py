"""`Licensing`: all that a vendor does with licences, on one home's key store and ledger."""

import datetime
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import sqlalchemy as sql

from semiopen.formats.errors import LicenseError, WrongPackageError
from semiopen.formats.files import (
    StrPath,
    new_file,
    read_capped,
    read_carried,
    user_path,
    write_private,
)
from semiopen.formats.license import MAX_NONCES, LicenseFile, Terms, read_license
from semiopen.formats.release import (
    MAX_MESSAGE_BYTES,
    Check,
    Lease,
    RefusalError,
    Request,
    Statement,
)
from semiopen.formats.signing import PublicKey, SigningKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.lookup import seal_in_use, seals_named
from semiopen.vendor_sdk.release import accounts, transfer
from semiopen.vendor_sdk.release.accounts import LicenseState
from semiopen.vendor_sdk.release.drafts import Draft, HardwareOptions, checked_terms
from semiopen.vendor_sdk.release.exposure import (
    warn_of_stranded,
    warn_of_unseen_revocation,
    warn_past_audit,
)
from semiopen.vendor_sdk.release.granter import Granter
from semiopen.vendor_sdk.release.history import revision_to_pin
from semiopen.vendor_sdk.release.ledger import Ledger, enclaves, grants
from semiopen.vendor_sdk.release.terms import When, parse_count, parse_expiry


@dataclass(frozen=True)
class GrantRecord:
    license_id: str
    enclave: str  # The fingerprint of a key that the enclave made when it started.
    lease: int
    tokens: int
    seconds: int
    issued_at: int
    tee: str
    measurement: str | None
    chip_id: str | None
    returned: int | None  # On an enclave's last lease, once its statement has come.


class Licensing:
    """docs/licensing.md describes each method's options."""

    def __init__(
        self, home: StrPath | None = None, *, passphrase_file: StrPath | None = None
    ) -> None:
        self._keyring = Keyring(home, passphrase_file=passphrase_file)
        self._ledger = Ledger(self._keyring.home)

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
        measurements: Sequence[str] = (),
        chip_ids: Sequence[str] = (),
        tcb_floors: Sequence[str] = (),
        machines: Sequence[StrPath] = (),
        vmpl: int | None = None,
        tdx_statuses: Sequence[str] = (),
        disclose_weights: bool = False,
    ) -> LicenseState:
        """Write a new licence file for a package, given as its folder, its id or a seal's id.

        `like`, a licence's id or file, gives every term that is left out. With none, `customer`,
        `expires`, `tokens` and `tee` are required.
        """
        seal, holder = seal_in_use(self._keyring, package), SigningKey.generate()
        draft = Draft(
            customer=customer,
            expires=expires,
            tokens=tokens,
            tees=[tee] if isinstance(tee, str) else list(dict.fromkeys(tee)),
            broker=broker,
            broker_certificate=broker_certificate,
            lease_time=lease_time,
            lease_tokens=lease_tokens,
            hardware=HardwareOptions(
                measurements, chip_ids, tcb_floors, machines, vmpl, tdx_statuses
            ),
            disclose_weights=disclose_weights,
        )
        with self._ledger.transaction() as database:
            old = None if like is None else _license_to_carry(database, like)
            revision = revision_to_pin(database, seal.seal_id)
        terms = draft.terms(
            seal, holder.public, old.terms if old else None, revision, int(time.time())
        )
        if nonces is None:
            nonces = 0 if terms.broker else 100
        if not (terms.broker or nonces):
            raise LicenseError("With neither a broker nor nonces, no request could be made.")
        path = new_file(output, LicenseError)
        new_nonces = _draw_nonces(nonces)
        root, _ = self._keyring.signing_root(seal.root)
        self._keyring.add_holder(terms.license_id, seal.package_id, holder)
        with self._ledger.transaction() as database:
            accounts.open_account(database, terms)
            state = _publish(database, terms, root, holder, new_nonces, path)
        warn_past_audit(self._keyring.catalog(), seal, self.licenses())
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
    ) -> LicenseState:
        """Extend or top up a licence. The customer's file stays good; `output` is a fresh one.

        A span in `expires` is added to the present expiry, or to now if that has passed.
        `add_seal`, a rekeyed package's folder or seal id, then shares the licence's allowance.
        """
        if (nonces or add_seal is not None) and output is None:
            raise LicenseError(
                "New nonces and seals reach the customer only in a file.", "Add -o FILE."
            )
        if expires is None and add_tokens is None and output is None:
            raise LicenseError("Nothing to renew.", "Give --expires, --add-tokens or -o.")
        path = None if output is None else new_file(output, LicenseError)
        new_nonces = _draw_nonces(nonces)
        with self._ledger.transaction() as database:
            seal_id = accounts.require_license(database, license_id).terms.seal_ids[0]
        seal = self._keyring.seal(seal_id)[0]
        added = None if add_seal is None else seal_in_use(self._keyring, add_seal)
        if added and added.package_id != seal.package_id:
            raise WrongPackageError(
                f"The licence is for {seal.name} {seal.version}, and {add_seal} is another "
                f"package: {added.name} {added.version}.",
                "Use `semiopen license issue --like`.",
            )
        root, _ = self._keyring.signing_root(seal.root)
        holder = self._keyring.holder(license_id)
        with self._ledger.transaction() as database:
            state = accounts.require_license(database, license_id)
            if state.revoked_at is not None:
                raise LicenseError(f"Licence {license_id} is revoked.", "Issue a new one.")
            old, now = state.terms, int(time.time())
            # The latest applies, so a clock that has gone back must not date it earlier.
            issued_at = max(now, old.issued_at)
            fields = {**dict(old), "revision": old.revision + 1, "issued_at": issued_at}
            if added and added.seal_id not in old.seal_ids:
                fields["seal_ids"] = [*old.seal_ids, added.seal_id]
            fields["hub_revision"] = revision_to_pin(database, fields["seal_ids"][-1])
            if add_tokens is not None:
                fields["tokens"] += parse_count(add_tokens, "The top-up")
            if expires is not None:
                fields["expires"] = parse_expiry(expires, max(now, old.expires))
                if fields["expires"] < old.expires:
                    raise LicenseError("A renewal cannot shorten a licence.", "Revoke it instead.")
            state = _publish(database, checked_terms(fields), root, holder, new_nonces, path)
        if add_tokens is not None:
            warn_past_audit(self._keyring.catalog(), seal, self.licenses())
        return state

    def revoke(self, license_id: str) -> LicenseState:
        """Refuse every later request. A running enclave stops when its lease ends."""
        with self._ledger.transaction() as database:
            state = accounts.require_license(database, license_id)
            if state.revoked_at is None:
                accounts.update_account(database, license_id, revoked_at=int(time.time()))
            state = accounts.require_license(database, license_id)
        if state.moved_at is not None:
            raise LicenseError(
                f"Licence {license_id} still works: it has moved to a broker's ledger.",
                "Run this command there. The next export will carry the revocation too.",
            )
        return state

    def retire(self, seal: StrPath) -> str:
        """Release a seal's key no more, for good. Takes its package's folder or its id.

        Returns the seal's id. A running enclave stops when its lease ends.
        """
        records = seals_named(self._keyring, seal)
        if str(seal).strip().lower() == records[0].package_id:
            raise LicenseError(f"{seal} is a package's id.", "Give the seal's, or its folder.")
        self._keyring.retire(records[0].seal_id)
        warn_of_stranded(self._keyring.catalog(), records[0], self.licenses())
        return records[0].seal_id

    def licenses(self) -> list[LicenseState]:
        with self._ledger.transaction() as database:
            return accounts.all_licenses(database)

    def grants(self, license_id: str | None = None) -> list[GrantRecord]:
        """The log, oldest first."""
        names = [name for name in GrantRecord.__dataclass_fields__ if name != "returned"]
        returned = sql.case((grants.c.lease == enclaves.c.leases, enclaves.c.returned))
        same = sql.and_(*(grants.c[name] == enclaves.c[name] for name in ("license_id", "enclave")))
        query = sql.select(*(grants.c[name] for name in names), returned.label("returned")).join(
            enclaves, same
        )
        with self._ledger.transaction() as database:
            if license_id is not None:
                accounts.require_license(database, license_id)
                query = query.where(grants.c.license_id == license_id)
            return [
                GrantRecord(**row._asdict())
                for row in database.execute(query.order_by(grants.c.id))
            ]

    def grant(self, request: StrPath, output: StrPath, *, download: bool = True) -> Lease:
        """Answer a request file from an air gap, or raise RefusalError."""
        parsed = Request.parse(
            read_carried(request, MAX_MESSAGE_BYTES, "The request"), str(request)
        )
        path = user_path(output)
        if not path.parent.is_dir() or (path.exists() and not _is_answer(path)):
            raise LicenseError(f"{path} is another file, or has no folder.", "Choose a new name.")
        answer = self._granter(download).decide(parsed)
        # After any other refusal the request stays good, so the enclave need not hear of it.
        needs_new_nonce = any(failure.check == Check.NONCE for failure in answer.failures)
        if answer.granted or needs_new_nonce:
            write_private(path, answer.to_bytes(indent=1))
        if answer.granted is None:
            hint = f"Send {path} back, and the enclave will make a new request."
            raise RefusalError(answer.failures, hint if needs_new_nonce else None)
        root = PublicKey(self._keyring.catalog().roots[parsed.claims.root_fingerprint].public_key)
        return cast(Lease, answer.granted.open(root).lease)

    def settle(self, statement: StrPath) -> int:
        """Take a stopped enclave's statement file, and return the tokens that it gave back."""
        data = read_carried(statement, MAX_MESSAGE_BYTES, "The statement")
        return self._granter(download=False).settle(Statement.parse(data, str(statement)))

    def export_keys(
        self, package: StrPath, output: StrPath, *, export_passphrase_file: StrPath | None = None
    ) -> int:
        """Write a package's keys and licences for a broker, which becomes their one ledger."""
        package_id = seals_named(self._keyring, package)[0].package_id
        return transfer.export_package(
            self._keyring, self._ledger, package_id, user_path(output), export_passphrase_file
        )

    def import_keys(
        self, file: StrPath, *, export_passphrase_file: StrPath | None = None, reopen: bool = False
    ) -> int:
        """Merge an export in. A broker that is running in this home uses it at once.

        A licence that an earlier export moved is opened in a ledger that lacks it only with
        `reopen`, since its later usage and revocation are unknown here.
        """
        return transfer.import_package(
            self._keyring, self._ledger, user_path(file), export_passphrase_file, reopen
        )

    def _granter(self, download: bool) -> Granter:
        return Granter(self._keyring, self._ledger, download)


def _license_to_carry(database: sql.Connection, like: StrPath) -> LicenseState:
    """From the ledger, since a file knows nothing of later renewals or a revocation."""
    license_id = read_license(like).terms.license_id if user_path(like).is_file() else str(like)
    state = accounts.require_license(database, license_id)
    if state.revoked_at is not None:
        raise LicenseError(f"Licence {license_id} is revoked.", "Give the terms in full.")
    return state


def _draw_nonces(count: int) -> list[str]:
    if not 0 <= count <= MAX_NONCES:
        raise LicenseError(f"A licence may hold up to {MAX_NONCES:,} nonces.")
    return [secrets.token_hex(16) for _ in range(count)]


def _is_answer(path: Path) -> bool:
    return path.is_file() and b'"semiopen.answer"' in read_capped(path, MAX_MESSAGE_BYTES)[:64]


def _publish(
    database: sql.Connection,
    terms: Terms,
    root: SigningKey,
    holder: SigningKey,
    new_nonces: list[str],
    path: Path | None,
) -> LicenseState:
    envelope = root.sign(terms)
    accounts.add_revision(database, terms, envelope)
    accounts.add_nonces(database, terms.license_id, new_nonces)
    if path is not None:
        unused = accounts.nonces_of(database, terms.license_id, is_used=False)
        file = LicenseFile(
            root_key=root.public.der,
            terms=envelope,
            holder_private_key=holder.private_der(),
            nonces=unused[-MAX_NONCES:],
        )
        write_private(path, file.to_bytes(indent=1), replace=False)
    return accounts.require_license(database, terms.license_id)
