"""Who signed a package, and whether it is as they signed it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from semiopen.formats.files import StrPath
from semiopen.formats.home import is_own_root
from semiopen.formats.manifest import Manifest
from semiopen.formats.package import SignedPackage, open_package
from semiopen.formats.signing import read_public_key
from semiopen.runtime.hub import HUB_OPTIONS, package_folder

Signer = Literal["trusted", "unchecked"]


@dataclass(frozen=True)
class Verification:
    manifest: Manifest
    signer: Signer
    fingerprint: str
    open_weights: Literal["vendor", "derived"]
    failures: list[str]

    @property
    def ok(self) -> bool:
        return not self.failures


def check_signer(package: SignedPackage, vendor_key: StrPath | None) -> Signer:
    """Raises if the signer contradicts `vendor_key`, which defaults to SEMIOPEN_VENDOR_KEY."""
    if vendor_key is None:
        vendor_key = os.environ.get("SEMIOPEN_VENDOR_KEY") or None
    if vendor_key is None:
        return "trusted" if is_own_root(package.manifest.root) else "unchecked"
    package.require_signer(read_public_key(vendor_key), f"the vendor key {vendor_key}")
    return "trusted"


def unchecked_signer(package: SignedPackage) -> str:
    return (
        f"The signer, {package.manifest.root.fingerprint}, is unchecked: anyone could have made "
        "this package. Give the vendor's public key as vendor_key or --vendor-key."
    )


def verify(
    package: StrPath, *, vendor_key: StrPath | None = None, **hub_options: Any
) -> Verification:
    """Check a package's signer and every file. Needs no secret.

    Changed files and an unchecked signer are listed in `failures`. A bad signature, or a signer
    that contradicts `vendor_key`, raises.
    """
    signed = open_package(_fetch(package, hub_options, whole=True))
    signer = check_signer(signed, vendor_key)
    failures = signed.file_failures()
    if signer == "unchecked":
        failures.append(unchecked_signer(signed))
    return Verification(
        signed.manifest, signer, signed.manifest.root.fingerprint, "vendor", failures
    )


def inspect(package: StrPath, **hub_options: Any) -> Manifest:
    """What a package says of itself. Reads no weights, and does not establish who made it."""
    return open_package(_fetch(package, hub_options, whole=False)).manifest


def _fetch(package: StrPath, hub_options: dict[str, Any], *, whole: bool) -> Path:
    if unknown := sorted(hub_options.keys() - HUB_OPTIONS):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return package_folder(package, hub_options, whole=whole)
