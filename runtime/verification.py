"""Who signed a package, and whether it is as they signed it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from semiopen.formats.derived import DerivedPackage, open_derived, was_saved_here
from semiopen.formats.errors import IntegrityError, SemiOpenError, SourceError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import is_own_root
from semiopen.formats.manifest import Manifest
from semiopen.formats.package import DERIVED_FILE, SignedPackage, open_package
from semiopen.formats.signing import read_public_key
from semiopen.runtime.hub import check_hub_options, package_folder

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


def open_vendors_package(package: StrPath, command: str) -> SignedPackage:
    """A folder that `pack` or `rekey` wrote, for a command that takes nothing else."""
    folder = user_path(package).absolute()
    if not folder.is_dir():
        raise SourceError(
            f"There is no folder {package}.", "Give the folder that `semiopen pack` wrote."
        )
    if (folder / DERIVED_FILE).exists():
        raise SourceError(
            f"{package} is a saved fine-tune, and {command} takes only what the vendor signed.",
            "`semiopen reseal` moves a fine-tune to a new seal, and `hf upload` shares its folder.",
        )
    return open_package(folder)


def is_allowed(argument: bool, variable: str) -> bool:
    return argument is True or os.environ.get(variable, "").strip().lower() in ("1", "true", "yes")


def require_allowed(derived: DerivedPackage, allow_derived: bool) -> None:
    if not (is_allowed(allow_derived, "SEMIOPEN_ALLOW_DERIVED") or was_saved_here(derived.sha256)):
        raise IntegrityError(
            f"{derived.signed.folder} is a fine-tune that this user did not save, and the vendor's "
            "signature does not cover its open weights.",
            "If you trust whoever gave it to you, pass allow_derived=True, or set "
            "SEMIOPEN_ALLOW_DERIVED=1.",
        )


def unchecked_signer(package: SignedPackage) -> str:
    return (
        f"The signer, {package.manifest.root.fingerprint}, is unchecked: anyone could have made "
        "this package. Give the vendor's public key as vendor_key or --vendor-key."
    )


def file_failures(package: SignedPackage, derived: DerivedPackage | None) -> list[str]:
    failures = (derived or package).file_failures()
    if derived and not failures:
        from semiopen.runtime.options import checked_derived_config  # It brings in torch.

        try:
            checked_derived_config(derived)
        except SemiOpenError as error:
            failures.append(str(error))
    return failures


def verify(
    package: StrPath,
    *,
    vendor_key: StrPath | None = None,
    allow_derived: bool = False,
    **hub_options: Any,
) -> Verification:
    """Check a package's signer and every file. Needs no secret.

    Changed files, an unchecked signer and someone else's fine-tune are listed in `failures`. A bad
    signature, or a signer that contradicts `vendor_key`, raises.
    """
    signed = open_package(_fetch(package, hub_options, whole=True))
    signer = check_signer(signed, vendor_key)
    derived = open_derived(signed)
    failures = file_failures(signed, derived)
    if derived:
        try:
            require_allowed(derived, allow_derived)
        except SemiOpenError as error:
            failures.append(str(error))
    if signer == "unchecked":
        failures.append(unchecked_signer(signed))
    fingerprint = signed.manifest.root.fingerprint
    return Verification(
        signed.manifest, signer, fingerprint, "derived" if derived else "vendor", failures
    )


def inspect(package: StrPath, **hub_options: Any) -> Manifest:
    """What a package says of itself. Reads no weights, and does not establish who made it."""
    return open_package(_fetch(package, hub_options, whole=False)).manifest


def _fetch(package: StrPath, hub_options: dict[str, Any], *, whole: bool) -> Path:
    check_hub_options(hub_options)
    return package_folder(package, hub_options, whole=whole)
