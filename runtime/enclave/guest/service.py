"""The enclave in an image: fed from the data disk, and in touch with the launcher alone."""

import contextlib
import logging
import os
import secrets
import signal
import threading
from pathlib import Path
from typing import BinaryIO

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.image.channel import ENCLAVE_PORT, GUEST_ADDRESS, METRICS_PORT, GuestMessage
from semiopen.formats.image.disk import Cargo, copy_shard, read_header
from semiopen.formats.licensing.license import read_license
from semiopen.formats.package.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import open_package
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.attestation import tsm
from semiopen.runtime.enclave.guest.host_link import HostGrantSource, HostLink, open_channel
from semiopen.runtime.enclave.guest.layout import ROOT_KEY
from semiopen.runtime.enclave.guest.memory import available_bytes, limits_within
from semiopen.runtime.enclave.guest.network import join_network
from semiopen.runtime.enclave.guest.system import await_device
from semiopen.runtime.enclave.lease.key_request import Identity
from semiopen.runtime.enclave.lifetime import run_enclave
from semiopen.runtime.enclave.standalone import choose_identity
from semiopen.runtime.process.console import until_stopped
from semiopen.runtime.process.hardening import forbid_memory_dumps
from semiopen.runtime.process.sockets import listening

_log = logging.getLogger("semiopen.enclave")

_FOLDER = Path("/run/package")  # In the VM's own memory, out of the host's reach.
_LICENSE_FILE = "license.json"


def run() -> None:
    forbid_memory_dumps()
    with until_stopped(shows_time=False):
        if (channel := open_channel()) is None:
            _log.error("The VM has no channel to its host. Use `semiopen enclave launch`.")
            return
        link = HostLink(channel, _first_message(), _interrupt)
        problem = None
        try:
            _serve(link)
        except SemiOpenError as error:
            _log.error("%s", error)
            problem = Problem.from_error(error)
        except KeyboardInterrupt:
            pass
        link.send(GuestMessage(kind="ended", problem=problem))


def _first_message() -> GuestMessage:
    """The report binds random bytes, so the host cannot pass it off as a request's."""
    try:
        evidence = tsm.TsmAttester(tsm.KERNEL_FILES).attest(secrets.token_bytes(64))
    except SemiOpenError as error:
        return GuestMessage(kind="started", problem=Problem.from_error(error))
    return GuestMessage(kind="started", evidence=evidence)


def unload(disk: BinaryIO, cargo: Cargo, folder: Path, root: PublicKey) -> Identity:
    """Copy the cargo into `folder`, and check all of it before a lease is asked for."""
    folder.mkdir()
    (folder / MANIFEST_FILE).write_bytes(cargo.manifest)
    (folder / SIGNATURE_FILE).write_bytes(cargo.signature)
    (folder / _LICENSE_FILE).write_bytes(cargo.license)
    package = open_package(folder)
    identity = choose_identity(package, read_license(folder / _LICENSE_FILE), image_root=root)
    with (folder / SHARD_FILE).open("xb") as copy:
        copy_shard(disk, cargo, package.digests[SHARD_FILE], copy)
    return identity


def _serve(link: HostLink) -> None:
    device = await_device("dev/vda")
    if device is None:
        raise EnclaveError("The VM has no data disk.")
    with device.open("rb") as disk:
        if (cargo := read_header(disk).cargo) is None:
            return
        limits = limits_within(available_bytes(), cargo.shard_bytes)
        root = PublicKey.load(ROOT_KEY.read_bytes(), "The image's root key")
        identity = unload(disk, cargo, _FOLDER, root)
    join_network()

    def on_ready() -> None:
        (_FOLDER / SHARD_FILE).unlink()
        _log.info(
            "It has %d vCPUs, %d MiB for caches, and as much for a call.",
            len(os.sched_getaffinity(0)),
            limits.cache_bytes >> 20,
        )
        link.send(GuestMessage(kind="ready"))

    with contextlib.ExitStack() as stack:
        listener, monitoring = (
            stack.enter_context(listening(f"{GUEST_ADDRESS}:{port}"))
            for port in (ENCLAVE_PORT, METRICS_PORT)
        )
        source = HostGrantSource(link, cargo.is_air_gapped)
        run_enclave(identity, source, limits, cargo.access_token, [listener], monitoring, on_ready)


def _interrupt() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
