"""The broker's end of a sync. Its checks are numbered as in docs/spec/administration.md."""

import base64
import hashlib
import logging
import threading
import time
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from semiopen.formats.errors import (
    FormatError,
    IntegrityError,
    LicenseError,
    SemiOpenError,
    SignerError,
)
from semiopen.formats.signing import Envelope, PublicKey, SigningKey
from semiopen.formats.wire.problems import Problem
from semiopen.vendor_sdk.administration.broker_keys import find_broker_key
from semiopen.vendor_sdk.administration.merging import (
    AccountCopy,
    CheckedCopy,
    in_turns,
    merge_keys,
    names_of,
)
from semiopen.vendor_sdk.administration.messages import (
    BATCH_BYTES,
    MAX_OPENING_BYTES,
    ORDER_SECONDS,
    Fetch,
    Fetched,
    Greeting,
    Holding,
    Introduction,
    Order,
    Part,
    Reply,
    Survey,
    Task,
)
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.ledger.books import Books

_log = logging.getLogger("semiopen.broker")


@dataclass(frozen=True)
class Admitted:
    order: Order
    sha256: str
    key: SigningKey
    root: PublicKey


class Responder:
    """Safe across threads."""

    def __init__(self, home: Home) -> None:
        self._home = home
        # It is never stored, so neither a backup nor a later theft opens recorded traffic, and no
        # order outlives this process's memory of it.
        self._hpke_key = X25519PrivateKey.generate()
        self._hpke_public = self._hpke_key.public_key().public_bytes_raw()
        self._admitted: dict[str, int] = {}
        self._lock = threading.Lock()

    def introduce(self, data: bytes) -> Envelope:
        greeting = Greeting.parse(data, "The greeting")
        key, root = self._key_named(greeting.broker)
        return key.sign(
            Introduction(
                nonce=greeting.nonce,
                key=key.public.der,
                root=root.fingerprint,
                hpke_key=self._hpke_public,
                time=int(time.time()),
            )
        )

    def admit(self, header: str) -> Admitted:
        # 1.
        try:
            ciphertext = base64.b64decode(header, validate=True)
        except ValueError:
            ciphertext = b""
        if not ciphertext or len(header) > MAX_OPENING_BYTES:
            raise FormatError("The request carries no order.")
        signed = Envelope.parse(Part.ORDER.decrypt(ciphertext, self._hpke_key), "The order")
        # 2.
        key, root = self._key_named(Order.parse(signed.unverified_payload, "The order").broker)
        order = root.open(signed, Order, "The order")
        # 3.
        digest, now = hashlib.sha256(signed.unverified_payload).hexdigest(), time.time()
        with self._lock:
            self._admitted = {d: t for d, t in self._admitted.items() if now - t <= ORDER_SECONDS}
            is_fresh = (
                order.hpke_key == self._hpke_public and abs(now - order.time) <= ORDER_SECONDS
            )
            if not is_fresh or digest in self._admitted:
                raise SignerError("The order is stale, or has been seen before.", "Sync again.")
            self._admitted[digest] = order.time
        return Admitted(order, digest, key, root)

    def carry_out(self, admitted: Admitted, body: bytes) -> bytes:
        """Returns the encrypted reply. It goes to the root's holder, so it may name any cause."""
        order = admitted.order
        # 4.
        if hashlib.sha256(body).hexdigest() != order.task_sha256:
            raise IntegrityError("The task is not the one that the order names.")
        try:
            task = Task.parse(Part.TASK.decrypt(body, self._hpke_key), "The task")
            reply = self._do(admitted, task)
        except (SemiOpenError, OSError) as error:
            _log.error("A sync failed: %s", error)
            cause = error if isinstance(error, SemiOpenError) else SemiOpenError(f"{error}.")
            reply = Reply(order_sha256=admitted.sha256, problem=Problem.from_error(cause))
        return Part.REPLY.encrypt(admitted.key.sign(reply), order.reply_key)

    def _key_named(self, fingerprint: str) -> tuple[SigningKey, PublicKey]:
        if (found := find_broker_key(self._home.keyring, fingerprint)) is None:
            raise SignerError(
                "It has no key with that fingerprint.",
                "Run `semiopen broker init` on the broker, and give its output as --fingerprint.",
            )
        return found

    def _do(self, admitted: Admitted, task: Task) -> Reply:
        ledger, root = self._home.ledger, admitted.root
        # 5.
        if admitted.order.ledger != ledger.id and task != Task(wants_survey=True):
            raise LicenseError("The order is for another ledger than this broker's.")
        # 6.
        copies = [CheckedCopy.check(copy, root) for copy in task.accounts]
        if task.keys is not None:
            merge_keys(self._home, root, task.keys)
            _log.info(
                "Took %d keys and %d retirements from the builder.",
                len(task.keys.secrets),
                len(task.keys.catalog.retired),
            )
        if in_turns(ledger, copies, _take):
            _log.info("Took %d licences from the builder.", len(copies))
        if task.marker is not None:
            with ledger.transaction() as books:
                books.set_marker(root.fingerprint, task.marker)
        return Reply(
            order_sha256=admitted.sha256,
            fetched=self._fetch(task.fetches, root),
            survey=self._survey(root) if task.wants_survey else None,
        )

    def _fetch(self, fetches: list[Fetch], root: PublicKey) -> list[Fetched]:
        fetched, size = [], 0
        with self._home.ledger.reading() as books:
            for fetch in fetches:
                account = books.account(license_id := fetch.license_id)
                (state := account.state()).require_signed_by(root.fingerprint)
                usage = account.usage_since(fetch.usage_since)
                copy = AccountCopy(license_id=license_id, revoked_at=state.revoked_at, usage=usage)
                if fetch.wants_terms:
                    copy = AccountCopy.of(license_id, account.exported(), usage)
                fetched.append(Fetched(account=copy, spent=state.spent))
                if (size := size + len(copy.to_bytes())) > BATCH_BYTES:
                    break
        return fetched

    def _survey(self, root: PublicKey) -> Survey:
        catalog, ledger = self._home.keyring.read().catalog, self._home.ledger
        with ledger.reading() as books:
            states, marker = books.licenses(), books.marker(root.fingerprint)
        return Survey(
            ledger=ledger.id,
            marker=marker,
            keys=sorted(names_of(catalog, root.fingerprint)),
            retired=sorted(catalog.retired),
            licenses={
                state.terms.license_id: Holding.of(state)
                for state in states
                if state.signed_by == root.fingerprint and state.moved_at is None
            },
        )


def _take(books: Books, checked: CheckedCopy) -> None:
    account = books.account(checked.copy.license_id)
    checked.merge_into(account)
    if account.state().moved_at is not None:
        raise LicenseError(
            f"Licence {account.license_id} has moved out of this ledger, which is a builder's.",
            "Give the broker a ledger of its own, or this builder's.",
        )
