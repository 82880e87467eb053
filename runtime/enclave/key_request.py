"""The enclave's side of key release: one request, and only the answer to it, once."""

import hashlib
import time
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from semiopen.formats.errors import GrantError
from semiopen.formats.package import SignedPackage
from semiopen.formats.release import KEY_WRAPPING, Answer, Challenge, Claims, Request, SignedGrant
from semiopen.formats.signing import PublicKey
from semiopen.runtime.enclave.attesters import Attester


@dataclass(frozen=True)
class ReleasedKey:
    granted: SignedGrant
    key: bytes = field(repr=False)


class KeyRequest:
    def __init__(
        self,
        package: SignedPackage,
        root: PublicKey,
        tls_certificate: bytes,
        attester: Attester,
        challenge: bytes,
    ) -> None:
        package.require_signer(root, "the enclave's root key")
        private_key = X25519PrivateKey.generate()
        self._private_key: X25519PrivateKey | None = private_key
        self._root = root
        claims = Claims(
            nonce=Challenge.parse(challenge, "The vendor's challenge").nonce,
            hpke_key=private_key.public_key().public_bytes_raw(),
            package_id=package.manifest.package_id,
            seal_id=package.manifest.seal_id,
            manifest_sha256=package.manifest_sha256,
            root_fingerprint=root.fingerprint,
            license_sha256=None,
            tls_certificate_sha256=hashlib.sha256(tls_certificate).hexdigest(),
        )
        self.request = Request(claims=claims, evidence=attester.attest(claims.report_data))

    def accept(self, answer_bytes: bytes) -> ReleasedKey:
        if self._private_key is None:
            raise GrantError("This request has been answered already.")
        answer = Answer.parse(answer_bytes, "The vendor's answer")
        if answer.granted is None:
            reasons = " ".join(f"({f.check}) {f.reason}" for f in answer.failures)
            raise GrantError(f"The vendor refused to release the key. {reasons}")
        grant = answer.granted.open(self._root, time.time())
        claims = self.request.claims
        for name, asked, given in (
            ("request", claims.request_sha256, grant.request_sha256),
            ("licence", claims.license_sha256, grant.license_sha256),
            ("package", claims.package_id, grant.package_id),
            ("seal", claims.seal_id, grant.seal_id),
            ("kind of TEE", self.request.evidence.tee, grant.tee),
            ("TLS certificate", claims.tls_certificate_sha256, grant.tls_certificate_sha256),
        ):
            if asked != given:
                raise GrantError(f"The grant is for another {name}.")
        if grant.tokens is not None or grant.seconds is not None:
            raise GrantError("The grant sets limits that this enclave cannot enforce.")
        try:
            key = KEY_WRAPPING.decrypt(grant.wrapped_key, self._private_key, claims.wrapping_info)
        except InvalidTag:
            raise GrantError("The key in the grant was not wrapped for this enclave.") from None
        self._private_key = None
        return ReleasedKey(answer.granted, key)
