"""Asking the models' processes, which may be busy generating, whether their enclaves can serve."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

from semiopen.formats.errors import EnclaveError, SemiOpenError
from semiopen.formats.wire.frames import Reply
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.process.framing import receive_frame, send_frame
from semiopen.runtime.process.sockets import accept_in_background

_ANSWER_SECONDS = 10


def report_trouble(folder: Path, trouble: Callable[[], SemiOpenError | None]) -> None:
    """Answer at a socket in `folder`, for as long as this process lives."""

    def attend(asker: socket.socket) -> None:
        with contextlib.suppress(OSError), asker:
            found = trouble()
            send_frame(asker, Reply(problem=Problem.from_error(found) if found else None))

    listener = socket.socket(socket.AF_UNIX)
    path = folder / str(os.getpid())
    path.unlink(missing_ok=True)
    listener.bind(str(path))
    accept_in_background(listener, attend)


def reported_trouble(folder: Path) -> SemiOpenError | None:
    for path in folder.iterdir():
        try:
            with socket.socket(socket.AF_UNIX) as model:
                model.settimeout(_ANSWER_SECONDS)
                model.connect(str(path))
                header, _ = receive_frame(model, 0, _ANSWER_SECONDS)
        except ConnectionError:
            continue  # The server has unloaded that model, or itself reports that it died.
        except OSError:
            return EnclaveError("The model's process does not say whether its enclave can serve.")
        if problem := Reply.parse(header, "The model's report").problem:
            return problem.to_error()
    return None
