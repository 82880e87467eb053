"""A root's private half is needed only behind `Signer`."""

import semiopen
from semiopen.formats.signing import Signer
from semiopen.vendor_sdk.keys.keyring import Keyring
from support.requests import Asker


class Unexportable(Signer):
    def __init__(self, key, signed):
        self.public, self._sign, self._signed = key.public, key.signature_of, signed

    def signature_of(self, message):
        self._signed.append(message.split()[2].decode())
        return self._sign(message)


def test_a_root_that_only_signs_can_do_a_builders_work(site, as_builder, monkeypatch):
    stored, payload_types = Keyring._root_signer, []
    monkeypatch.setattr(
        Keyring, "_root_signer", lambda *given: Unexportable(stored(*given), payload_types)
    )
    site.package = semiopen.rekey(site.package, site.folder / "rekeyed").output
    semiopen.KeyStore().rotate()
    _, path = site.issue()
    assert len(set(payload_types)) == 4, "a package, a certificate, a licence and an export"
    assert semiopen.verify(site.package).ok
    assert Asker(site, path).lease().number == 1
