"""A simulated enclave as a child process: reads a `Launch`, prints a `Reply`, then serves."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from pydantic import Field

from semiopen.formats.documents import Base64, Count, Record, Sha256
from semiopen.formats.errors import EnclaveError, IntegrityError, SemiOpenError
from semiopen.formats.frames import Problem, Reply
from semiopen.formats.hardening import forbid_memory_dumps
from semiopen.formats.manifest import MANIFEST_FILE, SHARD_FILE
from semiopen.formats.package import open_package
from semiopen.formats.shard import Seal, unseal
from semiopen.formats.signing import PublicKey
from semiopen.runtime.enclave.attesters import SimulatedAttester
from semiopen.runtime.enclave.grant_sources import LocalGrantSource
from semiopen.runtime.enclave.key_request import KeyRequest
from semiopen.runtime.enclave.server import Server
from semiopen.runtime.enclave.session import StateStore
from semiopen.runtime.enclave.tls import new_identity


class Launch(Record):
    """Sent on standard input, since arguments and the environment are visible to others."""

    parent: Count
    package: str
    manifest_sha256: Sha256
    root_key: Base64
    socket: str
    access_token: str = Field(repr=False)


def main() -> None:
    forbid_memory_dumps()
    # Ctrl-C reaches the whole terminal, but is meant for the parent, which may carry on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the report.
    launch = Launch.parse(sys.stdin.buffer.readline(), "The launch")
    threading.Thread(target=_end_with_parent, args=(launch,), daemon=True).start()
    with report:
        try:
            server = _unseal(launch)
            listener = socket.create_server(launch.socket, family=socket.AF_UNIX)
        except (SemiOpenError, OSError) as error:
            if not isinstance(error, SemiOpenError):
                error = EnclaveError(f"The enclave could not start: {error}.")
            report.write(Reply(problem=Problem.from_error(error)).to_bytes())
            return
        report.write(Reply().to_bytes())
    server.serve(listener)


def _unseal(launch: Launch) -> Server:
    package = open_package(Path(launch.package))
    if package.manifest_sha256 != launch.manifest_sha256:
        raise IntegrityError(f"{MANIFEST_FILE} has changed since the model was loaded.")
    manifest = package.manifest
    root = PublicKey.load(launch.root_key, "The root key")
    tls = new_identity()
    source = LocalGrantSource(manifest.seal_id)
    request = KeyRequest(package, root, tls.certificate, SimulatedAttester(), source.challenge())
    released = request.accept(source.exchange(request.request.to_bytes()))
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, released.key)
    unsealed = unseal(package.folder / SHARD_FILE, seal)

    # Imported last: it takes seconds, which a refusal need not wait for.
    from semiopen.runtime.enclave.torch_engine.bottom import TorchEngine

    engine = TorchEngine(unsealed, manifest.sealed_layers)
    return Server(engine, StateStore(), tls.context, released.granted, launch.access_token)


def _end_with_parent(launch: Launch) -> NoReturn:
    # PR_SET_PDEATHSIG would fire when the launching thread ends, and a pipe would be held open
    # by the parent's forks.
    while os.getppid() == launch.parent:
        time.sleep(0.2)
    with contextlib.suppress(OSError):
        Path(launch.socket).unlink(missing_ok=True)
        Path(launch.socket).parent.rmdir()
    os._exit(0)


if __name__ == "__main__":
    main()
