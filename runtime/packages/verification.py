"""`verify` and `inspect`: looking at a package without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

from semiopen.formats.errors import SourceError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.file_faults import (
    remedies,
)
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.signed import DERIVED_FILE, SignedPackage, open_package
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.runtime.packages.download import fetch_package
from semiopen.runtime.packages.opening import LoadOptions, Requirement, open_for_use
from semiopen.runtime.packages.signer import SignerTrust, unchecked_signer


@dataclass(frozen=True)
class Verification:
    """What `verify` found.

    `signer` says whether the key with this `fingerprint` is one that you gave or own.
    `open_weights` is "derived" for a saved fine-tune. `failures` has a sentence for each fault,
    and `hint` says what would mend the files among them.
    """

    manifest: Manifest
    signer: SignerTrust
    fingerprint: str
    open_weights: Literal["vendor", "derived"]
    failures: list[str]
    hint: str | None = None

    @property
    def ok(self) -> bool:
        """The package can be trusted, since nothing failed."""
        return not self.failures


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


def verify(
    package: StrPath,
    *,
    vendor_key: StrPath | None = None,
    allow_derived: bool = False,
    license: StrPath | None = None,
    enclave: StrPath | Sequence[StrPath] | None = None,
    **hub_options: Unpack[HubOptions],
) -> Verification:
    """Check the signer and every file of `package`, a folder or a hub repo. No secret is needed.

    The signer is trusted if it is the public key in the file `vendor_key`, or the root key in a
    `license` file or in an `enclave`'s connection file. Changed files, an unchecked signer and,
    without `allow_derived`, someone else's fine-tune are listed in the result's `failures`. A bad
    signature raises an error, and so does a key or file that is for another package.
    """
    tolerated = {Requirement.HAS_ENCLAVE, Requirement.FINE_TUNE}
    if enclave is None and license is None:  # The environment's may be for another package.
        tolerated |= {Requirement.OWN_FILES, Requirement.LICENSE, Requirement.ENCLAVE}
    options = LoadOptions.read(enclave, license, vendor_key, allow_derived)
    opened = open_for_use(package, options, Hub(**hub_options), tolerated=tolerated)
    manifest, faults = opened.signed.manifest, opened.file_faults()
    failures = [fault.sentence for fault in faults]
    failures += [
        str(each.error) for each in opened.failures if each.requirement is Requirement.FINE_TUNE
    ]
    if opened.signer == "unchecked":
        failures.append(unchecked_signer(opened.signed))
    return Verification(
        manifest,
        opened.signer,
        manifest.root.fingerprint,
        "derived" if opened.derived else "vendor",
        failures,
        remedies(faults) or None,
    )


def inspect(package: StrPath, **hub_options: Unpack[HubOptions]) -> Manifest:
    """Return the manifest of `package`, a folder or a hub repo: what it says of itself.

    This reads no weights, and does not establish who made the package. `verify` does that.
    """
    return fetch_package(package, Hub(**hub_options), whole=False).manifest
