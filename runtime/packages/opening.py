"""Opening a package for use: the one sequence of checks behind everything that loads or tests one.

torch is needed only to check a fine-tune's config.
"""

import enum
import functools
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from semiopen.formats.arguments import as_list
from semiopen.formats.environment import is_switched_on, setting
from semiopen.formats.errors import IntegrityError, LicenseError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import is_own_root, was_saved_here
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.package.derived import RESTORE_AS_SAVED, DerivedPackage, open_derived
from semiopen.formats.package.file_faults import FETCH_AGAIN, SIGN_AGAIN, Fault, refuse_faults
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.wire.connection_file import read_connection_file
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.remote_enclaves import RemoteEnclaves, require_runs, require_under
from semiopen.runtime.client.sharing import Access, shared_client
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.download import fetching
from semiopen.runtime.packages.signer import SignerTrust, check_signer, unchecked_signer


@dataclass(frozen=True)
class LoadOptions:
    """What a user holds beside a package."""

    enclaves: tuple[Path, ...]  # Connection files.
    license: StrPath | None
    vendor_key: StrPath | None
    allow_derived: bool

    @classmethod
    def read(
        cls,
        enclave: StrPath | Sequence[StrPath] | None = None,
        license: StrPath | None = None,
        vendor_key: StrPath | None = None,
        allow_derived: bool = False,
    ) -> Self:
        """What is not given comes from the environment."""
        in_environment = (setting("SEMIOPEN_ENCLAVE") or "").split(os.pathsep)
        files: list[StrPath] = as_list(in_environment if enclave is None else enclave)
        if enclave is not None and not (files and all(files)):
            raise SemiOpenError("enclave is empty.", "Give a connection file, or None.")
        return cls(
            tuple(user_path(file).absolute() for file in files if file),
            setting("SEMIOPEN_LICENSE") if license is None else license,
            vendor_key,
            allow_derived is True or is_switched_on("SEMIOPEN_ALLOW_DERIVED"),
        )


class Requirement(enum.Enum):
    VENDOR_KEY = "The package is signed by the vendor's key, if that is given."
    OWN_FILES = "The licence and the connection files can be read, and go with each other."
    LICENSE = "The licence covers the package."
    ENCLAVE = "The enclave of a connection file runs the package."
    HAS_ENCLAVE = "A licence for hardware comes with an enclave."
    FINE_TUNE = "A fine-tune is the user's own, or is allowed."


@dataclass(frozen=True)
class Unmet:
    requirement: Requirement
    error: SemiOpenError
    connection_file: Path | None


def open_for_use(
    source: StrPath,
    options: LoadOptions,
    hub: Hub,
    subfolder: str = "",
    *,
    tolerated: Collection[Requirement] = (),
) -> "OpenedPackage":
    """Raise the first failure that is not `tolerated`, where possible before weights are fetched.

    Files are hashed later, by `file_faults` or `connect`.
    """
    required = [requirement for requirement in Requirement if requirement not in tolerated]
    with fetching(source, hub, subfolder) as signed:
        opened = OpenedPackage(signed, options)
        opened.require(*required)
    opened.check_fine_tune()
    opened.require(*required)
    return opened


class OpenedPackage:
    """A signed package, and how it stands against what its user holds."""

    def __init__(self, signed: SignedPackage, options: LoadOptions) -> None:
        self.signed, self.options = signed, options
        self.failures: list[Unmet] = []
        self.signer: SignerTrust = "unchecked"
        self._license: License | None = None
        with self._checking(Requirement.VENDOR_KEY):
            self.signer = check_signer(signed, options.vendor_key)
        self._check_license()
        for path in options.enclaves:
            self._check_enclave(path)
        # A licence and a connection file each hold a root key, which has now matched the signer.
        if (self._license or options.enclaves) and not self.failures:
            self.signer = "trusted"
        with self._checking(Requirement.HAS_ENCLAVE):
            if self._license and not (options.enclaves or self._license.terms.is_simulated):
                raise LicenseError(
                    f"The licence is for {' or '.join(self._license.terms.tees)} hardware, "
                    "and no enclave was given.",
                    "In the vendor's VM, run `semiopen enclave serve PACKAGE --license "
                    "FILE --listen HOST:PORT`, and pass its connection file as enclave=.",
                )

    @functools.cached_property
    def derived(self) -> DerivedPackage | None:
        return open_derived(self.signed)

    def check_fine_tune(self) -> None:
        """Only once all the files are here."""
        with self._checking(Requirement.FINE_TUNE):
            derived = self.derived
            if derived and not (self.options.allow_derived or was_saved_here(derived.sha256)):
                raise IntegrityError(
                    f"{self.signed.folder} is a fine-tune that this user did not save, and the "
                    "vendor's signature does not cover its open weights.",
                    "If you trust whoever gave it to you, pass allow_derived=True, or set "
                    "SEMIOPEN_ALLOW_DERIVED=1.",
                )

    def require(self, *requirements: Requirement, connection_file: Path | None = None) -> None:
        for failure in self.failures:
            if failure.requirement in requirements and connection_file in (
                None,
                failure.connection_file,
            ):
                raise failure.error

    def file_faults(self) -> list[Fault]:
        faults = self._changed_files()
        if self.derived and not faults:
            from semiopen.runtime.packages.config_rules import checked_derived_config

            try:
                checked_derived_config(self.derived)
            except SemiOpenError as error:
                faults.append(Fault(error.message, RESTORE_AS_SAVED))
        return faults

    @contextmanager
    def connect(self, *, may_borrow: bool = False) -> Iterator[EnclaveClient]:
        """Yield a client for the package's enclave, once every check and every file has passed.

        Load the open layers inside the block, while the enclave starts. With `may_borrow`, a
        caller that holds nothing goes the way of a model that this process has already loaded.
        """
        self.check_fine_tune()
        self.require(*Requirement)
        signed, paths, license = self.signed, self.options.enclaves, self._license
        access = Access(
            RemoteEnclaves(paths, signed, license) if paths else None,
            (user_path(self.options.license or "").absolute(), license) if license else None,
        )
        if may_borrow and not access.names_signer:
            access = Access.in_use(signed) or access
        if self.signer == "unchecked" and not access.names_signer:
            warnings.warn(unchecked_signer(signed), SemiOpenWarning, stacklevel=4)
        # An enclave authenticates all that it reads, so it may start while the files are hashed.
        with shared_client(signed, access) as client:
            refuse_faults(signed.folder, self._changed_files())
            yield client

    def _check_license(self) -> None:
        if self.options.license is not None:
            with self._checking(Requirement.OWN_FILES):
                self._license = read_license(self.options.license)
        if self._license:
            with self._checking(Requirement.LICENSE):
                self._license.require_covers(self.signed)

    def _check_enclave(self, path: Path) -> None:
        with self._checking(Requirement.OWN_FILES, path):
            file = read_connection_file(path)
            with self._checking(Requirement.ENCLAVE, path):
                require_runs(self.signed, file, path)
            require_under(self._license, file, path)

    @contextmanager
    def _checking(
        self, requirement: Requirement, connection_file: Path | None = None
    ) -> Iterator[None]:
        try:
            yield
        except SemiOpenError as error:
            self.failures.append(Unmet(requirement, error, connection_file))

    def _changed_files(self) -> list[Fault]:
        if self.derived:
            return self.derived.file_faults()
        is_own = is_own_root(self.signed.manifest.root)  # The vendor has nobody to fetch it from.
        return self.signed.file_faults(SIGN_AGAIN if is_own else FETCH_AGAIN)
