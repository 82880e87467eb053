"""Ways to carry a request to the vendor and bring the answer back."""

import subprocess
import sys
from typing import IO, Protocol, cast

from semiopen.formats.errors import GrantError
from semiopen.formats.frames import Problem
from semiopen.formats.release import MAX_MESSAGE_BYTES


class GrantSource(Protocol):
    def challenge(self) -> bytes:
        """A `Challenge` with a nonce that is good for one request."""

    def exchange(self, request: bytes) -> bytes:
        """The `Answer` to a `Request`."""


class LocalGrantSource:
    """A `semiopen grant --local` child, so that only that process opens the key store."""

    def __init__(self, seal_id: str) -> None:
        self._command = [sys.executable, "-P", "-m", "semiopen", "grant", "--local", seal_id]

    def challenge(self) -> bytes:
        self._child = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        line = cast(IO[bytes], self._child.stdout).readline(MAX_MESSAGE_BYTES)
        if line.startswith(b'{"format"'):
            return line
        self._child.communicate()
        if not line:
            raise GrantError("`semiopen grant --local` stopped without an answer.")
        raise Problem.parse(line, "The local granter's error").to_error()

    def exchange(self, request: bytes) -> bytes:
        return self._child.communicate(request)[0]
