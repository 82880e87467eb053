"""Sessions with a token. Only this module needs python-pkcs11."""

import dataclasses
import os
import secrets
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pkcs11
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass, TokenFlag
from pkcs11.util.ec import encode_ecdsa_signature, encode_named_curve_parameters

from semiopen.formats.errors import KeyStoreError, SemiOpenWarning
from semiopen.formats.signing import PublicKey, SigningKey
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri
from semiopen.vendor_sdk.keys.secret_input import read_secret

_P256 = encode_named_curve_parameters("secp256r1")
_POINT_BYTES = 65
_OCTET_STRING = bytes([4, _POINT_BYTES])  # The DER header before a point.
_PUBLIC = {
    Attribute.EC_PARAMS: _P256,
    Attribute.VERIFY: True,
    **dict.fromkeys((Attribute.PRIVATE, Attribute.ENCRYPT, Attribute.WRAP), False),
}
_PRIVATE = {
    **dict.fromkeys((Attribute.PRIVATE, Attribute.SENSITIVE, Attribute.SIGN), True),
    **dict.fromkeys((Attribute.EXTRACTABLE, Attribute.DERIVE), False),
    **dict.fromkeys((Attribute.DECRYPT, Attribute.UNWRAP), False),
}
_WRONG_PIN = (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange)
_one_session = threading.Lock()  # A module's state, with its login, belongs to the whole process.


class TokenAbsentError(KeyStoreError):
    """The token cannot be reached just now."""


class Token:
    """Each use starts the module afresh and logs in anew, so no session can go stale."""

    def __init__(self, uri: KeyUri) -> None:
        self.uri = uri
        self._pin: str | None = None  # Once the token has accepted it.
        self._refused_pins: set[str] = set()

    @contextmanager
    def session(self, *, writes: bool = False, is_attended: bool = True) -> Iterator["Session"]:
        """With no one attending, it asks nothing and takes no risk of locking the token."""
        with _one_session:
            module = self._load_module()
            try:
                token = self._find_token(module)
                if not self.uri.token.keys() & {"token", "serial"}:  # Others may join it later.
                    named = self.uri.token | {"token": token.label}
                    self.uri = dataclasses.replace(self.uri, token=named)
                pin = self._pin_for(token, is_attended)
                yield Session(self._log_in(token, pin, writes), self.uri, pin)
            except pkcs11.PKCS11Error as error:
                raise TokenAbsentError(
                    f"The HSM failed at {self.uri}: {_name_of(error)}.",
                    "Check the token and its connection.",
                ) from None
            finally:
                with suppress(pkcs11.PKCS11Error):
                    module.finalize()  # This logs out, and closes the session.

    def _load_module(self) -> Any:
        path = self.uri.module
        hint = "Give its whole path in SEMIOPEN_HSM_MODULE, or as module-path in --hsm's URI."
        if not path:
            raise KeyStoreError(f"No PKCS #11 module is set here for {self.uri}.", hint)
        if not (os.path.isabs(path) and os.path.isfile(path)):
            raise KeyStoreError(f"There is no PKCS #11 module at {path}.", hint)
        try:
            return pkcs11.lib(path)
        except pkcs11.PKCS11Error as error:
            raise TokenAbsentError(
                f"The PKCS #11 module {path} does not start: {_name_of(error)}.",
                "Check that it is the HSM's module, and its own configuration.",
            ) from None

    def _find_token(self, module: Any) -> Any:
        tokens = []
        for slot in module.get_slots(token_present=True):
            with suppress(pkcs11.TokenNotPresent, pkcs11.TokenNotRecognised):
                if (token := slot.get_token()).flags & TokenFlag.TOKEN_INITIALIZED:
                    tokens.append(token)
        matching = [t for t in tokens if self.uri.token.items() <= _facts(module, t).items()]
        if len(matching) == 1:
            return matching[0]
        present = ", ".join(f"{t.label!r} (serial {_facts(module, t)['serial']})" for t in tokens)
        if matching:
            raise KeyStoreError(
                f"{self.uri} matches several tokens. The module has {present}.",
                "Add token= or serial= to the URI.",
            )
        raise TokenAbsentError(
            f"The token of {self.uri} is absent. The module has {present or 'none'}.",
            "Connect it. If its name has changed, run `semiopen keys move --hsm URI`.",
        )

    def _pin_for(self, token: Any, is_attended: bool) -> str:
        what, file = f"token {token.label!r}", self.uri.pin_file
        if token.flags & TokenFlag.USER_PIN_LOCKED:
            raise KeyStoreError(f"The PIN of {what} is locked.", "Its security officer resets it.")
        if self._pin is not None:
            return self._pin
        if not is_attended and not (file and os.path.isfile(file)):
            raise KeyStoreError(f"No file holds the PIN of {what}.")
        risky = TokenFlag.USER_PIN_FINAL_TRY | (0 if is_attended else TokenFlag.USER_PIN_COUNT_LOW)
        if file and token.flags & risky:
            raise KeyStoreError(
                f"The last PIN that {what} was given was wrong, and another could lock it.",
                f"Check {file}, and log in once with the HSM's own tool.",
            )
        pin = read_secret(file, "PIN", f"HSM {what}", "SEMIOPEN_HSM_PIN_FILE")
        pin = pin.strip() if file else pin  # A stray blank would use up one of the token's tries.
        if pin in self._refused_pins:
            raise _wrong_pin(token)
        return pin

    def _log_in(self, token: Any, pin: str, writes: bool) -> Any:
        try:
            session = token.open(rw=writes, user_pin=pin)
        except _WRONG_PIN:
            self._pin = None
            self._refused_pins.add(pin)
            raise _wrong_pin(token) from None
        except (pkcs11.PinLocked, pkcs11.PinExpired) as error:
            raise KeyStoreError(
                f"Token {token.label!r} refuses to log in: {_name_of(error)}.",
                "Its security officer resets the PIN.",
            ) from None
        self._pin = pin
        return session


