"""A simulated enclave as a child process: reads a `Launch`, prints a `Reply`, then serves."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

from pydantic import Field

from semiopen.formats.documents import Base64, Count, Record, Sha256
from semiopen.formats.errors import EnclaveError, IntegrityError, LicenseError, SemiOpenError
from semiopen.formats.home import statements_folder
from semiopen.formats.licensing.license import read_license
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.formats.package.signed import open_package
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.frames import Reply
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.attestation.attesters import SimulatedAttester
from semiopen.runtime.enclave.lease.brokers import Brokers
from semiopen.runtime.enclave.lease.grant_sources import GrantSource
from semiopen.runtime.enclave.lease.key_request import Identity
from semiopen.runtime.enclave.lease.local_grants import LocalGrantSource
from semiopen.runtime.enclave.lifetime import run_enclave
from semiopen.runtime.enclave.serving.limits import Limits
from semiopen.runtime.process.hardening import forbid_memory_dumps
from semiopen.runtime.process.sockets import listening

STOP_SECONDS = 15  # Time enough to return the lease's unused tokens.


class Launch(Record):
    """Sent on standard input, since arguments and the environment are visible to others."""

    parent: Count
    package: str
    manifest_sha256: Sha256
    root_key: Base64
    license: str | None
    socket: str
    access_token: str = Field(repr=False)


def main() -> None:
    forbid_memory_dumps()
    # Ctrl-C reaches the whole terminal, but is meant for the parent, which may carry on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop_once)
    report = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not mix with the report.
    launch = Launch.parse(sys.stdin.buffer.readline(), "The launch")
    threading.Thread(target=_end_with_parent, args=(launch.parent,), daemon=True).start()
    try:
        _serve(launch, report)
    except SemiOpenError as error:
        _report(report, Problem.from_error(error))
    except OSError as error:
        _report(report, Problem.from_error(EnclaveError(f"The enclave could not start: {error}.")))
    except SystemExit:
        pass
    if os.getppid() != launch.parent:  # Otherwise the parent tidies up.
        with contextlib.suppress(OSError):
            Path(launch.socket).parent.rmdir()
    os._exit(0)  # Unloading torch takes a second that the parent would wait for.


def _serve(launch: Launch, report: BinaryIO) -> None:
    package = open_package(Path(launch.package))
    if package.manifest_sha256 != launch.manifest_sha256:
        raise IntegrityError(f"{MANIFEST_FILE} has changed since the model was loaded.")
    license = None if launch.license is None else read_license(launch.license)
    source: GrantSource = LocalGrantSource(package.manifest.seal_id)
    if launch.license is not None and license is not None:
        if license.terms.broker is None:
            raise LicenseError(
                "The licence names no broker, so its requests must be carried by hand.",
                "Run `semiopen enclave serve PACKAGE --license FILE --exchange DIR`, "
                "and pass its connection file as enclave=.",
            )
        source = Brokers(launch.license, license, None, statements_folder())
    root = PublicKey.load(launch.root_key, "The root key")
    identity = Identity(package, root, license, SimulatedAttester())
    # Its one client could use the memory itself, so the machine is the only limit on that.
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = Limits(cache_bytes=memory // 2, step_bytes=memory)
    with listening(f"unix:{launch.socket}") as listener:
        run_enclave(
            identity, source, limits, launch.access_token, [listener], None, lambda: _report(report)
        )


def _report(report: BinaryIO, problem: Problem | None = None) -> None:
    with contextlib.suppress(OSError):
        if not report.closed:
            with report:
                report.write(Reply(problem=problem).to_bytes())


def _stop_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _end_with_parent(parent: int) -> None:
    # PR_SET_PDEATHSIG would fire when the launching thread ends, and a pipe would be held open
    # by the parent's forks.
    while os.getppid() == parent:
        time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
