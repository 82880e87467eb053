"""The brokers that a builder knows.

They are in the key store, so that a backup holds them and its passphrase guards them: whoever could
add one would be sent content keys.
"""

import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from semiopen.formats.errors import FormatError, LicenseError
from semiopen.formats.licensing.license import Broker, Terms
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.connection_file import join_address
from semiopen.vendor_sdk.keys.broker_records import BrokerKeyRecord, BrokerPin
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import Catalog, StoreContents

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class KnownBroker:
    """This is a broker that the builder has pinned.

    Attributes:
        url: The builder reaches it here.
        fingerprint: This is the fingerprint of the broker's own key.
        root: This is the fingerprint of the root that it obeys.
        ledger: This is the id of its ledger. Brokers that share a ledger have the same one.
        aliases: Licences may also name it by these URLs.
        certificate: Its TLS certificate must be this one, or signed by it, if this is not None.
    """

    url: str
    fingerprint: str
    root: str
    ledger: str
    aliases: tuple[str, ...]
    certificate: str | None

    def is_named_by(self, terms: Terms) -> bool:
        """Tell whether a licence's terms send enclaves to this broker."""
        return any(_plain(each.url) in (self.url, *self.aliases) for each in terms.brokers)


def known_brokers(catalog: Catalog) -> list[KnownBroker]:
    return sorted(_by_name(catalog).values(), key=lambda broker: (broker.url, broker.root))


def former_ledgers(catalog: Catalog, broker: KnownBroker) -> set[str]:
    """The ledgers that were known at this broker's URL, and so may have licences that are its own.

    An earlier pin counts, since the sync that replaced it may have left licences out.
    """
    in_use = {each.ledger for each in known_brokers(catalog)}
    return {
        each.ledger
        for name, each in _ever_pinned(catalog).items()
        if (each.url, each.root) == (broker.url, broker.root)
        and (name not in catalog.retired or each.ledger not in in_use)
    }


def pin(keyring: Keyring, broker: KnownBroker, *, may_be_new: bool) -> None:
    """It takes the place of any other broker with that URL and root."""
    with keyring.changing() as change:
        catalog, now = change.contents.catalog, int(time.time())
        if not may_be_new:
            _require_in(catalog, broker)
        rivals = {
            name: other
            for name, other in _by_name(catalog).items()
            if (other.url, other.root) == (broker.url, broker.root)
        }
        if list(rivals.values()) == [broker]:
            return
        record = BrokerKeyRecord(
            fingerprint=broker.fingerprint,
            root_key=catalog.roots[broker.root].public_key,
            created=now,
            pin=BrokerPin(
                address=Broker(url=broker.url, certificate=broker.certificate),
                aliases=list(broker.aliases),
                ledger=broker.ledger,
            ),
        )
        added = Catalog(
            broker_keys={secrets.token_hex(32): record}, retired=dict.fromkeys(rivals, now)
        )
        change.contents = change.contents.merged(StoreContents(catalog=added))


def require_pinned(keyring: Keyring, broker: KnownBroker) -> None:
    """`forget` waits for no sync, so one that is under way must keep looking."""
    with keyring.changing() as change:
        _require_in(change.contents.catalog, broker)


def _require_in(catalog: Catalog, broker: KnownBroker) -> None:
    pinned = {(each.url, each.root, each.fingerprint) for each in _by_name(catalog).values()}
    if (broker.url, broker.root, broker.fingerprint) not in pinned:
        raise LicenseError(f"The broker at {broker.url} was forgotten during this sync.")


def forget(keyring: Keyring, url: str) -> list[KnownBroker]:
    url = checked_url(url)
    found = {name: each for name, each in _by_name(keyring.catalog()).items() if each.url == url}
    if not found:
        raise LicenseError(f"No broker is known at {url}.", "`semiopen broker list` shows them.")
    keyring.merge(StoreContents(catalog=Catalog(retired=dict.fromkeys(found, int(time.time())))))
    return list(found.values())


def checked_url(url: str) -> str:
    """In the one spelling by which addresses are compared."""
    if (plain := _plain(url.strip())) is None:
        # It is not quoted, since it may hold a password.
        raise LicenseError(
            "A broker's URL must be an http or https address, with no user name or query.",
            "Write it as https://broker.example.com:8750.",
        )
    return Broker.from_fields({"url": plain}, "The broker's URL").url


def checked_urls(urls: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(checked_url, [urls] if isinstance(urls, str) else urls))))


def checked_fingerprint(typed: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", fingerprint := typed.strip().lower()):
        raise FormatError(
            "A broker's fingerprint has 64 hex digits.",
            "`semiopen broker init` prints it on the broker, and is safe to repeat.",
        )
    return fingerprint


def _plain(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        port, default_port = parts.port, _DEFAULT_PORTS[parts.scheme]
    except (ValueError, KeyError):
        return None
    if not parts.hostname or "@" in parts.netloc or parts.query or parts.fragment or port == 0:
        return None
    place = join_address(parts.hostname, port or default_port).removesuffix(f":{default_port}")
    return f"{parts.scheme}://{place}{parts.path.rstrip('/')}"


def _by_name(catalog: Catalog) -> dict[str, KnownBroker]:
    return {n: each for n, each in _ever_pinned(catalog).items() if n not in catalog.retired}


def _ever_pinned(catalog: Catalog) -> dict[str, KnownBroker]:
    return {
        name: KnownBroker(
            url=record.pin.address.url,
            fingerprint=record.fingerprint,
            root=PublicKey(record.root_key).fingerprint,
            ledger=record.pin.ledger,
            aliases=tuple(record.pin.aliases),
            certificate=record.pin.address.certificate,
        )
        for name, record in catalog.broker_keys.items()
        if record.pin is not None
    }
