"""A running QEMU: its console, its channel, and its end."""

import collections
import contextlib
import ctypes
import logging
import os
import queue
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO, cast

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.image.channel import GuestMessage, HostMessage, as_line, read_message
from semiopen.runtime.launcher.command import Wiring, qemu_command
from semiopen.runtime.launcher.plan import Plan
from semiopen.runtime.process.console import TIMED_LINES, one_line
from semiopen.runtime.process.sockets import hang_up

_log = logging.getLogger("semiopen.launcher")

_STOP_SECONDS = 60  # For the guest to hand back its unused tokens and halt.
_MAX_CONSOLE_LINE = 4096
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-9;=?]*[A-Za-z]|c)")  # Firmware clears the screen.
_EXPECTED_WARNING = "fw_cfg item names should be prefixed"  # `kernel_options` causes it.
_PR_SET_PDEATHSIG = 1


def wiring_in(scratch: Path, disk: Path, forwards: Mapping[int, tuple[str, int]]) -> Wiring:
    return Wiring(disk, scratch / "channel", scratch / "hashes-table", forwards)


class Vm:
    def __init__(self, process: subprocess.Popen[bytes], listener: socket.socket, log: IO[str]):
        self._process = process
        self._peer: socket.socket | None = None
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[GuestMessage | SemiOpenError] = queue.SimpleQueue()
        self._last_lines: collections.deque[str] = collections.deque(maxlen=4)
        self._console = threading.Thread(target=self._copy_console, args=(log,), daemon=True)
        self._channel = threading.Thread(target=self._listen, args=(listener,), daemon=True)
        self._listener = listener
        self._console.start()
        self._channel.start()

    def send(self, message: HostMessage) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` tells of a VM that has gone.
            if self._peer is not None:
                self._peer.sendall(as_line(message))

    def await_start(self, seconds: float) -> GuestMessage:
        try:
            message = self.receive(time.monotonic() + seconds)
        except TimeoutError:
            raise EnclaveError(
                f"The VM did not start within {seconds:.0f} seconds. {self._last_words()}",
                "The firmware stays silent if the kernel, initrd or command line is not the one "
                "that was measured. On a slow host, raise --boot-seconds.",
            ) from None
        if message.kind != "started":
            raise EnclaveError(f"The VM began with the message {message.kind!r}.")
        return message

    def receive(self, deadline: float | None = None) -> GuestMessage:
        """Raises TimeoutError at the deadline, and EnclaveError if the VM has gone."""
        while deadline is None or time.monotonic() < deadline:
            if has_ended := self._process.poll() is not None:
                hang_up(self._listener)
                self._channel.join()  # So that its last messages are in the queue.
            try:
                message = self._messages.get(not has_ended, 0.2)
            except queue.Empty:
                if has_ended:
                    raise self._sudden_end() from None
                continue
            if isinstance(message, SemiOpenError):
                raise message
            return message
        raise TimeoutError

    def ask_to_stop(self) -> float:
        """Returns the time by which it should have."""
        self.send(HostMessage(kind="stop"))
        return time.monotonic() + _STOP_SECONDS

    def await_halt(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # The group, since --qemu may be a script.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        hang_up(self._listener)
        self._console.join(_STOP_SECONDS)

    def _sudden_end(self) -> EnclaveError:
        self._console.join(_STOP_SECONDS)
        status = self._process.returncode
        what = f"QEMU ended with status {status}." if status else "The VM halted unexpectedly."
        return EnclaveError(f"{what} {self._last_words()}")

    def _last_words(self) -> str:
        lines = list(self._last_lines)
        return f"It last said: {' | '.join(lines)}" if lines else "It said nothing."

    def _listen(self, listener: socket.socket) -> None:
        try:
            with listener.accept()[0] as self._peer, self._peer.makefile("rb") as channel:
                while message := read_message(cast(BinaryIO, channel), GuestMessage):
                    self._messages.put(message)
        except SemiOpenError as error:
            self._messages.put(error)
        except OSError:
            pass

    def _copy_console(self, log: IO[str]) -> None:
        with cast(IO[bytes], self._process.stdout) as console:
            while line := console.readline(_MAX_CONSOLE_LINE):
                text = one_line(_TERMINAL_CODES.sub("", line.decode(errors="replace"))).strip()
                if text and _EXPECTED_WARNING not in text:
                    self._last_lines.append(text)
                    _log.info("VM: %s", text)
                    # A full disk must not stop the reading, or the guest would block.
                    with contextlib.suppress(OSError, ValueError):
                        record = logging.makeLogRecord({"msg": text})
                        print(TIMED_LINES.format(record), file=log, flush=True)


@contextlib.contextmanager
def running(
    plan: Plan, disk: Path, forwards: Mapping[int, tuple[str, int]], log_file: Path
) -> Iterator[Vm]:
    """QEMU does not outlive the block, nor this process."""
    with (
        # Not beside the disk, since a socket's path may have only about 100 bytes.
        tempfile.TemporaryDirectory(prefix="semiopen-") as scratch,
        socket.socket(socket.AF_UNIX) as listener,
        log_file.open("a", encoding="utf-8") as log,
    ):
        wiring = wiring_in(Path(scratch), disk, forwards)
        wiring.hashes_table.write_bytes(plan.image.description.hashes_table.table)
        listener.bind(str(wiring.channel))
        listener.listen(1)
        prctl = ctypes.CDLL(None).prctl
        process = subprocess.Popen(
            qemu_command(plan, wiring),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must reach only us, who stop the guest in good order.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
        )
        with contextlib.closing(Vm(process, listener, log)) as vm:
            yield vm
