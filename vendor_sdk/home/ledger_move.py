"""`ledger move`."""

from semiopen.formats.errors import LicenseError
from semiopen.formats.files import StrPath
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.ledger.databases.choice import is_absent
from semiopen.vendor_sdk.ledger.ledger import Ledger
from semiopen.vendor_sdk.ledger.moving import move


def move_ledger(destination: str, *, home: StrPath | None = None, ledger: str | None = None) -> int:
    """Move a whole ledger to another database, and return how many licences it holds.

    The old one is then closed, so a broker that still uses it refuses to grant. If the move is cut
    short, call this again with the same arguments.

    Args:
        destination: This is the URL of an empty PostgreSQL database, or `home` for the SQLite file
            in the home.
        home: This folder holds the keys. By default it is SEMIOPEN_HOME.
        ledger: The ledger is now in the PostgreSQL database at this URL. By default it is
            SEMIOPEN_LEDGER, and without that it is the file in the home.
    """
    vendor = Home(home, ledger=ledger)
    # Someone who has set the variable ahead of the move means the home's file.
    url = None if ledger is None and vendor.ledger_url == destination else vendor.ledger_url
    if is_absent(vendor.folder, url):
        raise LicenseError(
            f"There is no ledger in {vendor.folder}.",
            "Check SEMIOPEN_HOME. A new ledger needs no move: it is made where --ledger says.",
        )
    source, target = (
        Ledger(vendor.folder, each, vendor.find_root, may_be_closed=True)
        for each in (url, destination)
    )
    return move(source, target)
