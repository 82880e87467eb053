"""Asking this machine's own key store for a key, as only a vendor's simulated enclave does."""

import subprocess
import sys
from typing import IO, cast

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import GrantError
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Challenge
from semiopen.formats.wire.problems import Problem


class LocalGrantSource:
    """A `semiopen grant --local` child, so that only that process opens the key store."""

    is_manual = False

    def __init__(self, seal_id: str) -> None:
        self._command = [sys.executable, "-P", "-m", "semiopen", "grant", "--local", seal_id]

    def challenge(self) -> bytes:
        self._child = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        line = cast(IO[bytes], self._child.stdout).readline(MAX_MESSAGE_BYTES)
        fields = parse_json_object(line or b"{}", "The local granter's first line")
        if fields.get("format") == Challenge.FORMAT:
            return line
        self._child.communicate()
        if not line:
            raise GrantError("`semiopen grant --local` stopped without an answer.")
        raise Problem.from_fields(fields, "The local granter's error").to_error()

    def exchange(self, request: bytes) -> bytes:
        return self._child.communicate(request)[0]

    def report(self, statement: bytes) -> None:
        raise GrantError("A local grant is unmetered, so it takes no statement.")
