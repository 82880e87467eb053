"""Releasing a content key from this machine's own key store, to a simulated enclave."""

import os
import secrets
import time
from typing import BinaryIO

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from semiopen.formats.errors import KeyStoreError, SemiOpenError
from semiopen.formats.frames import Problem
from semiopen.formats.release import (
    KEY_WRAPPING,
    MAX_MESSAGE_BYTES,
    SIMULATED,
    Answer,
    Challenge,
    Failure,
    Grant,
    Request,
    SignedGrant,
)
from semiopen.vendor_sdk.keys.store import KeyStore


class LocalGranter:
    """Needs no licence: whoever can open the key store has the key anyway."""

    def __init__(self, store: KeyStore, seal_id: str) -> None:
        self._record, self._content_key = store._seal(seal_id)
        self._grant_key, self._certificate = store._grant_key(self._record.root)
        self._nonces: set[str] = set()

    def challenge(self) -> bytes:
        nonce = secrets.token_hex(16)
        self._nonces.add(nonce)
        return Challenge(nonce=nonce).to_bytes()

    def exchange(self, request_bytes: bytes) -> bytes:
        request = Request.parse(request_bytes, "The request")
        claims, record = request.claims, self._record
        checks = (
            (claims.nonce in self._nonces, "The nonce is unknown or used."),
            (claims.root_fingerprint == record.root, "The enclave pins another root key."),
            (
                (claims.package_id, claims.seal_id, claims.manifest_sha256)
                == (record.package_id, record.seal_id, record.manifest_sha256),
                "The package is not the one that this key sealed.",
            ),
            (request.evidence.report == claims.report_data, "The evidence binds other claims."),
            (
                request.evidence.tee == SIMULATED and claims.license_sha256 is None,
                "A local grant is only for a simulated enclave with no licence.",
            ),
        )
        self._nonces.discard(claims.nonce)
        failures = [Failure(check=n, reason=why) for n, (ok, why) in enumerate(checks, 1) if not ok]
        if failures:
            return Answer(failures=failures).to_bytes()
        recipient = X25519PublicKey.from_public_bytes(claims.hpke_key)
        grant = Grant(
            request_sha256=claims.request_sha256,
            license_sha256=None,
            package_id=record.package_id,
            seal_id=record.seal_id,
            tee=SIMULATED,
            tls_certificate_sha256=claims.tls_certificate_sha256,
            lease=1,
            tokens=None,
            seconds=None,
            issued_at=int(time.time()),
            wrapped_key=KEY_WRAPPING.encrypt(self._content_key, recipient, claims.wrapping_info),
        )
        granted = SignedGrant(grant=self._grant_key.sign(grant), certificate=self._certificate)
        return Answer(granted=granted).to_bytes()


def grant_over_pipes(seal_id: str, requests: BinaryIO, answers: BinaryIO) -> bool:
    """Write a challenge, or the reason there can be none, as one line; then answer one request."""
    try:
        passphrase_file = os.environ.get("SEMIOPEN_PASSPHRASE_FILE", "")
        if os.path.exists(passphrase_file) and os.path.samestat(
            os.stat(passphrase_file), os.fstat(requests.fileno())
        ):
            raise KeyStoreError("SEMIOPEN_PASSPHRASE_FILE cannot be standard input when loading.")
        granter = LocalGranter(KeyStore(), seal_id)
    except SemiOpenError as error:
        answers.write(Problem.from_error(error).to_bytes() + b"\n")
        return False
    answers.write(granter.challenge() + b"\n")
    answers.flush()
    if request := requests.read(MAX_MESSAGE_BYTES):
        answers.write(granter.exchange(request))
    return bool(request)
