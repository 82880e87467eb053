"""An enclave's life: get the key, unseal, serve until the lease ends, and hand back the rest."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from semiopen.formats.errors import LicenseError
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.shard import Seal, unseal
from semiopen.runtime.enclave.engines.choice import open_engine
from semiopen.runtime.enclave.engines.interface import Engine
from semiopen.runtime.enclave.lease.grant_sources import GrantSource
from semiopen.runtime.enclave.lease.key_request import Identity
from semiopen.runtime.enclave.lease.leasing import Leasing
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.enclave.serving.monitoring import Monitor
from semiopen.runtime.enclave.serving.server import Server
from semiopen.runtime.enclave.serving.session import Resources
from semiopen.runtime.process.sockets import accept_in_background

_Result = TypeVar("_Result")


def run_enclave(
    identity: Identity,
    source: GrantSource,
    limits: Limits,
    access_token: str,
    listeners: Sequence[socket.socket],
    monitoring: socket.socket | None,
    on_ready: Callable[[], None],
    *,
    is_patient: bool = False,
) -> None:
    """Serve until interrupted, or until the lease ends, which raises LicenseError."""
    leasing = Leasing(identity, source)
    try:
        resources = Resources(_start(identity, leasing, is_patient), limits, leasing.meter)
        server = Server(resources, identity, leasing, access_token)
        try:
            for listener in listeners:
                accept_in_background(listener, server.attend)
            if monitoring is not None:
                accept_in_background(monitoring, Monitor(server).attend)
            on_ready()
            while not leasing.meter.has_ended:
                time.sleep(0.1)
        finally:
            server.hang_up_all()
            resources.scheduler.close()
        raise LicenseError(
            "The lease has ended, so the enclave has dropped its weights.", leasing.meter.trouble
        )
    finally:
        try:
            leasing.stop()
        except (KeyboardInterrupt, SystemExit):  # A supervisor may signal both process and group.
            leasing.stop()
            raise


def _start(identity: Identity, leasing: Leasing, is_patient: bool) -> Engine:
    key = _aside(lambda: leasing.start(is_patient=is_patient), may_be_left=True)
    return _aside(lambda: _unseal(identity, key), may_be_left=False)


def _aside(work: Callable[[], _Result], *, may_be_left: bool) -> _Result:
    """Work in another thread, while this one only waits.

    A signal to stop raises in the main thread, and a library that was running there could swallow
    the exception or abort. Python's own exit waits for work that may not be left.
    """
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=may_be_left).start()
    while not outcome.done():
        time.sleep(0.01)
    return outcome.result()


def _unseal(identity: Identity, key: bytes) -> Engine:
    package, manifest = identity.package, identity.package.manifest
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, key)
    unsealed = unseal(package.folder / SHARD_FILE, seal, package.digests[SHARD_FILE])
    # Only now is an engine imported, which a refusal need not wait for.
    return open_engine(unsealed, manifest.sealed_layers)
