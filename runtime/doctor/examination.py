"""The order of an examination, and its checks of the install, the package and enclaves."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from semiopen.formats.files import StrPath
from semiopen.formats.home import is_own_root
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.package.file_faults import FETCH_AGAIN
from semiopen.formats.package.file_kinds import has_tokenizer
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.wire.connection_file import read_connection_file
from semiopen.runtime.client.remote_enclaves import enclave_status, require_under
from semiopen.runtime.doctor.findings import Diagnosis, Finding, Notes
from semiopen.runtime.doctor.license_checks import check_brokers, check_statements, check_terms
from semiopen.runtime.doctor.tee_checks import SIMULATED_WARNING, check_machine
from semiopen.runtime.enclave.lease.local_grants import LocalGrantSource
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.runtime.packages.download import existing_folder
from semiopen.runtime.packages.opening import LoadOptions, OpenedPackage, Requirement, open_for_use
from semiopen.runtime.packages.signer import unchecked_signer

_LIBRARIES = ("semiopen", "torch", "transformers")
_ASK_AGAIN = "Ask the vendor for the file again."
# Fetching a package that loading would refuse would displace the copy that loads offline.
_WRONG_PACKAGE = {Requirement.VENDOR_KEY, Requirement.LICENSE, Requirement.ENCLAVE}


def doctor(
    package: StrPath | None = None,
    *,
    license: StrPath | None = None,
    enclave: StrPath | Sequence[StrPath] | None = None,
    vendor_key: StrPath | None = None,
    allow_derived: bool = False,
    broker: str | None = None,
    **hub_options: Unpack[HubOptions],
) -> Diagnosis:
    """Examine what `from_pretrained` would be given, and report every fault that can be seen.

    The arguments mean what they do there, and each may be left out. This asks each of the
    licence's brokers, or the one at the URL `broker`, how the licence stands. It spends no tokens.
    """
    hub = Hub(**hub_options)
    options = LoadOptions.read(enclave, license or None, vendor_key, allow_derived)
    found: list[Finding] = []
    _check_install(Notes("install", found))

    opened = licensed = None
    if options.license is not None:
        with Notes("license", found).catching(_ASK_AGAIN):
            licensed = read_license(options.license)
    if package is not None:
        with Notes("package", found).catching(FETCH_AGAIN):
            tolerated = (
                set(Requirement) if existing_folder(package) else set(Requirement) - _WRONG_PACKAGE
            )
            opened = open_for_use(package, options, hub, tolerated=tolerated)
            _check_package(Notes("package", found), opened)
    elif vendor_key is not None:
        Notes("package", found).warning("The vendor's key is checked only against a package.")
    if licensed:
        seal_id = _seal_to_ask_for(Notes("license", found), licensed, opened)
        standing = check_brokers(Notes("broker", found), licensed, seal_id, broker)
        check_terms(Notes("license", found), licensed, standing, bool(options.enclaves))
        check_statements(Notes("license", found), licensed)
    for path in options.enclaves:
        with Notes("enclave", found).catching("Ask its operator for a fresh connection file."):
            _check_enclave(found, path, opened, licensed)
    if not options.enclaves:
        if opened and options.license is None:
            _check_own_keys(Notes("license", found), opened.signed)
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


def _check_package(notes: Notes, opened: OpenedPackage) -> None:
    package, manifest, derived = opened.signed, opened.signed.manifest, opened.derived
    with notes.catching("Check the vendor's key file."):
        opened.require(Requirement.VENDOR_KEY)
        if opened.signer == "unchecked" and not (opened.options.license or opened.options.enclaves):
            notes.warning(unchecked_signer(package))
    faults = opened.file_faults()
    for fault in faults:
        notes.problem(fault.sentence, fault.remedy)
    if not faults:
        what = "A fine-tune of " * bool(derived) + f"{manifest.name} {manifest.version}"
        notes.ok(f"{what}, under seal {manifest.seal_id}, is intact.")
        if not has_tokenizer(package.folder):
            notes.warning(
                "It has no tokenizer, so it takes token ids but no text.",
                "Ask the vendor for a package that has one.",
            )
    opened.require(Requirement.FINE_TUNE)


def _seal_to_ask_for(notes: Notes, license: License, opened: OpenedPackage | None) -> str:
    """The package's, unless the licence does not cover it, which is then noted."""
    if opened:
        with notes.catching("Check that it is the right file."):
            opened.require(Requirement.LICENSE)
            return opened.signed.manifest.seal_id
    return license.terms.seal_ids[-1]


def _check_enclave(
    found: list[Finding], path: Path, opened: OpenedPackage | None, license: License | None
) -> None:
    notes = Notes("enclave", found)
    file = read_connection_file(path)
    with notes.catching("Check that it is the right file."):
        if opened:
            opened.require(Requirement.ENCLAVE, connection_file=path)
        require_under(license, file, path)
    status = enclave_status(path)
    notes.ok(f"{path} serves {status.name} {status.version}, with the {status.engine} engine.")
    hint = "Ask the vendor to renew the licence, or mend the cause that is named."
    if status.is_out_of_tokens:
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
