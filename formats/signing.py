"""ECDSA P-256 keys and DSSE envelopes, which carry every signed object."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Protocol, Self, TypeVar

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field

from semiopen.formats.documents import Base64, Document, Record, Sha256
from semiopen.formats.errors import FormatError, IntegrityError, SignerError

_D = TypeVar("_D", bound=Document)
_SPKI = serialization.PublicFormat.SubjectPublicKeyInfo


class _Signature(Record):
    keyid: Sha256
    sig: Base64


class Envelope(Record):
    """A DSSE envelope. Read its payload through `PublicKey.open` or `PublicKey.verify`."""

    payload_type: str = Field(alias="payloadType")
    unverified_payload: Base64 = Field(alias="payload")
    signatures: Annotated[list[_Signature], Field(min_length=1, max_length=1)]


@dataclass(frozen=True)
class PublicKey:
    der: bytes  # SubjectPublicKeyInfo with an uncompressed point, so one key has one encoding.

    @classmethod
    def load(cls, data: bytes, what: str) -> Self:
        """Read a key from DER or PEM."""
        try:
            if b"-----BEGIN" in data:
                key = serialization.load_pem_public_key(data[data.index(b"-----BEGIN") :])
            else:
                key = serialization.load_der_public_key(data)
        except (ValueError, UnsupportedAlgorithm):
            raise FormatError(f"{what} is not a public key.") from None
        if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
            raise FormatError(f"{what} is not an ECDSA P-256 key.")
        return cls.of(key)

    @classmethod
    def of(cls, key: ec.EllipticCurvePublicKey) -> Self:
        return cls(key.public_bytes(serialization.Encoding.DER, _SPKI))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.der).hexdigest()

    @property
    def pem(self) -> bytes:
        key = serialization.load_der_public_key(self.der)
        return key.public_bytes(serialization.Encoding.PEM, _SPKI)

    def verify(self, envelope: Envelope, payload_type: str, what: str) -> bytes:
        """The payload, provided that this key signed it as `payload_type`."""
        if envelope.payload_type != payload_type:
            raise FormatError(f"{what} is another kind of signed object than {payload_type}.")
        (signature,) = envelope.signatures
        if signature.keyid != self.fingerprint:
            raise SignerError(
                f"{what} is signed by key {signature.keyid}, not by {self.fingerprint}."
            )
        message = _pre_authentication_encoding(payload_type, envelope.unverified_payload)
        if not self.has_signed(message, signature.sig):
            raise IntegrityError(f"{what} was changed after it was signed.")
        return envelope.unverified_payload

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = serialization.load_der_public_key(self.der)
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise TypeError("PublicKey.load admits only EC keys")
        try:
            key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True

    def open(self, envelope: Envelope, kind: type[_D], what: str) -> _D:
        return kind.parse(self.verify(envelope, _payload_type(kind), what), what)


class Signer(Protocol):
    """A key that signs, wherever its private half is. A subclass gives the first two members."""

    public: PublicKey

    def signature_of(self, message: bytes) -> bytes:
        """Return the ECDSA signature of the message's SHA-256, in DER."""

    def sign_bytes(self, payload_type: str, payload: bytes) -> Envelope:
        signature = self.signature_of(_pre_authentication_encoding(payload_type, payload))
        return Envelope(
            payloadType=payload_type,
            payload=payload,
            signatures=[_Signature(keyid=self.public.fingerprint, sig=signature)],
        )

    def sign(self, document: Document) -> Envelope:
        return self.sign_bytes(_payload_type(type(document)), document.to_bytes())


class SigningKey(Signer):
    """A signer whose private half is in this process's memory."""

    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self.public = PublicKey.of(key.public_key())

    @classmethod
    def generate(cls) -> Self:
        return cls(ec.generate_private_key(ec.SECP256R1()))

    @classmethod
    def load(cls, der: bytes, what: str) -> Self:
        try:
            key = serialization.load_der_private_key(der, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise FormatError(f"{what} is not a private key.") from None
        if not (isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name == "secp256r1"):
            raise FormatError(f"{what} is not an ECDSA P-256 key.")
        return cls(key)

    def private_der(self) -> bytes:
        return self._key.private_bytes(
            serialization.Encoding.DER,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def signature_of(self, message: bytes) -> bytes:
        return self._key.sign(message, ec.ECDSA(hashes.SHA256()))


def _payload_type(kind: type[Document]) -> str:
    return f"application/vnd.{kind.FORMAT}+json"


def _pre_authentication_encoding(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
