"""A home remembers that its ledger is in PostgreSQL.

Otherwise a job that lacks the URL, as one run by cron may, would back up or bill from an empty
ledger, and report success.
"""

import contextlib
from pathlib import Path

from semiopen.formats.documents import Document
from semiopen.formats.errors import LicenseError
from semiopen.formats.files import read_capped, write_private
from semiopen.vendor_sdk.ledger.databases.choice import IN_THE_HOME

_NAME = "ledger-elsewhere.json"
_MAX_BYTES = 64 << 10


class _Elsewhere(Document):
    FORMAT = "semiopen.ledger-elsewhere"

    where: str


def remember(home: Path, url: str, where: str) -> None:
    """After a ledger was opened by name. A home that cannot be written can still be read."""
    path, data = home / _NAME, _Elsewhere(where=where).to_bytes(indent=1)
    with contextlib.suppress(OSError):
        if url == IN_THE_HOME:
            path.unlink()
        elif not path.exists() or read_capped(path, _MAX_BYTES) != data:
            write_private(path, data)


def refuse_if_elsewhere(home: Path) -> None:
    """For a caller that named no ledger, in a home whose own file has no licence."""
    if (path := home / _NAME).exists():
        where = _Elsewhere.parse(read_capped(path, _MAX_BYTES), str(path)).where
        raise LicenseError(
            f"The home {home} has been using the ledger at {where}.",
            f"Name it in SEMIOPEN_LEDGER or with --ledger. `--ledger {IN_THE_HOME}` goes back to "
            "the home's own file.",
        )
