"""Finding a seal by what a vendor types: a package's folder, or the start of an id."""

from semiopen.formats.errors import LicenseError, MissingKeyError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.signed import open_package
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.prefixes import complete
from semiopen.vendor_sdk.keys.records import SealRecord


def seals_named(keyring: Keyring, package: StrPath) -> list[SealRecord]:
    named, seals = _id_of(keyring, package), keyring.catalog().seals.values()
    return [seal for seal in seals if named in (seal.seal_id, seal.package_id)]


def seal_named(keyring: Keyring, seal: StrPath) -> SealRecord:
    """For what cannot be undone. A package's id is refused, even if it has just one seal."""
    named = _id_of(keyring, seal)
    if (record := keyring.catalog().seals.get(named)) is None:
        raise LicenseError(f"{seal} is a package's id.", "Give the seal's, or its folder.")
    return record


def _id_of(keyring: Keyring, package: StrPath) -> str:
    folder = user_path(package)
    if folder.is_dir():
        return keyring.seal(open_package(folder).manifest.seal_id)[0].seal_id
    described = {}
    for seal in keyring.catalog().seals.values():
        described[seal.seal_id] = f"a seal of {seal.name} {seal.version}"
        described[seal.package_id] = f"the package {seal.name} {seal.version}"
    if (named := complete(str(package), described)) is None:
        raise MissingKeyError(
            f"{package} is neither a package's folder nor an id of this home's.",
            "`semiopen list` shows the ids.",
        )
    return named


def seal_in_use(keyring: Keyring, package: StrPath) -> SealRecord:
    """Never a guess among several, since each may be meant for another customer."""
    retired = keyring.catalog().retired
    seals = [seal for seal in seals_named(keyring, package) if seal.seal_id not in retired]
    if not seals:
        raise LicenseError(
            f"The seal of {package} is retired.", "`semiopen rekey` makes a new one."
        )
    if len(seals) > 1:
        raise LicenseError(
            f"Package {package} has {len(seals)} seals in use.",
            "Give the folder, or a seal id from `semiopen list`.",
        )
    return seals[0]
