"""Putting a root key in an HSM. Each way changes the key store last, and is safe to repeat."""

import dataclasses
import warnings
from typing import TYPE_CHECKING

from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.signing import PublicKey, SigningKey
from semiopen.vendor_sdk.keys.grant_keys import new_root
from semiopen.vendor_sdk.keys.hsm import access
from semiopen.vendor_sdk.keys.hsm.signer import HsmSigner, proven_key, token_at
from semiopen.vendor_sdk.keys.keyring import Keyring

if TYPE_CHECKING:
    from semiopen.vendor_sdk.keys.hsm.token import Token

_DEFAULT_LABEL = "semiopen-root"


def create_in_hsm(keyring: Keyring, uri: str) -> tuple[str, bool]:
    """Make the home's first root in the token, or adopt the key that the URI names there.

    Returns the root's fingerprint, and whether it is new to the home.
    """
    token = _token_for(uri)
    with keyring.changing() as change:
        catalog = change.contents.catalog
        if catalog.signer and catalog.signer not in catalog.hsm_roots:
            raise KeyStoreError(
                f"This home has root {catalog.signer} already, in its key store.",
                "`semiopen keys move --hsm URI` moves it into the HSM.",
            )
        if catalog.signer:
            signer = HsmSigner(PublicKey(catalog.roots[catalog.signer].public_key), token)
        else:
            signer = HsmSigner(_make_or_adopt(token), token)
            if signer.public.fingerprint in catalog.roots:
                raise KeyStoreError(
                    f"This home is a broker for root {signer.public.fingerprint}.",
                    "Use the HSM from a SEMIOPEN_HOME of its own.",
                )
            change.contents = change.contents.merged(new_root(signer))
        signer.prove()
        root = signer.public.fingerprint
        access.remember(keyring.home, root, token.uri)
        change.contents = change.contents.with_root_in_hsm(root, str(token.uri))
    return root, not catalog.signer


def move_to_hsm(keyring: Keyring, uri: str, fingerprint: str | None) -> tuple[str, bool]:
    """Put a root in the token, or just note where it is now.

    Returns the root's fingerprint, and whether the key store had its private half until now.
    """
    token = _token_for(uri)
    root = keyring.find_root(keyring.catalog(), fingerprint)
    with keyring.changing() as change:
        contents = change.contents
        keyring.require_builder(contents, root)
        signer = HsmSigner(PublicKey(contents.catalog.roots[root].public_key), token)
        secret = contents.secrets.get(root)
        with token.session(writes=secret is not None) as session:
            if secret is not None and not session.has_key():
                session.take(SigningKey.load(secret, "The root key"))
            session.warn_if_exposed()
        signer.prove()  # In a new session, which shows that the token has kept the key.
        access.remember(keyring.home, root, token.uri)
        change.contents = contents.with_root_in_hsm(root, str(token.uri))
        if secret is not None:  # Before the write, after which a repeat could not tell.
            warnings.warn(
                "Every earlier backup or copy of this home still holds the root's private key. "
                "Make a new backup, and then destroy those or lock them away.",
                SemiOpenWarning,
                stacklevel=3,
            )
    return root, secret is not None


def _token_for(uri: str) -> "Token":
    given = access.as_given(uri)
    if not (given.label or given.id):
        given = dataclasses.replace(given, label=_DEFAULT_LABEL, id=None)
    return token_at(given)


def _make_or_adopt(token: "Token") -> PublicKey:
    with token.session() as session:
        is_adopted = session.has_key()
    with token.session(writes=not is_adopted) as session:
        if not is_adopted:
            session.generate()
        if (public := proven_key(session, session.public_keys())) is None:
            raise KeyStoreError(
                f"The token has no public key for the private key {token.uri}.",
                "Add it under the same id with the HSM's own tool, or choose another object=.",
            )
        session.warn_if_exposed()
    if is_adopted:
        warnings.warn(
            f"No key was made: the token had {token.uri} already, and that becomes the root.",
            SemiOpenWarning,
            stacklevel=4,
        )
    return public
