"""The VM's first process. It prepares the system, runs the enclave, and halts.

It takes no argument, variable or file from the host, and starts no other program.
"""

import contextlib
import os
import signal
import sys
import termios
import threading
import traceback

from semiopen.runtime.enclave.guest import system

_SIGNAL_CAUSES = {
    signal.SIGKILL: "The VM ran out of memory. Give it more.",
    signal.SIGILL: "The VM's processor lacks an instruction that the engine needs.",
}


def main() -> None:
    sys.excepthook = lambda _, error, __: _say(describe_fault(error))
    threading.excepthook = lambda fault: _say(describe_fault(fault.exc_value))
    try:
        system.prepare()
        # In a child, so that something is left to say why, if the kernel kills the enclave.
        if (child := os.fork()) == 0:
            _be_the_enclave()
        status = os.waitpid(child, 0)[1]
        if os.WIFSIGNALED(status):
            killer = signal.Signals(os.WTERMSIG(status))
            _say(f"The enclave was ended by {killer.name}. {_SIGNAL_CAUSES.get(killer, '')}")
    except BaseException as error:
        _say(describe_fault(error))
    finally:
        _say("Halting.")
        with contextlib.suppress(termios.error):
            termios.tcdrain(2)
        system.halt()


def describe_fault(error: BaseException | None) -> str:
    """The host reads this, and a library's words could quote the sealed graph, so they stay out."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)[-3:]
    places = ", from ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
    detail = ""
    if isinstance(error, OSError):
        detail = f" ({error.strerror}: {error.filename})"
    elif isinstance(error, ImportError):
        detail = f" ({error.name})"
    return f"The VM met a {type(error).__name__}{detail} at {places}."


def _be_the_enclave() -> None:
    try:
        # Imported here, so that the first process stays small.
        from semiopen.runtime.enclave.guest.service import run

        run()
    except BaseException as error:
        _say(describe_fault(error))
    finally:
        os._exit(0)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{text.strip()}\n".encode(errors="replace"))
