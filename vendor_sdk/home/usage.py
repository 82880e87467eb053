"""`license usage`: what each licence has used, in all or within a period."""

import datetime
import time
import warnings

from semiopen.formats.errors import LicenseError, SemiOpenWarning
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.home.naming import licenses_named
from semiopen.vendor_sdk.ledger.records import LicenseUsage

Bound = str | datetime.date
"""A day or a moment, in UTC unless it names a zone."""


def usage_of(
    home: Home, name: str | None, start: Bound | None, end: Bound | None
) -> list[LicenseUsage]:
    """The period takes in both of its days, but leaves out a moment that ends it."""
    first = None if start is None else _unix_time(start, "start", days_later=0)
    beyond = None if end is None else _unix_time(end, "end", days_later=1)
    if first is not None and beyond is not None and beyond <= first:
        raise LicenseError(f"The period from {start} to {end} is empty.", "Give the start first.")
    with home.ledger.reading() as books:
        found = books.usage(time.time(), first, beyond)
        states = books.licenses() if name is None else licenses_named(books, name)
    if unchecked := [state.terms.license_id for state in states if state.signed_by is None]:
        warnings.warn(
            f"Licences that no root of this home has signed: {len(unchecked)}, such as "
            f"{unchecked[0]}. Their names and terms are unchecked.",
            SemiOpenWarning,
            stacklevel=3,
        )
    named = {state.terms.license_id for state in states}
    return [usage for usage in found if usage.license_id in named]


def _unix_time(bound: Bound, what: str, days_later: int) -> int:
    if isinstance(bound, str):
        text = bound.strip()
        try:
            bound = (datetime.date if len(text) <= 10 else datetime.datetime).fromisoformat(text)
        except ValueError:
            raise LicenseError(
                f"The period's {what} cannot be {text!r}.",
                "Write it as 2030-12-31, or as 2030-12-31T18:00+01:00.",
            ) from None
    if isinstance(bound, datetime.datetime):
        return int(bound.replace(tzinfo=bound.tzinfo or datetime.UTC).timestamp())
    midnight = datetime.datetime.combine(bound, datetime.time.min, datetime.UTC)
    return int(midnight.timestamp()) + days_later * 86_400
