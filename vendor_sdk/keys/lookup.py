"""Finding a seal by what a vendor types: a package's folder, a seal id or a package id."""

from semiopen.formats.errors import LicenseError, MissingKeyError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.signed import open_package
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.records import SealRecord


def seals_named(keyring: Keyring, package: StrPath) -> list[SealRecord]:
    folder = user_path(package)
    if folder.is_dir():
        return [keyring.seal(open_package(folder).manifest.seal_id)[0]]
    wanted = str(package).strip().lower()
    seals = [s for s in keyring.catalog().seals.values() if wanted in (s.seal_id, s.package_id)]
    if not seals:
        raise MissingKeyError(
            f"{package} is neither a package's folder nor an id of this home's.",
            "`semiopen list` shows the ids.",
        )
    return seals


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
