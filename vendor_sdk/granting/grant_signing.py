"""What every granter does: the checks that need no licence, and signing the grant."""

from dataclasses import dataclass, field
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from semiopen.formats.errors import FormatError
from semiopen.formats.licensing.key_release import (
    KEY_WRAPPING,
    Answer,
    Check,
    Claims,
    Failure,
    Grant,
    Lease,
    Request,
    SignedGrant,
    wrapping_info,
)
from semiopen.formats.signing import SigningKey
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import GrantKeyRecord, SealRecord


class Failures(list[Failure]):
    def require(self, check: Check, passed: object, reason: str) -> None:
        if not passed:
            self.append(Failure(check=int(check), reason=reason))

    def answer(self) -> Answer:
        return Answer(failures=sorted(self, key=lambda failure: failure.check))


@dataclass(frozen=True)
class SealKeys:
    record: SealRecord
    grant_key: SigningKey
    certified: GrantKeyRecord
    content_key: bytes = field(repr=False)

    @classmethod
    def load(cls, keyring: Keyring, seal_id: str) -> Self | None:
        """None if the seal is retired."""
        if (contents := keyring.read_unless_retired(seal_id)) is None:
            return None
        record = contents.catalog.seals[seal_id]
        return cls(record, *keyring.grant_key(record.root, contents), contents.secrets[seal_id])

    def check(self, claims: Claims, failures: Failures) -> None:
        record = self.record
        failures.require(
            Check.ROOT, claims.root_fingerprint == record.root, "The enclave pins another root key."
        )
        failures.require(
            Check.PACKAGE,
            (claims.package_id, claims.seal_id, claims.manifest_sha256)
            == (record.package_id, record.seal_id, record.manifest_sha256),
            "The package is not the one that this key sealed.",
        )

    def grant(self, request: Request, lease: Lease | None, now: int) -> Answer:
        claims = request.claims
        terms = Grant(
            request_sha256=claims.request_sha256,
            license_sha256=claims.license_sha256,
            package_id=self.record.package_id,
            seal_id=self.record.seal_id,
            tee=request.evidence.tee,
            tls_certificate_sha256=claims.tls_certificate_sha256,
            lease=lease,
            issued_at=now,
            wrapped_key=b"",
        )
        info = wrapping_info(request.protocol, terms.model_dump(mode="json"))
        try:
            recipient = X25519PublicKey.from_public_bytes(claims.hpke_key)
            wrapped_key = KEY_WRAPPING.encrypt(self.content_key, recipient, info)
        except ValueError:
            raise FormatError("The request's hpke_key is not a usable X25519 key.") from None
        grant = terms.model_copy(update={"wrapped_key": wrapped_key})
        signed = SignedGrant(
            grant=self.grant_key.sign(grant), certificate=self.certified.certificate
        )
        return Answer(granted=signed)
