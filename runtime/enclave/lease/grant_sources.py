"""Ways to carry a request to the vendor and bring the answer back. None of them is trusted."""

import contextlib
import http.client
import logging
import os
import re
import secrets
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import (
    GrantError,
    LicenseError,
    OutageError,
    ProtocolError,
    SemiOpenError,
    SourceError,
)
from semiopen.formats.files import StrPath, read_capped, write_private
from semiopen.formats.licensing.key_release import (
    MAX_MESSAGE_BYTES,
    Challenge,
    Check,
    Receipt,
    RefusalError,
)
from semiopen.formats.licensing.license import Broker, read_license
from semiopen.formats.protocols import enclave_release_protocols
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.lease.tls import broker_context

_log = logging.getLogger("semiopen.enclave")

GRANT_SECONDS = 60  # The broker may first have to fetch the chip maker's certificates.
CHALLENGE_SECONDS = 10
STATEMENT_SECONDS = 5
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
        """Pass on the `Statement` of an enclave that is stopping, and has made a request."""


def is_stale(error: Exception) -> bool:
    """Whether it is a refusal that a new nonce may mend."""
    checks = {each.check for each in error.failures} if isinstance(error, RefusalError) else set()
    # A broker fetches no chip maker's certificates for a request whose nonce it has refused.
    return checks - {Check.AUTHENTICITY} == {Check.NONCE}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class SilenceError(OutageError):
    """No answer came, which is also what a wrong address looks like."""


class StatementRefusedError(GrantError):
    """The broker read a statement, and its ledger would not take it."""


class PartlyRefusedError(OutageError):
    """A broker refused a statement, but another that might take it did not say."""


class HttpGrantSource:
    """One broker. `Brokers` is the source for a licence, which may name several."""

    is_manual = False

    def __init__(self, broker: Broker) -> None:
        self.url = broker.url.rstrip("/")
        self._opener = urllib.request.build_opener(
            _NoRedirects, urllib.request.HTTPSHandler(context=broker_context(broker))
        )

    def challenge(self) -> bytes:
        return self._post("challenge", b"", CHALLENGE_SECONDS)

    def exchange(self, request: bytes) -> bytes:
        return self._post("grant", request, GRANT_SECONDS)

    def report(self, statement: bytes) -> None:
        reply = self._post("statement", statement, STATEMENT_SECONDS)
        Receipt.parse(reply, f"The receipt of {self.url}")

    def inquire(self, inquiry: bytes) -> bytes:
        """The `Standing` for a signed `Inquiry`."""
        return self._post("standing", inquiry, CHALLENGE_SECONDS)

    def _post(self, route: str, body: bytes, seconds: float) -> bytes:
        # `Broker` admits only http and https.
        request = urllib.request.Request(  # noqa: S310
            f"{self.url}/v1/{route}", body, {"Content-Type": "application/json"}
        )
        try:
            try:
                response = self._opener.open(request, timeout=seconds)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                status, answer = response.status, bytes(response.read(MAX_MESSAGE_BYTES))
                if response.length and len(answer) < MAX_MESSAGE_BYTES:
                    raise ConnectionError("its answer was cut short")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise (SilenceError if _may_pass(cause) else GrantError)(
                f"The broker at {self.url} cannot be reached: {cause}.",
                "Check the network, or ask the vendor.",
            ) from None
        try:
            fields = parse_json_object(answer, "It")
            if status == 200 or (status == 403 and "format" in fields):
                return answer
            problem = Problem.from_fields(fields, "It")
        except SemiOpenError:
            problem = Problem(code="", message="Check its address.")
        if problem.code == "protocol":
            raise ProtocolError(problem.message[:300], (problem.hint or "")[:300])
        said = f"The broker at {self.url} answered {status}. {problem.message[:300]}"
        if status >= 500 or status in (408, 429):
            raise OutageError(said)
        # A page from a proxy has no code, and says nothing of the statement.
        is_refusal = route == "statement" and problem.code and status in (400, 403)
        raise StatementRefusedError(said) if is_refusal else GrantError(said)


def _may_pass(cause: object) -> bool:
    """False where the address or the certificate must be wrong."""
    if isinstance(cause, ssl.SSLError):
        return isinstance(cause, ssl.SSLEOFError)
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    return isinstance(cause, OSError)


class FileGrantSource:
    """For an air gap: writes request.json into a folder, and waits for answer.json there.

    Its records of nonces only save wasted trips: the vendor's ledger makes a nonce single-use.
    """

    is_manual = True

    def __init__(self, folder: Path, license_path: StrPath) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._license_path = license_path
        self._asked, self._used = folder / "asked-nonces.txt", folder / "used-nonces.txt"
        self._nonce = ""
        self._has_reported = False

    def challenge(self) -> bytes:
        # Read again each time, since a renewed file brings new nonces.
        license = read_license(self._license_path)
        unused = set(license.nonces) - set(_nonces_in(self._used))
        if not unused:
            raise LicenseError(
                f"The licence {self._license_path} has no unused nonce.",
                "Ask the vendor for a file from `semiopen license renew --nonces N`.",
            )
        # A request that got no answer may have reached the vendor, so its nonce is the last resort.
        best = unused - set(_nonces_in(self._asked)) or unused
        self._nonce = secrets.choice([*best])  # So enclaves that share a licence seldom collide.
        # No vendor is there to make an offer, so this is the oldest version that is safe to speak.
        oldest = min(enclave_release_protocols(license.terms.is_simulated))
        return Challenge(nonce=self._nonce, protocols=[oldest]).to_bytes()

    def exchange(self, request: bytes) -> bytes:
        request_path, answer_path = self._folder / "request.json", self._folder / "answer.json"
        with _if_possible():
            _record(self._asked, self._nonce)
        write_private(request_path, request)
        _log.info("Send %s to the vendor, and save the answer as %s.", request_path, answer_path)
        size = None
        # Until it has stopped growing, since it may be copied in slowly.
        while not size or size != _size(answer_path):
            size = _size(answer_path)
            time.sleep(_POLL_SECONDS)
            if self._has_reported:  # An answer that comes now is for the next enclave.
                request_path.unlink(missing_ok=True)
                raise LicenseError("The enclave has stopped.")
        try:
            return _read(answer_path, MAX_MESSAGE_BYTES)
        finally:
            with _if_possible():
                request_path.unlink(missing_ok=True)
                answer_path.replace(self._folder / "answer.read.json")
                _record(self._used, self._nonce)

    def report(self, statement: bytes) -> None:
        self._has_reported = True
        path = self._folder / f"statement-{secrets.token_hex(4)}.json"
        write_private(path, statement)
        (self._folder / "request.json").unlink(missing_ok=True)
        _log.info("Send %s to the vendor to have the unused tokens returned.", path)


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """An answer may have taken days to come, so no failure to keep house may cost it."""
    try:
        yield
    except (SemiOpenError, OSError) as error:
        _log.warning("The exchange folder could not be brought up to date: %s", error)


def _nonces_in(record: Path) -> list[str]:
    if not os.path.lexists(record):
        return []
    return [found.decode() for found in _NONCE.findall(_read(record, _MAX_RECORD_BYTES))]


def _record(record: Path, nonce: str) -> None:
    if nonce not in (known := _nonces_in(record)):
        write_private(record, "\n".join([*known, nonce, ""]).encode())


def _read(path: Path, max_bytes: int) -> bytes:
    """The folder is the host's, so a link in it could lead to any file of the VM."""
    try:
        return read_capped(path, max_bytes, follow_links=False)
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None


def _size(path: Path) -> int | None:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return None
