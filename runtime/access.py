"""Which enclave a model uses, and sharing it within a process."""

import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import LicenseError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import home_folder
from semiopen.formats.license import License, read_license
from semiopen.formats.package import SignedPackage
from semiopen.formats.release import SIMULATED
from semiopen.runtime.arguments import as_list
from semiopen.runtime.child_enclave import ChildEnclave
from semiopen.runtime.client import EnclaveClient
from semiopen.runtime.remote_enclave import RemoteEnclaves


def connection_files(enclave: StrPath | Sequence[StrPath] | None) -> list[Path]:
    in_environment = os.environ.get("SEMIOPEN_ENCLAVE", "").split(os.pathsep)
    files: list[StrPath] = as_list(in_environment if enclave is None else enclave)
    if enclave is not None and not (files and all(files)):
        raise SemiOpenError("enclave is empty.", "Give a connection file, or None.")
    return [user_path(file).absolute() for file in files if file]


@dataclass(frozen=True)
class Access:
    """The caller's connection files and licence, checked against a package."""

    remote: RemoteEnclaves | None
    license: tuple[Path, License] | None

    @classmethod
    def resolve(
        cls,
        package: SignedPackage,
        enclave: StrPath | Sequence[StrPath] | None,
        license: StrPath | None,
    ) -> "Access":
        paths = connection_files(enclave)
        if license is None:
            license = os.environ.get("SEMIOPEN_LICENSE") or None
        licensed = (
            None if license is None else (user_path(license).absolute(), read_license(license))
        )
        if licensed:
            licensed[1].require_covers(package)
            if not paths and not licensed[1].terms.is_simulated:
                raise LicenseError(
                    f"The licence is for {' or '.join(licensed[1].terms.tees)} hardware, "
                    "and no enclave was given.",
                    "In the vendor's VM, run `semiopen enclave serve PACKAGE --license "
                    "FILE --listen HOST:PORT`, and pass its connection file as enclave=.",
                )
        remote = (
            RemoteEnclaves(paths, package, licensed[1] if licensed else None) if paths else None
        )
        return cls(remote, licensed)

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
                    stacklevel=5,
                )
        return client, is_new
