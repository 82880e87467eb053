"""Releasing a content key from this machine's own key store, to a simulated enclave."""

import os
import secrets
import time
from typing import BinaryIO

from semiopen.formats.environment import setting
from semiopen.formats.errors import GrantError, KeyStoreError, SemiOpenError
from semiopen.formats.licensing.key_release import (
    MAX_MESSAGE_BYTES,
    SIMULATED,
    Challenge,
    Check,
    Request,
)
from semiopen.formats.wire.problems import Problem
from semiopen.vendor_sdk.granting.grant_signing import Failures, SealKeys
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.keyring import Keyring


class LocalGranter:
    """Needs no licence: whoever can open the key store has the key anyway."""

    def __init__(self, keyring: Keyring, seal_id: str) -> None:
        if (keys := SealKeys.load(keyring, seal_id)) is None:
            raise GrantError(f"Seal {seal_id} is retired.", "Use a package with a newer seal.")
        self._keys = keys
        self._nonces: set[str] = set()

    def challenge(self) -> bytes:
        nonce = secrets.token_hex(16)
        self._nonces.add(nonce)
        return Challenge(nonce=nonce).to_bytes()

    def exchange(self, request_bytes: bytes) -> bytes:
        request = Request.parse(request_bytes, "The request")
        claims, evidence, failures = request.claims, request.evidence, Failures()
        for check, passed, reason in (
            (Check.LICENSE, claims.license_sha256 is None, "A local grant takes no licence."),
            (Check.NONCE, claims.nonce in self._nonces, "The nonce is unknown or used."),
            (Check.TEE_KIND, evidence.tee == SIMULATED, "A local grant is for simulated enclaves."),
            (
                Check.BINDING,
                evidence.report == claims.report_data,
                "The evidence binds other claims.",
            ),
        ):
            failures.require(check, passed, reason)
        self._nonces.discard(claims.nonce)
        self._keys.check(claims, failures)
        answer = (
            failures.answer() if failures else self._keys.grant(request, None, int(time.time()))
        )
        return answer.to_bytes()


def grant_over_pipes(seal_id: str, requests: BinaryIO, answers: BinaryIO) -> bool:
    """Write a challenge, or the reason there can be none, as one line; then answer one request."""
    try:
        passphrase_file = setting("SEMIOPEN_PASSPHRASE_FILE") or ""
        if os.path.exists(passphrase_file) and os.path.samestat(
            os.stat(passphrase_file), os.fstat(requests.fileno())
        ):
            raise KeyStoreError("SEMIOPEN_PASSPHRASE_FILE cannot be standard input when loading.")
        granter = LocalGranter(Home().keyring, seal_id)
    except SemiOpenError as error:
        answers.write(Problem.from_error(error).to_bytes() + b"\n")
        return False
    answers.write(granter.challenge() + b"\n")
    answers.flush()
    if request := requests.read(MAX_MESSAGE_BYTES):
        answers.write(granter.exchange(request))
    return bool(request)
