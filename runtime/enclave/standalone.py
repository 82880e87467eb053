"""`enclave serve`: an enclave that clients reach through a connection file."""

import contextlib
import logging
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from semiopen.formats.connection_file import ConnectionFile, parse_address, read_connection_file
from semiopen.formats.errors import EnclaveError, LicenseError, SemiOpenError
from semiopen.formats.files import StrPath, user_path, write_private
from semiopen.formats.hardening import forbid_memory_dumps
from semiopen.formats.license import License, read_license
from semiopen.formats.package import SignedPackage, open_package
from semiopen.formats.signing import read_public_key
from semiopen.runtime.enclave.attesters import Attester, SimulatedAttester
from semiopen.runtime.enclave.grant_sources import (
    FileGrantSource,
    GrantSource,
    HttpGrantSource,
    LocalGrantSource,
)
from semiopen.runtime.enclave.key_request import Identity
from semiopen.runtime.enclave.limits import Limits
from semiopen.runtime.enclave.service import run_enclave
from semiopen.runtime.enclave.sockets import address_of, listening
from semiopen.runtime.enclave.tsm import TsmAttester

_log = logging.getLogger("semiopen.enclave")

# Beside the code, so that whatever measures the one measures the other.
_IMAGE_ROOT_KEY = Path(sys.prefix, "etc", "semiopen", "root.pem")


def serve_enclave(
    package: StrPath,
    connection_file: StrPath = "enclave.json",
    *,
    license: StrPath | None = None,
    listen: Sequence[str] = (),
    advertise: Sequence[str] = (),
    exchange: StrPath | None = None,
    broker: str | None = None,
    vendor_key: StrPath | None = None,
    metrics: str | None = None,
    cache_mib: int = Limits.cache_bytes >> 20,
    step_mib: int = Limits.step_bytes >> 20,
    max_clients: int = Limits.clients,
    max_steps_per_second: int = Limits.steps_per_second,
) -> None:
    """Make this process an enclave for a package's folder, until interrupted or the lease ends.

    The process then holds the sealed weights, so run nothing else in it. docs/deployment.md
    describes the options.
    """
    serve(
        package,
        connection_file,
        Limits(cache_mib << 20, step_mib << 20, max_clients, max_steps_per_second),
        image_key=_IMAGE_ROOT_KEY if _IMAGE_ROOT_KEY.exists() else None,
        vendor_key=vendor_key,
        license=license,
        listen=listen,
        advertise=advertise,
        exchange=exchange,
        broker=broker,
        metrics=metrics,
    )


def serve(
    package: StrPath,
    connection_file: StrPath,
    limits: Limits,
    *,
    image_key: Path | None,
    vendor_key: StrPath | None,
    license: StrPath | None,
    listen: Sequence[str],
    advertise: Sequence[str],
    exchange: StrPath | None,
    broker: str | None,
    metrics: str | None,
) -> None:
    """`image_key` is measured with this code. Every other argument may be the host's choice."""
    forbid_memory_dumps()
    signed = open_package(user_path(package).absolute())
    licensed = None if license is None else read_license(license)
    identity = _identity(signed, licensed, image_key, vendor_key)
    source = _grant_source(signed, license, licensed, exchange, broker)
    path = user_path(connection_file).absolute()
    token = _access_token(path, signed)
    for address in advertise:
        parse_address(address)

    with contextlib.ExitStack() as stack:
        addresses = listen or [f"unix:{path.with_suffix('.sock')}"]
        listeners = [stack.enter_context(listening(address)) for address in addresses]
        monitoring = stack.enter_context(listening(metrics)) if metrics else None
        described = ConnectionFile(
            addresses=list(advertise or map(address_of, listeners)),
            access_token=token,
            root_key=identity.root.der,
            name=signed.manifest.name,
            version=signed.manifest.version,
            hub_revision=_hub_revision(signed, licensed),
            package_id=signed.manifest.package_id,
            seal_id=signed.manifest.seal_id,
            license_id=licensed.terms.license_id if licensed else None,
            tee=identity.attester.tee,
        )

        def on_ready() -> None:
            write_private(path, described.to_bytes(indent=1))
            if monitoring is not None:
                _log.info("Health and metrics are at http://%s/.", address_of(monitoring))
            _log.info("Ready on %s. Clients need %s.", ", ".join(described.addresses), path)

        run_enclave(identity, source, limits, token, listeners, monitoring, on_ready)


def _hub_revision(package: SignedPackage, license: License | None) -> str | None:
    is_newest = license and license.terms.seal_ids[-1] == package.manifest.seal_id
    return license.terms.hub_revision if license and is_newest else None


def _identity(
    package: SignedPackage,
    license: License | None,
    image_key: Path | None,
    vendor_key: StrPath | None,
) -> Identity:
    is_simulated = license is None or license.terms.is_simulated
    attester: Attester = SimulatedAttester() if is_simulated else TsmAttester()
    # An image's key binds a simulated run too, or the host could have the measured code, which
    # can ask for genuine reports, load a package of the host's own making.
    if image_key is not None:
        if vendor_key is not None:
            raise EnclaveError(f"In this image the root key comes only from {image_key}.")
        root = read_public_key(image_key)
    elif is_simulated:
        root = package.manifest.root if vendor_key is None else read_public_key(vendor_key)
    else:
        raise EnclaveError(
            f"This image has no root key at {_IMAGE_ROOT_KEY}.", "Boot the vendor's image."
        )
    if is_simulated:
        _log.warning("The enclave is simulated: it protects nothing from this machine's owner.")
    return Identity(package, root, license, attester)


def _grant_source(
    package: SignedPackage,
    license_path: StrPath | None,
    license: License | None,
    exchange: StrPath | None,
    url: str | None,
) -> GrantSource:
    if license_path is None or license is None:
        if exchange is not None or url is not None:
            raise LicenseError("A broker or an exchange folder needs a licence.", "Add --license.")
        return LocalGrantSource(package.manifest.seal_id)
    if exchange is not None:
        if url is not None:
            raise SemiOpenError("Give a broker or an exchange folder, not both.")
        return FileGrantSource(user_path(exchange).absolute(), license_path)
    if (broker := license.broker_at(url)) is None:
        raise LicenseError(
            "The licence names no broker.", "Add --exchange DIR for an air gap, or --broker URL."
        )
    return HttpGrantSource(broker)


def _access_token(path: Path, package: SignedPackage) -> str:
    """The last run's token, so that clients with a copy of its file outlast a restart."""
    if not path.parent.is_dir():
        raise EnclaveError(f"There is no folder {path.parent} for the connection file.")
    if path.exists():
        before = read_connection_file(path)  # Raises, so that no other file is overwritten.
        if before.package_id == package.manifest.package_id:
            return before.access_token
    return secrets.token_urlsafe(32)
