"""`enclave serve`: an enclave that clients reach through a connection file."""

import contextlib
import logging
import re
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import EnclaveError, LicenseError, SemiOpenError
from semiopen.formats.files import StrPath, read_given, user_path, write_private
from semiopen.formats.licensing.license import License, read_license
from semiopen.formats.package.signed import SignedPackage, open_package
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.connection_file import (
    MAX_TOKEN_LENGTH,
    MIN_TOKEN_LENGTH,
    ConnectionFile,
    parse_address,
    read_connection_file,
)
from semiopen.runtime.enclave.attestation import tsm
from semiopen.runtime.enclave.attestation.attesters import Attester, SimulatedAttester
from semiopen.runtime.enclave.lease.brokers import Brokers
from semiopen.runtime.enclave.lease.grant_sources import FileGrantSource, GrantSource
from semiopen.runtime.enclave.lease.key_request import Identity
from semiopen.runtime.enclave.lifetime import run_enclave
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.process.hardening import forbid_memory_dumps
from semiopen.runtime.process.sockets import address_of, listening

_log = logging.getLogger("semiopen.enclave")

# Beside the code, so that whatever measures the one measures the other.
IMAGE_ROOT_KEY = Path(sys.prefix, "etc", "semiopen", "root.pem")
_MAX_TOKEN_FILE_BYTES = 64 << 10


@dataclass(frozen=True)
class ServeOptions:
    """What an operator chooses. In a confidential VM, any of it may be the host's choice."""

    package: StrPath
    connection_file: StrPath = "enclave.json"
    license: StrPath | None = None
    listen: Sequence[str] = ()
    advertise: Sequence[str] = ()
    exchange: StrPath | None = None
    broker: str | None = None
    metrics: str | None = None
    cache_mib: int = Limits.cache_bytes >> 20
    step_mib: int = Limits.step_bytes >> 20
    max_clients: int = Limits.clients
    max_steps_per_second: int = Limits.steps_per_second
    access_token_file: StrPath | None = None

    @property
    def limits(self) -> Limits:
        return Limits(
            self.cache_mib << 20, self.step_mib << 20, self.max_clients, self.max_steps_per_second
        )


def serve(
    options: ServeOptions,
    *,
    statements: Path,
    image_root: PublicKey | None,
    pinned_root: PublicKey | None = None,
    own_keys: Callable[[str], GrantSource] | None = None,
    is_patient: bool = False,
) -> None:
    """Serve until interrupted or the lease ends.

    `image_root` is measured with this code, and `pinned_root` is the operator's word. With no
    licence, `own_keys` gives the grant source for a seal's id. A statement that no broker takes
    is kept in the folder `statements`. An enclave that `is_patient` never gives up on its first
    grant.
    """
    limits = options.limits
    forbid_memory_dumps()
    signed = open_package(user_path(options.package).absolute())
    licensed = None if options.license is None else read_license(options.license)
    identity = choose_identity(signed, licensed, image_root, pinned_root)
    source = _grant_source(options, signed, licensed, statements, own_keys)
    path = user_path(options.connection_file).absolute()
    token = choose_access_token(path, signed, options.access_token_file)
    for address in options.advertise:
        parse_address(address)
    with contextlib.ExitStack() as stack:
        addresses = options.listen or [f"unix:{path.with_suffix('.sock')}"]
        listeners = [stack.enter_context(listening(address)) for address in addresses]
        monitoring = stack.enter_context(listening(options.metrics)) if options.metrics else None
        reached_at = options.advertise or [address_of(listener) for listener in listeners]
        described = describe_enclave(signed, licensed, identity.attester.tee, reached_at, token)

        def on_ready() -> None:
            write_private(path, described.to_bytes(indent=1))
            if monitoring is not None:
                _log.info("Health and metrics are at http://%s/.", address_of(monitoring))
            _log.info("Ready on %s. Clients need %s.", ", ".join(described.addresses), path)

        run_enclave(
            identity, source, limits, token, listeners, monitoring, on_ready, is_patient=is_patient
        )


