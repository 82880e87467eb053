"""An enclave's side of its leases, with its own count of what it holds and has used."""

from semiopen.formats.licensing.key_release import Challenge, Demand
from semiopen.runtime.enclave.lease.key_request import KeyRequest
from support.requests import Asker


class Metered(Asker):
    def __init__(self, site, license_path, protocol=3, **options):
        super().__init__(site, license_path, **options)
        self.protocol, self.held, self.used = protocol, 0, 0

    def request(self, wanted=0, nonce=None):
        nonce = nonce or self.granter.challenge().nonce
        challenge = Challenge(nonce=nonce, protocols=[self.protocol]).to_bytes()
        demand = Demand(used_tokens=self.used, wanted_tokens=wanted)
        return KeyRequest(self.identity, challenge, self.held, demand)

    def renew(self, use=0, **options):
        """Returns what it holds afterwards."""
        self.use(use)
        self.held += self.lease(**options).tokens
        return self.held

    def use(self, tokens):
        assert tokens <= self.held
        self.held, self.used = self.held - tokens, self.used + tokens

    def stop(self, use=0):
        self.use(use)
        return self.granter.settle(self.statement(self.used))


def counts(licensing, name=None, **period):
    (usage,) = licensing.usage(name, **period)
    return usage.used_tokens, usage.leased_tokens, usage.lost_tokens, usage.tokens_left
