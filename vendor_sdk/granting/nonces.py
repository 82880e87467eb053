"""Nonces for requests over HTTP. They carry their own proof, so a stranger's asking stores nothing.

The ledger's log makes each one single-use.
"""

import hmac
import secrets

_LIFE_SECONDS = 600


def new_nonce(key: bytes, now: int) -> str:
    return _with_tag(key, now.to_bytes(4, "big") + secrets.token_bytes(4)).hex()


def is_fresh(key: bytes, nonce: str, now: int) -> bool:
    raw = bytes.fromhex(nonce)
    age = now - int.from_bytes(raw[:4], "big")
    return hmac.compare_digest(raw, _with_tag(key, raw[:8])) and abs(age) <= _LIFE_SECONDS


def _with_tag(key: bytes, body: bytes) -> bytes:
    return body + hmac.digest(key, body, "sha256")[:8]
