"""The enclave's side of key release: one request, and only the answer to it, once."""

import hashlib
import time
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import GrantError
from semiopen.formats.licensing.key_release import (
    KEY_WRAPPING,
    SIMULATED,
    Answer,
    Challenge,
    Claims,
    Demand,
    Grant,
    HolderProof,
    RefusalError,
    Request,
    SignedGrant,
    wrapping_info,
)
from semiopen.formats.licensing.license import License, terms_sha256
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.protocols import DEMAND_PROTOCOL, Offer, agree, enclave_release_protocols
from semiopen.formats.signing import PublicKey, SigningKey
from semiopen.runtime.enclave.attestation.attesters import Attester
from semiopen.runtime.enclave.lease.tls import TlsIdentity, new_identity

_NO_DEMAND = Demand(used_tokens=0, wanted_tokens=0)


@dataclass(frozen=True)
class Identity:
    """All that is fixed when an enclave starts."""

    package: SignedPackage
    root: PublicKey
    license: License | None
    attester: Attester
    tls: TlsIdentity = field(default_factory=new_identity)
    key: SigningKey = field(default_factory=SigningKey.generate)

    def __post_init__(self) -> None:
        self.package.require_signer(self.root, "the enclave's root key")
        if self.license is not None:
            self.license.require_covers(self.package)


@dataclass(frozen=True)
class ReleasedKey:
    granted: SignedGrant
    grant: Grant
    key: bytes = field(repr=False)


def agreed_protocol(challenge: bytes, what: str, is_simulated: bool) -> int:
    """The version in which to answer a challenge. Raises ProtocolError if there is none."""
    offered = Offer.parse(challenge, what).protocols
    return agree("enclave", enclave_release_protocols(is_simulated), "broker", offered)


class KeyRequest:
    def __init__(
        self,
        identity: Identity,
        challenge: bytes,
        unused_tokens: int = 0,
        demand: Demand = _NO_DEMAND,
    ) -> None:
        is_simulated = identity.attester.tee == SIMULATED
        protocol = agreed_protocol(challenge, "The vendor's challenge", is_simulated)
        private_key = X25519PrivateKey.generate()
        self._private_key: X25519PrivateKey | None = private_key
        self._root = identity.root
        package, license = identity.package, identity.license
        claims = Claims(
            nonce=Challenge.parse(challenge, "The vendor's challenge").nonce,
            hpke_key=private_key.public_key().public_bytes_raw(),
            package_id=package.manifest.package_id,
            seal_id=package.manifest.seal_id,
            manifest_sha256=package.manifest_sha256,
            root_fingerprint=identity.root.fingerprint,
            license_sha256=terms_sha256(license.envelope) if license else None,
            tls_certificate_sha256=hashlib.sha256(identity.tls.certificate).hexdigest(),
            enclave_key=identity.key.public.der,
            unused_tokens=unused_tokens,
            demand=demand if protocol >= DEMAND_PROTOCOL else None,
        )
        proof = HolderProof(request_sha256=claims.request_sha256)
        self.request = Request(
            protocol=protocol,
            claims=claims,
            evidence=identity.attester.attest(claims.report_data),
            terms=license.envelope if license else None,
            holder_proof=license.holder.sign(proof) if license else None,
        )

    def accept(self, answer_bytes: bytes) -> ReleasedKey:
        if self._private_key is None:
            raise GrantError("This request has been answered already.")
        answer = Answer.parse(answer_bytes, "The vendor's answer", is_carried=True)
        if answer.granted is None:
            raise RefusalError(answer.failures, "`semiopen doctor` may say what to do.")
        grant = answer.granted.open(self._root, time.time())
        claims = self.request.claims
        for name, asked, given in (
            ("request", claims.request_sha256, grant.request_sha256),
            ("licence", claims.license_sha256, grant.license_sha256),
            ("kind of lease", claims.license_sha256 is None, grant.lease is None),
            ("package", claims.package_id, grant.package_id),
            ("seal", claims.seal_id, grant.seal_id),
            ("kind of TEE", self.request.evidence.tee, grant.tee),
            ("TLS certificate", claims.tls_certificate_sha256, grant.tls_certificate_sha256),
        ):
            if asked != given:
                raise GrantError(f"The grant is for another {name}.")
        # As signed, with any fields that this release does not know.
        fields = parse_json_object(answer.granted.grant.unverified_payload, "The grant")
        info = wrapping_info(self.request.protocol, fields)
        try:
            key = KEY_WRAPPING.decrypt(grant.wrapped_key, self._private_key, info)
        except InvalidTag:
            raise GrantError(
                "The key in the grant was not wrapped for this enclave, on these terms."
            ) from None
        self._private_key = None
        return ReleasedKey(answer.granted, grant, key)
