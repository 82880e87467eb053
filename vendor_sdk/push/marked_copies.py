"""What a push would let a repo's readers see of other customers' copies."""

from collections.abc import Mapping

from semiopen.formats.errors import KeyStoreError
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import SignedPackage
from semiopen.vendor_sdk.home.copies import TWO_COPIES, copy_name, is_marked_for_some, is_other_copy
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.records import Catalog


def copy_warnings(
    package: SignedPackage, earlier: Mapping[str, SignedPackage], is_private: bool
) -> list[str]:
    """`earlier` has the package in each commit of the repo."""
    try:
        catalog = Home().keyring.catalog()
    except KeyStoreError:  # A push needs no keys, and the signed digests still tell copies apart.
        catalog = Catalog()
    seal_id, messages = package.manifest.seal_id, []
    own = copy_name(catalog, seal_id)
    if seal_id in catalog.marks and not is_private:
        messages.append(f"Anyone can read this repo and leak {own}, which would name them.")
    elif seal_id not in catalog.marks and is_marked_for_some(catalog, seal_id):
        messages.append(
            f"This is {own}, of which customers have marked copies. Let none of them read this "
            "repo, since no leak of it can be traced."
        )
    for commit, other in earlier.items():
        other_id = other.manifest.seal_id
        is_known = is_other_copy(catalog, seal_id, other_id)
        is_same_package = other.manifest.package_id == package.manifest.package_id
        if is_known or (is_same_package and _open_digests(other) != _open_digests(package)):
            which = copy_name(catalog, other_id) if is_known else "a differently marked copy"
            messages.append(
                f"The repo's readers can also fetch {which} of these weights, from commit "
                f"{commit[:12]}. {TWO_COPIES} Give each customer a repo of their own."
            )
            break
    return messages


def _open_digests(package: SignedPackage) -> set[str]:
    files = package.digests.items()
    return {
        digest for name, digest in files if name.endswith(".safetensors") and name != SHARD_FILE
    }
