"""The enclave's real side of key release, without the rest of an enclave."""

from semiopen.formats.licensing.key_release import Challenge, HolderProof, Statement, Usage
from semiopen.formats.licensing.license import read_license
from semiopen.formats.package.signed import open_package
from semiopen.runtime.enclave.attestation.attesters import SimulatedAttester
from semiopen.runtime.enclave.lease.key_request import Identity, KeyRequest
from semiopen.vendor_sdk.granting.granter import Granter


def granter_of(licensing):
    return Granter(licensing._home, download=False)


class Asker:
    def __init__(self, site, license_path, attester=None, ledger=None):
        package, self.license = open_package(site.package), read_license(license_path)
        attester = attester or SimulatedAttester()
        self.identity = Identity(package, package.manifest.root, self.license, attester)
        self.granter = granter_of(ledger or site.ledger)

    def request(self, unused=0, nonce=None):
        """In protocol 2, which gets a whole lease."""
        challenge = Challenge(nonce=nonce or self.granter.challenge().nonce, protocols=[2])
        return KeyRequest(self.identity, challenge.to_bytes(), unused)

    def lease(self, **options):
        pending = self.request(**options)
        return pending.accept(self.granter.decide(pending.request).to_bytes()).grant.lease

    def failed_checks(self, request=None, **options):
        answer = self.granter.decide(request or self.request(**options).request)
        assert (answer.granted is None) == bool(answer.failures)
        return [failure.check for failure in answer.failures]

    def statement(self, used):
        license_id = self.license.terms.license_id
        usage = self.identity.key.sign(Usage(license_id=license_id, used_tokens=used))
        return Statement(license_id=license_id, usage=usage)


def with_claims(asker, **claims):
    """A request that is consistent in itself, as a customer could forge a simulated one."""
    request = asker.request().request
    changed = request.claims.model_copy(update=claims)
    return request.model_copy(
        update={
            "claims": changed,
            "evidence": asker.identity.attester.attest(changed.report_data),
            "holder_proof": asker.license.holder.sign(
                HolderProof(request_sha256=changed.request_sha256)
            ),
        }
    )
