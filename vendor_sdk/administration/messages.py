"""What a builder and a broker say in a sync. docs/spec/administration.md specifies it."""

import enum
import hashlib
from typing import Annotated, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import Field

from semiopen.formats.documents import Base64, Count, Document, RandomId, Record, Sha256
from semiopen.formats.errors import FormatError, IntegrityError
from semiopen.formats.licensing.key_release import KEY_WRAPPING
from semiopen.formats.wire.problems import Problem
from semiopen.vendor_sdk.administration.merging import AccountCopy
from semiopen.vendor_sdk.keys.records import StoreContents
from semiopen.vendor_sdk.ledger.records import LicenseState

HELLO_ROUTE, ORDER_ROUTE = "/v1/administration/hello", "/v1/administration/order"
ORDER_HEADER = "Semiopen-Order"

MAX_OPENING_BYTES = 4 << 10  # For all that is read before its sender is known.
MAX_TASK_BYTES = 256 << 20
BATCH_BYTES = 512 << 10  # Under the 1 MiB that reverse proxies commonly allow.
ORDER_SECONDS = 300

_HpkeKey = Annotated[Base64, Field(min_length=32, max_length=32)]


class Greeting(Document):
    FORMAT = "semiopen.admin-greeting"

    broker: Sha256
    nonce: RandomId


class Introduction(Document):
    """Signed by the broker's key: encrypt the next order to this key, and date it so."""

    FORMAT = "semiopen.admin-introduction"

    nonce: RandomId
    key: Base64
    root: Sha256
    hpke_key: _HpkeKey
    time: Count


class Order(Document):
    """Signed by the root: this broker may carry out, once, the task with this digest."""

    FORMAT = "semiopen.admin-order"

    broker: Sha256
    ledger: RandomId | None  # None only in a survey, which learns it.
    hpke_key: _HpkeKey
    time: Count
    task_sha256: Sha256  # Of the ciphertext, so that nothing else is ever decrypted.
    task_bytes: Annotated[int, Field(ge=0, le=MAX_TASK_BYTES)]
    reply_key: _HpkeKey


class Fetch(Record):
    license_id: RandomId
    usage_since: Count
    wants_terms: bool


class Fetched(Record):
    account: AccountCopy
    spent: Count  # In the licence's whole life, so that the builder can tell if it lacks any.


class Task(Document):
    """Its parts are carried out in this order."""

    FORMAT = "semiopen.admin-task"
    VERSION = 2  # Key store records of that version may be inside.

    keys: StoreContents | None = None
    accounts: list[AccountCopy] = Field(default_factory=list)
    fetches: list[Fetch] = Field(default_factory=list)
    marker: RandomId | None = None
    wants_survey: bool = False


class Holding(Record):
    """A licence that is open in the broker's ledger."""

    terms_sha256: Sha256
    is_revoked: bool

    @classmethod
    def of(cls, state: LicenseState) -> Self:
        digest = hashlib.sha256(state.terms.to_bytes()).hexdigest()
        return cls(terms_sha256=digest, is_revoked=state.revoked_at is not None)


class Survey(Record):
    """What a broker has of one root's."""

    ledger: RandomId
    marker: RandomId | None
    keys: list[RandomId | Sha256]
    retired: list[RandomId | Sha256]
    licenses: dict[RandomId, Holding]


class Reply(Document):
    """Signed by the broker's key."""

    FORMAT = "semiopen.admin-reply"
    VERSION = 2  # Ledger records of that version may be inside.

    order_sha256: Sha256
    problem: Problem | None = None
    fetched: list[Fetched] = Field(default_factory=list)  # For as many of the fetches as fit.
    survey: Survey | None = None


class Part(enum.Enum):
    """HPKE's `info` for each thing that is encrypted, so that none can pass for another."""

    ORDER = b"semiopen.admin.order.v1"
    TASK = b"semiopen.admin.task.v1"
    REPLY = b"semiopen.admin.reply.v1"

    def encrypt(self, record: Record, recipient: bytes) -> bytes:
        try:
            key = X25519PublicKey.from_public_bytes(recipient)
            return KEY_WRAPPING.encrypt(record.to_bytes(), key, self.value)
        except ValueError:
            raise FormatError("The peer's key is not a usable X25519 key.") from None

    def decrypt(self, ciphertext: bytes, key: X25519PrivateKey) -> bytes:
        try:
            return KEY_WRAPPING.decrypt(ciphertext, key, self.value)
        except (InvalidTag, ValueError):
            raise IntegrityError(f"The {self.name.lower()} cannot be decrypted.") from None
