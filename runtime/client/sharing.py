"""Which enclave a model uses, and sharing it within a process."""

import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.home import home_folder
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import License
from semiopen.formats.package.signed import SignedPackage
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.child_enclave import ChildEnclave
from semiopen.runtime.client.remote_enclaves import RemoteEnclaves


@dataclass(frozen=True)
class Access:
    """The caller's connection files and licence, checked against a package."""

    remote: RemoteEnclaves | None
    license: tuple[Path, License] | None

    @classmethod
    def in_use(cls, package: SignedPackage) -> "Access | None":
        """That of a model of this package which this process has loaded and still holds."""
        with _lock:
            newest_first = reversed(list(_accesses.values()))
            wanted = (package.manifest_sha256, home_folder())
            return next((a for key, a in newest_first if key == wanted and a.names_signer), None)

    @property
    def names_signer(self) -> bool:
        """A connection file and a licence each hold a root key, which has matched the signer."""
        return bool(self.remote or self.license)


_clients: "weakref.WeakValueDictionary[Hashable, EnclaveClient]" = weakref.WeakValueDictionary()
_accesses: "weakref.WeakKeyDictionary[EnclaveClient, tuple[Hashable, Access]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


@contextmanager
def shared_client(package: SignedPackage, access: Access) -> Iterator[EnclaveClient]:
    """One client for each seal and way to it, for as long as a model in this process uses it.

    A child enclave starts beside the block, and the client is connected when the block ends.
    """
    client, is_new = _find_or_start(package, access)
    has_loaded = False
    try:
        yield client
        has_loaded = True
        client.connect()
    except BaseException:
        # A traceback can keep the client alive, and a retry must see the settings as mended.
        if is_new or has_loaded:
            _forget(client)
        if is_new:
            client.close()  # Its lease may be all that the licence has left.
        raise


def _forget(client: EnclaveClient) -> None:
    with _lock:
        _accesses.pop(client, None)
        for key in [key for key, each in _clients.items() if each is client]:
            del _clients[key]


def _find_or_start(package: SignedPackage, access: Access) -> tuple[EnclaveClient, bool]:
    endpoints = tuple(access.remote.endpoints()) if access.remote else ()
    grantor = access.license[1].terms.license_id if access.license else home_folder()
    key = (package.manifest_sha256, endpoints or grantor)
    with _lock:
        client = _clients.get(key)
        is_new = client is None
        if client is None:
            locator = access.remote or ChildEnclave(package, access.license)
            client = _clients[key] = EnclaveClient(locator)
            _accesses[client] = (package.manifest_sha256, home_folder()), access
            if not endpoints or any(each.expected.tee == SIMULATED for each in endpoints):
                warnings.warn(
                    "The enclave is simulated: it protects nothing from its machine's owner.",
                    SemiOpenWarning,
                    stacklevel=7,
                )
        return client, is_new
