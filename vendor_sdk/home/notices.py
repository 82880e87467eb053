"""What will soon stop a customer, unless the vendor acts."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cryptography import x509

from semiopen.formats.licensing.license import Terms
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.grant_keys import DAY, notice_of_end
from semiopen.vendor_sdk.ledger.records import LicenseState

_EXPIRY_NOTICE = 14 * DAY  # A week before the customer's own client warns.


@dataclass(frozen=True)
class Notice:
    """This is something that will stop a customer unless you act.

    Attributes:
        kind: It concerns a licence's expiry or allowance, a broker's certificate that a licence
            pins, or a grant key.
        subject: This is the licence's id, or for a grant key the fingerprint of its root.
        message: This says what ends and when, and what to do.
    """

    kind: Literal["expiry", "allowance", "certificate", "grant_key"]
    subject: str
    message: str


def notices(home: Home, now: float) -> list[Notice]:
    """This needs no passphrase, and creates no ledger."""
    states = []
    if ledger := home.find_ledger():
        with ledger.reading() as books:
            states = books.licenses()
    found = [notice for state in states for notice in _license_notices(state, now)]
    return [*found, *_grant_key_notices(home, now)]


def _grant_key_notices(home: Home, now: float) -> Iterator[Notice]:
    for root, end in home.keyring.grant_key_ends().items():
        if message := notice_of_end(home.keyring.catalog(), root, end, now):
            yield Notice("grant_key", root, message)


def _license_notices(state: LicenseState, now: float) -> Iterator[Notice]:
    terms = state.terms
    if not is_in_force(state, now):
        return
    if terms.expires - now < _EXPIRY_NOTICE:
        yield Notice(
            "expiry",
            terms.license_id,
            f"{_title(terms)} expires on {_day(terms.expires)}. "
            "`semiopen license renew --expires` extends it.",
        )
    if not terms.is_unlimited and state.tokens_left * 10 <= terms.tokens:
        yield Notice(
            "allowance",
            terms.license_id,
            f"{_title(terms)} has {state.tokens_left:,} of its {terms.tokens:,} tokens left to "
            "lease. `semiopen license renew --add-tokens` tops it up.",
        )
    yield from certificate_notices(terms, now)


def is_in_force(state: LicenseState, now: float) -> bool:
    """Neither revoked nor expired. Its enclaves may still hold tokens, even if it is spent."""
    return state.revoked_at is None and now < state.terms.expires


def certificate_notices(terms: Terms, now: float) -> Iterator[Notice]:
    for broker in terms.brokers:
        end = _certificate_end(broker.certificate) if broker.certificate else None
        if end is not None and end < terms.expires:
            yield Notice(
                "certificate",
                terms.license_id,
                f"{_title(terms)} runs to {_day(terms.expires)}, but the certificate that it pins "
                f"for {broker.url} {'ends' if now < end else 'ended'} on {_day(end)}. "
                "`semiopen license renew --broker-certificate` pins another.",
            )


@functools.lru_cache(maxsize=64)  # Most licences pin the same few.
def _certificate_end(pem: str) -> int | None:
    """An enclave trusts each certificate in the text, so the pin lasts as long as any does."""
    try:
        certificates = x509.load_pem_x509_certificates(pem.encode())
    except ValueError:  # `issue` pins no such text, and one altered row must not hide the rest.
        return None
    return int(max(each.not_valid_after_utc for each in certificates).timestamp())


def _title(terms: Terms) -> str:
    return f"{terms.customer}'s licence {terms.license_id[:8]}"


def _day(unix_time: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time))
