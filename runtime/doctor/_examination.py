"""The order of an examination, and its checks of the install, the package and enclaves."""

import contextlib
import importlib.metadata
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from semiopen.formats.connection_file import read_connection_file
from semiopen.formats.derived import RESTORE_AS_SAVED, open_derived
from semiopen.formats.errors import FormatError, SourceError
from semiopen.formats.files import StrPath
from semiopen.formats.home import is_own_root
from semiopen.formats.license import License, read_license
from semiopen.formats.package import FETCH_AGAIN, LOADER_WOULD_READ, SignedPackage, open_package
from semiopen.formats.release import SIMULATED
from semiopen.runtime.access import connection_files
from semiopen.runtime.doctor._findings import Diagnosis, Finding, Notes
from semiopen.runtime.doctor._license import check_broker, check_terms
from semiopen.runtime.doctor._tee import SIMULATED_WARNING, check_machine
from semiopen.runtime.enclave.grant_sources import LocalGrantSource
from semiopen.runtime.hub import check_hub_options, package_folder
from semiopen.runtime.remote_enclave import RemoteEnclaves, enclave_status, require_under
from semiopen.runtime.verification import (
    check_signer,
    file_failures,
    require_allowed,
    unchecked_signer,
)

_LIBRARIES = ("semiopen", "torch", "transformers")
_ASK_AGAIN = "Ask the vendor for the file again."


def doctor(
    package: StrPath | None = None,
    *,
    license: StrPath | None = None,
    enclave: StrPath | Sequence[StrPath] | None = None,
    vendor_key: StrPath | None = None,
    allow_derived: bool = False,
    broker: str | None = None,
    **hub_options: Any,
) -> Diagnosis:
    """Examine what `from_pretrained` would be given, and report every fault that can be seen.

    It asks the licence's broker, or `broker`, how the licence stands, and spends no tokens.
    """
    check_hub_options(hub_options)
    found: list[Finding] = []
    _check_install(Notes("install", found))
    license = license or os.environ.get("SEMIOPEN_LICENSE") or None
    files = connection_files(enclave)

    signed = licensed = None
    if license is not None:
        with Notes("license", found).catching(_ASK_AGAIN):
            licensed = read_license(license)
    if package is not None:
        with Notes("package", found).catching(FETCH_AGAIN):
            admit = partial(_require_wanted, vendor_key=vendor_key, license=licensed, files=files)
            signed = open_package(package_folder(package, hub_options, before_download=admit))
            is_named = bool(license or files)
            _check_package(Notes("package", found), signed, vendor_key, allow_derived, is_named)
    elif vendor_key is not None:
        Notes("package", found).warning("The vendor's key is checked only against a package.")
    if licensed:
        seal_id = _seal_to_ask_for(Notes("license", found), licensed, signed)
        standing = check_broker(Notes("broker", found), licensed, seal_id, broker)
        check_terms(Notes("license", found), licensed, standing, has_enclave=bool(files))
    for path in files:
        with Notes("enclave", found).catching("Ask its operator for a fresh connection file."):
            _check_enclave(found, path, signed, licensed)
    if not files:
        if signed and license is None:
            _check_own_keys(Notes("license", found), signed)
        check_machine(Notes("tee", found), licensed)
    return Diagnosis(found)


def _check_install(notes: Notes) -> None:
    versions = []
    for name in _LIBRARIES:
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            notes.problem(f"{name} is not installed.", "Install semiopen again, with pip.")
    notes.ok(f"{', '.join(versions)}.")


def _require_wanted(
    package: SignedPackage, vendor_key: StrPath | None, license: License | None, files: list[Path]
) -> None:
    """Fetching a package that loading would refuse would displace the copy that loads offline."""
    check_signer(package, vendor_key)
    if license:
        license.require_covers(package)
    with contextlib.suppress(SourceError, FormatError):  # Reported with the enclave.
        RemoteEnclaves(files, package, None)


def _check_package(
    notes: Notes,
    package: SignedPackage,
    vendor_key: StrPath | None,
    allow_derived: bool,
    has_other_pin: bool,
) -> None:
    manifest, derived = package.manifest, open_derived(package)
    with notes.catching("Check the vendor's key file."):
        if check_signer(package, vendor_key) == "unchecked" and not has_other_pin:
            notes.warning(unchecked_signer(package))
    failures = file_failures(package, derived)
    for failure in failures:
        mend = RESTORE_AS_SAVED if derived else FETCH_AGAIN
        notes.problem(failure, "Move it away." if failure.endswith(LOADER_WOULD_READ) else mend)
    if not failures:
        what = "A fine-tune of " * bool(derived) + f"{manifest.name} {manifest.version}"
        notes.ok(f"{what}, under seal {manifest.seal_id}, is intact.")
    if derived:
        require_allowed(derived, allow_derived)


def _seal_to_ask_for(notes: Notes, license: License, package: SignedPackage | None) -> str:
    """The package's, unless the licence does not cover it, which is then noted."""
    if package:
        with notes.catching("Check that it is the right file."):
            license.require_covers(package)
            return package.manifest.seal_id
    return license.terms.seal_ids[-1]


def _check_enclave(
    found: list[Finding], path: Path, package: SignedPackage | None, license: License | None
) -> None:
    notes = Notes("enclave", found)
    file = read_connection_file(path)
    with notes.catching("Check that it is the right file."):
        if package:
            RemoteEnclaves([path], package, None)
        require_under(license, file, path)
    status = enclave_status(path)
    notes.ok(f"{path} serves {status.name} {status.version}, with the {status.engine} engine.")
    hint = "Ask the vendor to renew the licence, or mend the cause that is named."
    if status.tokens_left == 0:
        notes.problem(f"Its lease has no tokens. {status.renewal or ''}".strip(), hint)
    elif status.renewal:
        notes.warning(f"Its lease has not been renewed. {status.renewal}", hint)
    for notice in status.notices.values():
        notes.warning(notice, hint)
    if status.tee == SIMULATED:
        Notes("tee", found).warning(SIMULATED_WARNING)
    else:
        Notes("tee", found).ok(f"The vendor granted this enclave its key as {status.tee}.")


def _check_own_keys(notes: Notes, package: SignedPackage) -> None:
    if not is_own_root(package.manifest.root):
        notes.problem(
            "There is no licence and no enclave, and this home did not pack the model.",
            "Give --license FILE or --enclave FILE, or set SEMIOPEN_LICENSE or SEMIOPEN_ENCLAVE.",
        )
        return
    with notes.catching("Check SEMIOPEN_HOME."):
        granter = LocalGrantSource(package.manifest.seal_id)
        granter.challenge()
        granter.exchange(b"")
        notes.ok("None is needed: this home's key store holds the seal's key.")
