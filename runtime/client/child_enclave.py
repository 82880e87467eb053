"""Starting, restarting and stopping a simulated enclave as a child of this process."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, cast

from semiopen.formats.errors import EnclaveError
from semiopen.formats.home import home_folder
from semiopen.formats.licensing.key_release import SIMULATED
from semiopen.formats.licensing.license import License
from semiopen.formats.package.signed import SignedPackage
from semiopen.formats.wire.frames import Reply
from semiopen.runtime.client.connection import Endpoint, Expectation
from semiopen.runtime.enclave.entry_points.child import STOP_SECONDS, Launch

_MAX_SOCKET_FOLDER_BYTES = 70  # A Unix socket's whole path must fit in about 100.


def socket_folder() -> str:
    """A new folder that only this user can enter."""
    short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER_BYTES
    return tempfile.mkdtemp(prefix="semiopen-", dir=None if short_enough else "/tmp")  # noqa: S108


class ChildEnclave:
    """The child starts at once, loads while the caller does, and ends with this object."""

    reconnect_seconds = 10.0

    def __init__(self, package: SignedPackage, license: tuple[Path, License] | None = None) -> None:
        self._package = package
        self._license_path = str(license[0]) if license else None
        manifest = package.manifest
        license_id = license[1].terms.license_id if license else None
        self._expected = Expectation(
            manifest.root, manifest.package_id, manifest.seal_id, license_id, SIMULATED
        )
        self._owner = os.getpid()
        self._lock = threading.Lock()  # Several clients may look for it at once.
        self._environment = {**os.environ, "SEMIOPEN_HOME": str(home_folder())}
        self._start()

    def endpoints(self, *, is_check: bool = False) -> list[Endpoint]:
        """Where the child listens, once it is ready. A child that has died is replaced."""
        if os.getpid() == self._owner:
            with self._lock:
                self._has_only_been_checked &= is_check
                if self._reported and self.process.poll() is not None:
                    self._replace(is_check)
                if not self._reported:
                    self._await_report()
        return [self._endpoint]

    def each(self) -> list["ChildEnclave"]:
        return [self]

    def _start(self) -> None:
        folder = socket_folder()
        socket = str(Path(folder, "socket"))
        self._endpoint = Endpoint(f"unix:{socket}", self._expected, secrets.token_urlsafe(32))
        self._reported = self._is_stopped = self._has_only_been_checked = False
        # -P keeps the working folder, which may be a downloaded repo, off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "semiopen.runtime.enclave.entry_points.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
        )
        self._stop = weakref.finalize(self, _stop, self.process, folder, self._owner)
        launch = Launch(
            parent=self._owner,
            package=str(self._package.folder),
            manifest_sha256=self._package.manifest_sha256,
            root_key=self._package.manifest.root_key,
            license=self._license_path,
            socket=socket,
            access_token=self._endpoint.access_token,
        )
        with cast(IO[bytes], self.process.stdin) as pipe:
            pipe.write(launch.to_bytes() + b"\n")

    def _replace(self, is_check: bool) -> None:
        """Checks recur unasked, and each child takes a lease, which is lost if it is killed."""
        if is_check and self._is_stopped:
            raise EnclaveError("The enclave was stopped.", "The next request starts another.")
        if self._has_only_been_checked and self.process.returncode:
            raise EnclaveError(
                f"The enclave keeps ending, last with status {self.process.returncode}.",
                "Check that the machine has enough memory. The next request starts another.",
            )
        self._stop()
        self._start()
        self._has_only_been_checked = is_check

    def stop(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                self._stop()
                self._reported = self._is_stopped = True

    def _await_report(self) -> None:
        report = cast(IO[bytes], self.process.stdout).read()
        self._reported = True
        if not report:
            raise EnclaveError(
                f"The enclave stopped while starting, with status {self.process.wait()}.",
                "Check that the machine has enough memory for the sealed layers.",
            )
        if problem := Reply.parse(report, "The enclave's report").problem:
            self._stop()
            raise problem.to_error()


def _stop(process: "subprocess.Popen[bytes]", folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A fork inherits this finalizer, but not the child.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()
        cast(IO[bytes], process.stdout).close()
        shutil.rmtree(folder, ignore_errors=True)
