"""Answering a request that was carried here as a file."""

from pathlib import Path
from typing import cast

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath, read_capped, user_path, write_private
from semiopen.formats.licensing.key_release import (
    MAX_MESSAGE_BYTES,
    Check,
    Lease,
    RefusalError,
    Request,
)
from semiopen.formats.signing import PublicKey
from semiopen.formats.text import read_carried
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home


def answer_file(home: Home, request: StrPath, output: StrPath, download: bool) -> Lease:
    parsed = Request.parse(read_carried(request, MAX_MESSAGE_BYTES, "The request"), str(request))
    path = user_path(output)
    if not path.parent.is_dir() or (path.exists() and not _is_answer(path)):
        raise LicenseError(f"{path} is another file, or has no folder.", "Choose a new name.")
    home.keyring.read()  # Asks for any passphrase now, not while the ledger is in use.
    answer = Granter(home, download).decide(parsed)
    # After any other refusal the request stays good, so the enclave need not hear of it.
    needs_new_nonce = any(failure.check == Check.NONCE for failure in answer.failures)
    if answer.granted or needs_new_nonce:
        write_private(path, answer.to_bytes(indent=1))
    if answer.granted is None:
        hint = f"Send {path} back, and the enclave will make a new request."
        raise RefusalError(answer.failures, hint if needs_new_nonce else None)
    root = PublicKey(home.keyring.catalog().roots[parsed.claims.root_fingerprint].public_key)
    return cast(Lease, answer.granted.open(root).lease)


def _is_answer(path: Path) -> bool:
    return path.is_file() and b'"semiopen.answer"' in read_capped(path, MAX_MESSAGE_BYTES)[:64]