def describe_enclave(
    package: SignedPackage, license: License | None, tee: str, addresses: Sequence[str], token: str
) -> ConnectionFile:
    manifest = package.manifest
    is_newest = license and license.terms.seal_ids[-1] == manifest.seal_id
    return ConnectionFile(
        addresses=list(addresses),
        access_token=token,
        root_key=manifest.root.der,
        name=manifest.name,
        version=manifest.version,
        hub_revision=license.terms.hub_revision if license and is_newest else None,
        package_id=manifest.package_id,
        seal_id=manifest.seal_id,
        license_id=license.terms.license_id if license else None,
        tee=tee,
    )


def choose_identity(
    package: SignedPackage,
    license: License | None,
    image_root: PublicKey | None,
    pinned_root: PublicKey | None = None,
) -> Identity:
    is_simulated = license is None or license.terms.is_simulated
    attester: Attester = SimulatedAttester() if is_simulated else tsm.TsmAttester(tsm.KERNEL_FILES)
    if image_root is not None:
        # The host knows a simulated run's key, and must not steer code that can get real reports.
        if is_simulated and tsm.tee_answers(tsm.KERNEL_FILES):
            raise LicenseError(
                "This is the vendor's image in a confidential VM, where nothing runs simulated.",
                "Give a licence for this hardware, or run the trial on an ordinary machine.",
            )
        if pinned_root is not None:
            raise EnclaveError(f"In this image the root key comes only from {IMAGE_ROOT_KEY}.")
        root = image_root
    elif is_simulated:
        root = pinned_root or package.manifest.root
    else:
        raise EnclaveError(
            f"This image has no root key at {IMAGE_ROOT_KEY}.", "Boot the vendor's image."
        )
    if is_simulated:
        _log.warning("The enclave is simulated: it protects nothing from this machine's owner.")
    return Identity(package, root, license, attester)


def _grant_source(
    options: ServeOptions,
    package: SignedPackage,
    license: License | None,
    statements: Path,
    own_keys: Callable[[str], GrantSource] | None,
) -> GrantSource:
    exchange, url = options.exchange, options.broker
    if options.license is None or license is None:
        if own_keys is None or exchange is not None or url is not None:
            raise LicenseError("A broker or an exchange folder needs a licence.", "Add --license.")
        return own_keys(package.manifest.seal_id)
    return choose_route(options.license, license, exchange, url, statements)


def choose_route(
    license_path: StrPath,
    license: License,
    exchange: StrPath | None,
    url: str | None,
    statements: Path,
) -> GrantSource:
    if exchange is not None:
        if url is not None:
            raise SemiOpenError("Give a broker or an exchange folder, not both.")
        return FileGrantSource(user_path(exchange).absolute(), license_path)
    if not license.brokers_at(url):
        raise LicenseError(
            "The licence names no broker.", "Add --exchange DIR for an air gap, or --broker URL."
        )
    return Brokers(license_path, license, url, statements)


def choose_access_token(path: Path, package: SignedPackage, token_file: StrPath | None) -> str:
    """By default the last run's, so that clients with a copy of its file outlast a restart."""
    if not path.parent.is_dir():
        raise EnclaveError(f"There is no folder {path.parent} for the connection file.")
    # This raises for any other kind of file, so that none is overwritten.
    before = read_connection_file(path) if path.exists() else None
    if token_file is not None:
        return _read_token(token_file)
    if before is not None and before.package_id == package.manifest.package_id:
        return before.access_token
    return secrets.token_urlsafe(32)


def _read_token(file: StrPath) -> str:
    data = read_given(file, _MAX_TOKEN_FILE_BYTES, "The access token file")
    token = data.decode("utf-8-sig", "replace").strip()
    if not token:
        fault = "is empty"
    elif not re.fullmatch("[!-~]+", token):
        fault = "holds more than one line of ASCII without spaces"
    elif not MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH:
        fault = f"holds too {'short' if len(token) < MIN_TOKEN_LENGTH else 'long'} a token"
    else:
        return token
    raise EnclaveError(
        f"The access token file {file} {fault}.",
        f"Save {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} random characters in it as UTF-8, "
        "as from `openssl rand -hex 32`.",
    )
