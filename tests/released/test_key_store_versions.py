"""Version 2 of the key store, with a root in an HSM and two unfinished seals."""

import shutil

from semiopen import KeyStore
from semiopen.vendor_sdk.keys.hsm import access
from semiopen.vendor_sdk.keys.hsm.uri import KeyUri
from support.paths import TESTS


def test_it_opens_as_it_was_written(new_home):
    for path in shutil.copytree(TESTS / "vectors/keystore-v2", new_home / "keys").iterdir():
        path.chmod(0o600)
    keyring, catalog = KeyStore()._keyring, KeyStore().catalog()
    assert keyring.roles() == {catalog.signer: "builder"}
    uri = access.as_remembered(new_home, catalog.signer, catalog.hsm_roots[catalog.signer].uri)
    module, pin_file = "/usr/lib/softhsm/libsofthsm2.so", "/etc/semiopen/pin"
    assert uri == KeyUri({"token": "my vendor"}, "sample", b"\1", module, pin_file)
    assert (list(catalog.seals), list(catalog.unfinished)) == (["11" * 16, "22" * 16], ["33" * 16])
    for digit in (1, 2, 3):
        assert keyring.seal(str(digit) * 32)[1] == bytes([digit]) * 32
