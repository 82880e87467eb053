"""Ways to carry a request to the vendor and bring the answer back. None of them is trusted."""

import http.client
import logging
import secrets
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import IO, Protocol, cast

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import GrantError, LicenseError, ProtocolError, SemiOpenError
from semiopen.formats.files import StrPath, read_carried, write_private
from semiopen.formats.license import Broker, read_license
from semiopen.formats.problems import Problem
from semiopen.formats.release import MAX_MESSAGE_BYTES, Challenge

_log = logging.getLogger("semiopen.enclave")

_HTTP_SECONDS = 60  # The broker may first have to fetch the chip maker's certificates.
_STATEMENT_SECONDS = 5
_POLL_SECONDS = 0.25


class GrantSource(Protocol):
    is_manual: bool  # A person carries the messages, so nothing should wait for one.

    def challenge(self) -> bytes:
        """A `Challenge` with a nonce that is good for one request."""

    def exchange(self, request: bytes) -> bytes:
        """The `Answer` to a `Request`."""

    def report(self, statement: bytes) -> None:
        """Pass on the `Statement` of an enclave that is stopping."""


class LocalGrantSource:
    """A `semiopen grant --local` child, so that only that process opens the key store."""

    is_manual = False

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

    def report(self, statement: bytes) -> None:
        raise GrantError("A local grant is unmetered, so it takes no statement.")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class HttpGrantSource:
    is_manual = False

    def __init__(self, broker: Broker) -> None:
        self._url = broker.url.rstrip("/")
        try:
            context = ssl.create_default_context(cadata=broker.certificate)
        except (ssl.SSLError, TypeError, ValueError):
            raise LicenseError("The broker's certificate is not in PEM format.") from None
        self._opener = urllib.request.build_opener(
            _NoRedirects, urllib.request.HTTPSHandler(context=context)
        )

    def challenge(self, seconds: float = _HTTP_SECONDS) -> bytes:
        return self._post("challenge", b"", seconds)

    def exchange(self, request: bytes) -> bytes:
        return self._post("grant", request, _HTTP_SECONDS)

    def report(self, statement: bytes) -> None:
        self._post("statement", statement, _STATEMENT_SECONDS)

    def inquire(self, inquiry: bytes) -> bytes:
        """The `Standing` for a signed `Inquiry`."""
        return self._post("standing", inquiry, _HTTP_SECONDS)

    def _post(self, route: str, body: bytes, seconds: float) -> bytes:
        # `Broker` admits only http and https.
        request = urllib.request.Request(  # noqa: S310
            f"{self._url}/v1/{route}", body, {"Content-Type": "application/json"}
        )
        try:
            try:
                response = self._opener.open(request, timeout=seconds)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                status, answer = response.status, bytes(response.read(MAX_MESSAGE_BYTES))
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", None) or error
            raise GrantError(
                f"The broker at {self._url} cannot be reached: {reason}.",
                "Check the network, or ask the vendor.",
            ) from None
        try:
            if status == 200 or (status == 403 and "format" in parse_json_object(answer, "It")):
                return answer
            problem = Problem.parse(answer, "It")
        except SemiOpenError:
            problem = Problem(code="", message="Check its address.")
        if problem.code == "protocol":
            raise ProtocolError(problem.message[:300], (problem.hint or "")[:300])
        raise GrantError(f"The broker at {self._url} answered {status}. {problem.message[:300]}")


class FileGrantSource:
    """For an air gap: writes request.json into a folder, and waits for answer.json there."""

    is_manual = True

    def __init__(self, folder: Path, license_path: StrPath) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._license_path = license_path

    def challenge(self) -> bytes:
        # Only saves a wasted trip: the vendor's ledger is what makes a nonce single-use.
        record = self._folder / "used-nonces.txt"
        used = record.read_text("ascii", "replace").split() if record.exists() else []
        # Read again each time, since a renewed file brings new nonces.
        unused = list(set(read_license(self._license_path).nonces) - set(used))
        if not unused:
            raise LicenseError(
                f"The licence {self._license_path} has no unused nonce.",
                "Ask the vendor for a file from `semiopen license renew --nonces N`.",
            )
        nonce = secrets.choice(unused)  # So that enclaves which share a licence seldom collide.
        write_private(record, "\n".join([*used, nonce, ""]).encode("ascii", "replace"))
        return Challenge(nonce=nonce).to_bytes()

    def exchange(self, request: bytes) -> bytes:
        request_path, answer_path = self._folder / "request.json", self._folder / "answer.json"
        write_private(request_path, request)
        _log.info("Send %s to the vendor, and save the answer as %s.", request_path, answer_path)
        size = None
        # Until it has stopped growing, since it may be copied in slowly.
        while not size or size != _size(answer_path):
            size = _size(answer_path)
            time.sleep(_POLL_SECONDS)
        read_path = answer_path.replace(self._folder / "answer.read.json")
        request_path.unlink(missing_ok=True)
        return read_carried(read_path, MAX_MESSAGE_BYTES, "The answer")

    def report(self, statement: bytes) -> None:
        path = self._folder / f"statement-{secrets.token_hex(4)}.json"
        write_private(path, statement)
        (self._folder / "request.json").unlink(missing_ok=True)
        _log.info("Send %s to the vendor to have the unused tokens returned.", path)


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
