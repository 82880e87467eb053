"""Who signed a package."""

from typing import Literal

from semiopen.formats.environment import setting
from semiopen.formats.files import StrPath
from semiopen.formats.home import is_own_root
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.vendor_key import read_public_key

SignerTrust = Literal["trusted", "unchecked"]


def check_signer(package: SignedPackage, vendor_key: StrPath | None) -> SignerTrust:
    """Raises if the signer contradicts `vendor_key`, which defaults to SEMIOPEN_VENDOR_KEY."""
    if vendor_key is None:
        vendor_key = setting("SEMIOPEN_VENDOR_KEY")
    if vendor_key is None:
        return "trusted" if is_own_root(package.manifest.root) else "unchecked"
    package.require_signer(read_public_key(vendor_key), f"the vendor key {vendor_key}")
    return "trusted"


def unchecked_signer(package: SignedPackage) -> str:
    return (
        f"The signer, {package.manifest.root.fingerprint}, is unchecked: anyone could have made "
        "this package. Give the vendor's public key, your licence or an enclave's connection file."
    )
