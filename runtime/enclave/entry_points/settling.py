"""`semiopen enclave settle`: sending what stopped enclaves have left, with none running."""

from semiopen.formats.errors import LicenseError, SourceError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import statements_folder
from semiopen.formats.licensing.license import read_license
from semiopen.runtime.enclave.lease.brokers import Brokers
from semiopen.runtime.enclave.lease.statements import Settlement


def send_statements(
    license: StrPath, folder: StrPath | None = None, *, broker: str | None = None
) -> Settlement:
    """Send the statements that a licence's enclaves kept because no broker took them.

    That returns their unused tokens, and is safe to repeat. They are in `folder`, by default
    `statements` in this user's home. `broker` is a URL to use in place of the licence's.
    """
    licensed = read_license(license)
    if not licensed.brokers_at(broker):
        raise LicenseError(
            "The licence names no broker.",
            "Send the exchange folder's statement-*.json to the vendor, or add --broker URL.",
        )
    if folder is not None and not user_path(folder).is_dir():
        raise SourceError(f"There is no folder {folder}.")
    kept_in = statements_folder() if folder is None else user_path(folder).resolve()
    return Brokers(license, licensed, broker, kept_in).send_kept()
