"""Enclaves that `semiopen enclave serve` runs, found through their connection files."""

import contextlib
import copy
from collections.abc import Sequence
from pathlib import Path

from semiopen.formats.errors import EnclaveError, LicenseError, SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import License
from semiopen.formats.package.signed import ExpectedPackage, SignedPackage
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.connection_file import ConnectionFile, read_connection_file
from semiopen.formats.wire.frames import Status
from semiopen.runtime.client.connection import Endpoint, Expectation, connect_to_first


def _root(path: StrPath, file: ConnectionFile) -> PublicKey:
    return PublicKey.load(file.root_key, f"The root key in {path}")


def _endpoints(path: StrPath, file: ConnectionFile) -> list[Endpoint]:
    expected = Expectation(
        _root(path, file), file.package_id, file.seal_id, file.license_id, file.tee
    )
    return [Endpoint(address, expected, file.access_token) for address in file.addresses]


class RemoteEnclaves:
    reconnect_seconds = 60.0  # Long enough for a supervisor to restart one.

    def __init__(
        self, paths: Sequence[Path], package: SignedPackage, license: License | None
    ) -> None:
        self._package, self._license = package, license
        self._known = {path: _checked_endpoints(path, package, license) for path in paths}

    def endpoints(self, *, is_check: bool = False) -> list[Endpoint]:
        """A restart may have brought a new port, token or licence. The file is checked as it was
        at first, and may not turn hardware into a simulation.
        """
        for path, (known, *_) in self._known.items():
            with contextlib.suppress(SemiOpenError):
                current = _checked_endpoints(path, self._package, self._license)
                if current[0].expected.tee != SIMULATED or known.expected.tee == SIMULATED:
                    self._known[path] = current
        return [endpoint for endpoints in self._known.values() for endpoint in endpoints]

    def each(self) -> list["RemoteEnclaves"]:
        singles = [copy.copy(self) for _ in self._known]
        for single, (path, known) in zip(singles, self._known.items(), strict=True):
            single._known = {path: known}  # noqa: SLF001
        return singles

    def stop(self) -> None:
        """They belong to whoever started them."""


def _checked_endpoints(
    path: Path, package: SignedPackage, license: License | None
) -> list[Endpoint]:
    file = read_connection_file(path)
    require_runs(package, file, path)
    require_under(license, file, path)
    return _endpoints(path, file)


def require_runs(package: SignedPackage, file: ConnectionFile, path: Path) -> None:
    package.require_signer(_root(path, file), f"the root key in {path}")
    wanted = ExpectedPackage(
        file.name, file.version, file.package_id, (file.seal_id,), file.hub_revision
    )
    package.require_seal(wanted, f"The enclave of {path} runs")


def require_under(license: License | None, file: ConnectionFile, path: Path) -> None:
    if license and (
        (file.root_key, file.license_id) != (license.root.der, license.terms.license_id)
        or file.tee not in license.terms.tees
    ):
        raise LicenseError(
            f"The enclave of {path} does not run under the licence that was given.",
            "A client of a running enclave needs no licence: leave it out.",
        )


def enclave_status(connection_file: StrPath) -> Status:
    """Ask the enclave that wrote `connection_file` how much time and how many tokens it has."""
    endpoints = _endpoints(connection_file, read_connection_file(connection_file))
    with contextlib.closing(connect_to_first(endpoints)) as connection:
        status = connection.welcome.status
    if status is None:
        raise EnclaveError("The enclave sent no status.")
    # The status is the enclave's own word, and the vendor's grant has proved what was expected.
    for name in ("tee", "package_id", "seal_id"):
        if getattr(status, name) != getattr(endpoints[0].expected, name):
            raise EnclaveError(
                f"The enclave's status gives another {name} than its grant.", "Do not use it."
            )
    return status
