"""Ways to carry a request to the vendor and bring the answer back. None of them is trusted."""

import http.client
import logging
import os
import re
import secrets
import ssl
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Protocol

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import (
    GrantError,
    LicenseError,
    ProtocolError,
    SemiOpenError,
    SourceError,
)
from semiopen.formats.files import StrPath, read_capped, write_private
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Challenge
from semiopen.formats.licensing.license import Broker, read_license
from semiopen.formats.protocols import enclave_release_protocols
from semiopen.formats.wire.problems import Problem

_log = logging.getLogger("semiopen.enclave")

_HTTP_SECONDS = 60  # The broker may first have to fetch the chip maker's certificates.
_STATEMENT_SECONDS = 5
_POLL_SECONDS = 0.25
_MAX_RECORD_BYTES = 64 << 20
_NONCE = re.compile(rb"\b[0-9a-f]{32}\b")


class GrantSource(Protocol):
    is_manual: bool  # A person carries the messages, so nothing should wait for one.

    def challenge(self) -> bytes:
        """A `Challenge` with a nonce that is good for one request."""

    def exchange(self, request: bytes) -> bytes:
        """The `Answer` to a `Request`."""

    def report(self, statement: bytes) -> None:
        """Pass on the `Statement` of an enclave that is stopping."""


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
        used = []
        if os.path.lexists(record):
            used = [found.decode() for found in _NONCE.findall(_read(record, _MAX_RECORD_BYTES))]
        # Read again each time, since a renewed file brings new nonces.
        license = read_license(self._license_path)
        unused = list(set(license.nonces) - set(used))
        if not unused:
            raise LicenseError(
                f"The licence {self._license_path} has no unused nonce.",
                "Ask the vendor for a file from `semiopen license renew --nonces N`.",
            )
        nonce = secrets.choice(unused)  # So that enclaves which share a licence seldom collide.
        write_private(record, "\n".join([*used, nonce, ""]).encode())
        # No vendor is there to make an offer, so this is the oldest version that is safe to speak.
        oldest = min(enclave_release_protocols(license.terms.is_simulated))
        return Challenge(nonce=nonce, protocols=[oldest]).to_bytes()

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
        return _read(read_path, MAX_MESSAGE_BYTES)

    def report(self, statement: bytes) -> None:
        path = self._folder / f"statement-{secrets.token_hex(4)}.json"
        write_private(path, statement)
        (self._folder / "request.json").unlink(missing_ok=True)
        _log.info("Send %s to the vendor to have the unused tokens returned.", path)


def _read(path: Path, max_bytes: int) -> bytes:
    """The folder is the host's, so a link in it could lead to any file of the VM."""
    try:
        return read_capped(path, max_bytes, follow_links=False)
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
