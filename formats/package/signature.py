"""model.sig: an OpenSSF Model Signing (OMS) bundle over a package's files."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import Field

from semiopen.formats.documents import OpenRecord, Record, Sha256
from semiopen.formats.errors import FormatError, IntegrityError
from semiopen.formats.signing import Envelope, PublicKey, Signer

SIGNATURE_FILE = "model.sig"

_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"


class _Bundle(Record):
    media_type: str = Field(alias="mediaType")
    verification_material: dict[str, Any] = Field(alias="verificationMaterial")
    envelope: Envelope = Field(alias="dsseEnvelope")


class _Resource(Record):
    name: str
    algorithm: Literal["sha256"]
    digest: Sha256


class _Predicate(OpenRecord):
    resources: list[_Resource]


class _Statement(OpenRecord):
    predicate_type: Literal["https://model_signing/signature/v1.0"] = Field(alias="predicateType")
    predicate: _Predicate


def sign_files(digests: Mapping[str, str], model_name: str, key: Signer) -> bytes:
    """The bundle for files with these SHA-256 digests, keyed by path within the package."""
    names = sorted(digests, key=PurePosixPath)
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": model_name, "digest": {"sha256": _root_digest(digests[n] for n in names)}}
        ],
        "predicateType": "https://model_signing/signature/v1.0",
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": True,  # The Hugging Face cache is made of links.
                "ignore_paths": [SIGNATURE_FILE, ".cache", ".git", ".gitattributes"],
            },
            "resources": [{"name": n, "algorithm": "sha256", "digest": digests[n]} for n in names],
        },
    }
    return _Bundle(
        mediaType=_MEDIA_TYPE,
        verificationMaterial=_verification_material(key.public),
        dsseEnvelope=key.sign_bytes(_PAYLOAD_TYPE, json.dumps(statement).encode()),
    ).to_bytes()


def signed_digests(data: bytes, key: PublicKey) -> dict[str, str]:
    """The digests that `key` signed, keyed by path within the package."""
    bundle = _Bundle.parse(data, SIGNATURE_FILE)
    payload = key.verify(bundle.envelope, _PAYLOAD_TYPE, SIGNATURE_FILE)
    if (bundle.media_type, bundle.verification_material) != (
        _MEDIA_TYPE,
        _verification_material(key),
    ):
        raise IntegrityError(f"{SIGNATURE_FILE} was changed after it was signed.")
    digests: dict[str, str] = {}
    for resource in _Statement.parse(payload, SIGNATURE_FILE).predicate.resources:
        if resource.name in digests or not _stays_inside(resource.name):
            raise FormatError(f"{SIGNATURE_FILE} lists a bad path: {resource.name[:100]!r}.")
        digests[resource.name] = resource.digest
    return digests


def _verification_material(key: PublicKey) -> dict[str, Any]:
    return {"publicKey": {"hint": hashlib.sha256(key.pem).hexdigest()}, "tlogEntries": []}


def _root_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(map(bytes.fromhex, digests))).hexdigest()


def _stays_inside(name: str) -> bool:
    return name.isprintable() and "\\" not in name and not {"", ".", ".."} & set(name.split("/"))
