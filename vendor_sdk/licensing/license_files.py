"""Signing a licence's terms, entering them in the ledger, and writing the customer's file."""

import secrets
from pathlib import Path

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import write_private
from semiopen.formats.licensing.license import MAX_NONCES, LicenseFile, Terms
from semiopen.formats.signing import Signer, SigningKey
from semiopen.vendor_sdk.ledger.accounts import Account
from semiopen.vendor_sdk.ledger.records import LicenseState


def draw_nonces(count: int) -> list[str]:
    if not 0 <= count <= MAX_NONCES:
        raise LicenseError(f"A licence may hold up to {MAX_NONCES:,} nonces.")
    return [secrets.token_hex(16) for _ in range(count)]


def publish(
    account: Account,
    terms: Terms,
    root: Signer,
    holder: SigningKey,
    new_nonces: list[str],
    path: Path | None,
) -> LicenseState:
    envelope = root.sign(terms)
    account.add_revision(terms, envelope)
    account.add_nonces(new_nonces)
    if path is not None:
        unused = account.nonces(is_used=False)
        file = LicenseFile(
            root_key=root.public.der,
            terms=envelope,
            holder_private_key=holder.private_der(),
            nonces=unused[-MAX_NONCES:],
        )
        write_private(path, file.to_bytes(indent=1), replace=False)
    return account.state()
