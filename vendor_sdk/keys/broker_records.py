"""What the key store holds of the keys by which a builder knows its brokers."""

from pydantic import Field

from semiopen.formats.documents import Base64, Count, RandomId, Record, Sha256
from semiopen.formats.licensing.license import Broker


class BrokerPin(Record):
    """Where a builder reaches a broker, and what it expects to find there."""

    address: Broker
    aliases: list[str] = Field(default_factory=list)  # Other URLs by which licences name it.
    ledger: RandomId


class BrokerKeyRecord(Record):
    """A broker lists its own key by fingerprint, and has the secret. A builder lists pins.

    A pin is listed by a random name, and is changed by retiring it and adding another.
    """

    fingerprint: Sha256
    root_key: Base64  # The one root that may administer the broker through this key.
    created: Count
    pin: BrokerPin | None = None
