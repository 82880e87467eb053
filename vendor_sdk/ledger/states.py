"""From the rows of a licence to its state, checked against damage and forgery."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sql

from semiopen.formats.errors import FormatError, IntegrityError, NewerFormatError
from semiopen.formats.licensing.license import Terms, terms_sha256
from semiopen.formats.signing import Envelope, PublicKey
from semiopen.vendor_sdk.ledger.records import LicenseState
from semiopen.vendor_sdk.ledger.schema import licenses, revisions

FindRoot = Callable[[str], PublicKey | None]
"""The home's root with some fingerprint. The ledger cannot vouch for a key itself."""

STATES = sql.select(licenses, revisions.c.signed_terms).outerjoin(
    revisions, revisions.c.sha256 == licenses.c.terms_sha256
)

_CHECKED = (
    "license_id",
    "package_id",
    "spent",
    "revoked_at",
    "moved_at",
    "moved_to",
    "terms_sha256",
)


class DamageError(Exception):
    """Its transaction turns this into an error that names the ledger and the remedy."""


def checksum(row: Mapping[str, Any]) -> str:
    """Ledgers store this, so it must never change. It shows damage, and does not stop a forger."""
    text = json.dumps([row[name] for name in _CHECKED], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def checked_row(row: sql.Row[Any]) -> dict[str, Any]:
    fields = row._asdict()
    if checksum(fields) != row.checksum:
        raise DamageError(f"the entry of licence {row.license_id!s:.40} fails its checksum")
    return fields


def read_state(row: sql.Row[Any], find_root: FindRoot) -> LicenseState | None:
    """From a row of STATES. None for an account that is just being opened."""
    checked_row(row)
    if row.terms_sha256 is None:
        return None
    _, terms, signed_by = read_revision(
        row.license_id, row.terms_sha256, row.signed_terms, find_root
    )
    return LicenseState(terms, row.spent, row.revoked_at, row.moved_at, row.moved_to, signed_by)


def read_revision(
    license_id: str, sha256: str, data: object, find_root: FindRoot
) -> tuple[Envelope, Terms, str | None]:
    """Also returns the fingerprint of the root that signed it, if the home knows that root."""
    what = f"licence {license_id}"
    try:
        envelope = Envelope.parse(data if isinstance(data, bytes) else b"", what)
        if terms_sha256(envelope) != sha256:
            raise DamageError(f"the terms of {what} are not those that were entered")
        if root := find_root(envelope.signatures[0].keyid):
            terms = root.open(envelope, Terms, what)
        else:
            terms = Terms.parse(envelope.unverified_payload, what)
    except NewerFormatError:
        raise
    except (FormatError, IntegrityError) as error:
        raise DamageError(error.message.rstrip(".")) from None
    if terms.license_id != license_id:
        raise DamageError(f"{what} has the terms of another")
    return envelope, terms, root.fingerprint if root else None
