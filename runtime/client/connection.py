"""A checked, logged-in connection to an enclave."""

import hashlib
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from semiopen.formats.errors import EnclaveError, ProtocolError, SemiOpenError
from semiopen.formats.licensing.key_release import MAX_TRANSIT_SECONDS, SIMULATED
from semiopen.formats.protocols import RAGGED_PROTOCOL, STEP_PROTOCOLS, Offer, agree
from semiopen.formats.signing import PublicKey
from semiopen.formats.wire.connection_file import parse_address
from semiopen.formats.wire.frames import Hello, Login, RaggedStep, Reply, Step
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.process.framing import receive_frame, send_frame
from semiopen.runtime.process.sockets import hang_up, tune

_LOGIN_SECONDS = 10


@dataclass(frozen=True)
class Expectation:
    """What an enclave's grant must name before the client tells it anything."""

    root: PublicKey
    package_id: str
    seal_id: str
    license_id: str | None
    tee: str


@dataclass(frozen=True)
class Endpoint:
    address: str
    expected: Expectation
    access_token: str = field(repr=False)


class Locator(Protocol):
    reconnect_seconds: float

    def endpoints(self, *, is_check: bool = False) -> list[Endpoint]:
        """A check has no tokens to compute, and so is less reason to start an enclave."""

    def each(self) -> "Sequence[Locator]":
        """A locator for each of the enclaves that this one tries in turn."""

    def stop(self) -> None:
        """End any enclave of this object's own. `endpoints` would start another."""


class UnreachableError(EnclaveError):
    """Nothing answers, as during a restart."""


class Connection:
    """Only `interrupt` is safe across threads. Raises OSError when the enclave goes away."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.broken_for: SemiOpenError | None = None
        self._socket = _open(endpoint.address)
        try:
            hello = receive_frame(self._socket, 0, _LOGIN_SECONDS)[0]
            offered = Offer.parse(hello, "The hello").protocols
            self.protocol = agree("client", STEP_PROTOCOLS, "enclave", offered)
            self._check(Hello.parse(hello, "The hello"), endpoint.expected)
            login = Login(protocol=self.protocol, access_token=endpoint.access_token)
            send_frame(self._socket, login)
            self.welcome = self._receive(0, _LOGIN_SECONDS)[0]
            if self.welcome.problem:
                raise self.welcome.problem.to_error()
            self._socket.settimeout(None)
        except BaseException:
            self.close()
            raise

    @property
    def takes_ragged_steps(self) -> bool:
        return self.protocol >= RAGGED_PROTOCOL

    def step(
        self, step: Step | RaggedStep, body: bytes, max_output_bytes: int
    ) -> tuple[Reply, bytearray]:
        if isinstance(step, RaggedStep) and not self.takes_ragged_steps:
            refusal = ProtocolError("This enclave takes one sequence's past in a step.")
            return Reply(problem=Problem.from_error(refusal)), bytearray()
        send_frame(self._socket, step, body)
        return self._receive(max_output_bytes, None)

    def interrupt(self, reason: SemiOpenError) -> None:
        self.broken_for = reason
        hang_up(self._socket)

    def close(self) -> None:
        self._socket.close()

    def _receive(self, max_body_bytes: int, seconds: float | None) -> tuple[Reply, bytearray]:
        header, body = receive_frame(self._socket, max_body_bytes, seconds)
        return Reply.parse(header, "The enclave's reply"), body

    def _check(self, hello: Hello, expected: Expectation) -> None:
        # A stolen grant key could backdate its grants, and no honest lease outlives it for longer.
        grant = hello.granted.open(expected.root, time.time() - MAX_TRANSIT_SECONDS)
        if grant.lease is None and grant.tee != SIMULATED:
            raise EnclaveError("The enclave's grant has no lease, as only a simulated one may.")
        certificate = hashlib.sha256(self._socket.getpeercert(binary_form=True) or b"").hexdigest()
        for name, wanted, given in (
            ("TLS certificate", certificate, grant.tls_certificate_sha256),
            ("package", expected.package_id, grant.package_id),
            ("seal", expected.seal_id, grant.seal_id),
            ("licence", expected.license_id, grant.lease.license_id if grant.lease else None),
            ("kind of TEE", expected.tee, grant.tee),
        ):
            if wanted != given:
                raise EnclaveError(
                    f"The enclave's grant names another {name}: {given}, not {wanted}."
                )


def connect_to_first(endpoints: Sequence[Endpoint]) -> Connection:
    """Try each in order. A refusal is reported in preference to silence from the others."""
    refusals, silences = [], []
    for endpoint in endpoints:
        try:
            return Connection(endpoint)
        except SemiOpenError as error:
            refusals.append(error)
        except OSError as error:
            silences.append(f"{endpoint.address} ({error.strerror or error})")
    if refusals:
        raise refusals[0]
    raise UnreachableError(
        f"The enclave cannot be reached at {', '.join(silences)}.",
        "Check that it is running. It stops when its lease ends.",
    )


def _open(address: str) -> ssl.SSLSocket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # No authority signs this certificate. `_check` ties it to the vendor's grant instead.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    target = parse_address(address)
    is_path = isinstance(target, str)
    with (
        socket.socket(socket.AF_UNIX)
        if isinstance(target, str)
        else socket.create_connection(target, _LOGIN_SECONDS)
    ) as plain:
        plain.settimeout(_LOGIN_SECONDS)
        if is_path:
            plain.connect(target)
        tune(plain)
        return context.wrap_socket(plain)