class Session:
    """What can be done with the key that a URI names, while logged in."""

    def __init__(self, session: Any, uri: KeyUri, pin: str) -> None:
        self._session, self._uri, self._pin = session, uri, pin
        names = {Attribute.LABEL: uri.label, Attribute.ID: uri.id}
        self._names = {name: value for name, value in names.items() if value is not None}

    def has_key(self) -> bool:
        return bool(self._find(ObjectClass.PRIVATE_KEY))

    def sign(self, sha256: bytes) -> bytes:
        """In DER. The digest is made outside, since every token has plain ECDSA."""
        key = self._private_key()
        pin = self._pin if _is_set(key, Attribute.ALWAYS_AUTHENTICATE) else None
        return encode_ecdsa_signature(key.sign(sha256, mechanism=Mechanism.ECDSA, pin=pin))

    def public_keys(self) -> list[PublicKey]:
        """Those that have the private key's id or name. Only a signature shows which is its own."""
        key_id = self._private_key()[Attribute.ID]
        same_id = self._find(ObjectClass.PUBLIC_KEY, {Attribute.ID: key_id}) if key_id else []
        keys = []
        for found in filter(_is_p256, [*same_id, *self._find(ObjectClass.PUBLIC_KEY)]):
            point = found[Attribute.EC_POINT][-_POINT_BYTES:]  # Some tokens omit the header.
            with suppress(ValueError):
                key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
                keys.append(PublicKey.of(key))
        return keys

    def generate(self) -> None:
        names = self._new_names()
        with self._adding("make a P-256 key", "Make one with the HSM's own tool, and name it."):
            self._session.generate_keypair(
                KeyType.EC,
                store=True,
                capabilities=MechanismFlag.SIGN | MechanismFlag.VERIFY,
                public_template=_PUBLIC | names,
                private_template=_PRIVATE | names,
            )

    def take(self, key: SigningKey) -> None:
        both = {Attribute.KEY_TYPE: KeyType.EC, Attribute.TOKEN: True, **self._new_names()}
        loaded = serialization.load_der_private_key(key.private_der(), None)
        if not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise TypeError("SigningKey admits only EC keys")
        private = {
            Attribute.CLASS: ObjectClass.PRIVATE_KEY,
            Attribute.EC_PARAMS: _P256,
            Attribute.VALUE: loaded.private_numbers().private_value.to_bytes(32),
        }
        public = {
            Attribute.CLASS: ObjectClass.PUBLIC_KEY,
            Attribute.EC_POINT: _OCTET_STRING + key.public.der[-_POINT_BYTES:],
        }
        hint = "It stays in the key store. Some HSMs take keys only through their own tools."
        with self._adding("take the key", hint):
            # The private half last: a repeat that finds it has nothing left to add.
            self._session.create_object(both | _PUBLIC | public)
            self._session.create_object(both | _PRIVATE | private)

    def warn_if_exposed(self) -> None:
        key = self._private_key()
        if _is_set(key, Attribute.EXTRACTABLE) or not _is_set(key, Attribute.SENSITIVE):
            warnings.warn(
                f"The token lets whoever has its PIN copy {self._uri} out, since that key is "
                "extractable or not sensitive.",
                SemiOpenWarning,
                stacklevel=2,
            )

    def _new_names(self) -> dict[Attribute, Any]:
        # Another home may know its key by that one name, and could then no longer find it.
        if any(self._find(ObjectClass.PRIVATE_KEY, dict([name])) for name in self._names.items()):
            raise KeyStoreError(
                f"Another key in the token has the object= or the id= of {self._uri}.",
                "Choose names of its own for this one.",
            )
        return {Attribute.ID: secrets.token_bytes(16), **self._names}  # Tools pair keys by id.

    @contextmanager
    def _adding(self, action: str, hint: str) -> Iterator[None]:
        try:
            yield
        except pkcs11.PKCS11Error as error:
            raise KeyStoreError(
                f"The token does not {action} as {self._uri}: {_name_of(error)}.", hint
            ) from None

    def _find(self, kind: ObjectClass, names: dict[Attribute, Any] | None = None) -> list[Any]:
        return list(self._session.get_objects({Attribute.CLASS: kind, **(names or self._names)}))

    def _private_key(self) -> Any:
        keys = self._find(ObjectClass.PRIVATE_KEY)
        if len(keys) != 1:
            raise KeyStoreError(
                f"The token has {len(keys) or 'no'} private keys that match {self._uri}.",
                "Name the one key, by its object= and id=, in `semiopen keys move --hsm URI`.",
            )
        if not (_is_p256(keys[0]) and _is_set(keys[0], Attribute.SIGN)):
            raise KeyStoreError(
                f"{self._uri} is not an ECDSA P-256 key that may sign.", "Choose another object=."
            )
        return keys[0]


def _facts(module: Any, token: Any) -> dict[str, str]:
    """By the names that a URI has for them."""
    return {
        "token": token.label,
        "serial": token.serial.decode(errors="replace").rstrip("\0"),
        "model": token.model,
        "manufacturer": token.manufacturer_id,
        "slot-id": str(token.slot.slot_id),
        "slot-description": token.slot.slot_description,
        "slot-manufacturer": token.slot.manufacturer_id,
        "library-description": module.library_description,
        "library-manufacturer": module.manufacturer_id,
        "library-version": ".".join(map(str, module.library_version)),
    }


def _is_p256(key: Any) -> bool:
    return bool(key[Attribute.KEY_TYPE] == KeyType.EC and key[Attribute.EC_PARAMS] == _P256)


def _is_set(key: Any, attribute: Attribute) -> bool:
    try:
        return bool(key[attribute])
    except pkcs11.AttributeTypeInvalid:
        return False


def _wrong_pin(token: Any) -> KeyStoreError:
    return KeyStoreError(
        f"The PIN is wrong for token {token.label!r}.",
        "Correct it before you try again: a few wrong ones lock most tokens.",
    )


def _name_of(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__
