"""A `Signer` whose private half is in a token."""

import hashlib
import importlib.util
import secrets
import time
import warnings
from typing import TYPE_CHECKING

from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.signing import PublicKey, Signer
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri

if TYPE_CHECKING:
    from semiopen.vendor_sdk.keys.hsm.token import Session, Token

# A signature may end hours of work, so a token that has gone away is given time to come back.
_PAUSES = (1, 2, 4, 8, 15, 30)


def token_at(uri: KeyUri) -> "Token":
    if importlib.util.find_spec("pkcs11") is None:
        raise KeyStoreError(
            "A root key in an HSM needs python-pkcs11.", "Run `pip install 'semiopen[hsm]'`."
        )
    from semiopen.vendor_sdk.keys.hsm.token import Token

    return Token(uri)


def proven_key(session: "Session", candidates: list[PublicKey]) -> PublicKey | None:
    """The one for which the session's key signs a new challenge."""
    # It does not begin as an envelope's message does, so its signature is good for nothing else.
    challenge = b"semiopen.hsm-proof " + secrets.token_bytes(32)
    signature = session.sign(hashlib.sha256(challenge).digest())
    return next((key for key in candidates if key.has_signed(challenge, signature)), None)


class HsmSigner(Signer):
    def __init__(self, public: PublicKey, token: "Token") -> None:
        self.public, self._token = public, token

    def prove(self, *, is_attended: bool = True) -> None:
        """Raise at once unless the token signs for this public key."""
        with self._token.session(is_attended=is_attended) as session:
            if proven_key(session, [self.public]) is None:
                raise self._another_key()

    def signature_of(self, message: bytes) -> bytes:
        from semiopen.vendor_sdk.keys.hsm.token import TokenAbsentError

        for pause in _PAUSES:
            try:
                return self._sign(message)
            except TokenAbsentError as error:
                warnings.warn(
                    f"{error.message} Trying again in {pause} s.", SemiOpenWarning, stacklevel=2
                )
                time.sleep(pause)
        return self._sign(message)

    def _sign(self, message: bytes) -> bytes:
        with self._token.session() as session:
            signature = session.sign(hashlib.sha256(message).digest())
        if not self.public.has_signed(message, signature):
            raise self._another_key()
        return signature

    def _another_key(self) -> KeyStoreError:
        return KeyStoreError(
            f"{self._token.uri} is another key than root {self.public.fingerprint}.",
            "Give `semiopen keys move --hsm` another token= or object=.",
        )
