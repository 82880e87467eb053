"""A checked, logged-in connection to an enclave."""

import hashlib
import socket
import ssl
from dataclasses import dataclass, field

from semiopen.formats.errors import EnclaveError
from semiopen.formats.frames import (
    PROTOCOL_VERSION,
    Hello,
    Login,
    Reply,
    Step,
    receive_frame,
    send_frame,
)
from semiopen.formats.signing import PublicKey

_LOGIN_SECONDS = 30


@dataclass(frozen=True)
class Expectation:
    """What an enclave's grant must name before the client tells it anything."""

    root: PublicKey
    package_id: str
    seal_id: str
    license_sha256: str | None
    tee: str


@dataclass(frozen=True)
class Endpoint:
    socket_path: str
    access_token: str = field(repr=False)


class Connection:
    """Not safe across threads. Raises OSError when the enclave goes away."""

    def __init__(self, endpoint: Endpoint, expected: Expectation) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # No authority signs this certificate. `_check` ties it to the vendor's grant instead.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        self._socket = context.wrap_socket(socket.socket(socket.AF_UNIX))
        try:
            self._socket.settimeout(_LOGIN_SECONDS)
            self._socket.connect(endpoint.socket_path)
            self._check(Hello.parse(receive_frame(self._socket, 0)[0], "The hello"), expected)
            login = Login(protocol=PROTOCOL_VERSION, access_token=endpoint.access_token)
            send_frame(self._socket, login)
            if problem := self._receive(0)[0].problem:
                raise problem.to_error()
            self._socket.settimeout(None)
        except BaseException:
            self.close()
            raise

    def step(self, step: Step, body: bytes, max_output_bytes: int) -> tuple[Reply, bytearray]:
        send_frame(self._socket, step, body)
        return self._receive(max_output_bytes)

    def close(self) -> None:
        self._socket.close()

    def _receive(self, max_body_bytes: int) -> tuple[Reply, bytearray]:
        header, body = receive_frame(self._socket, max_body_bytes)
        return Reply.parse(header, "The enclave's reply"), body

    def _check(self, hello: Hello, expected: Expectation) -> None:
        if PROTOCOL_VERSION not in hello.protocols:
            enclave_is_older = max(hello.protocols, default=0) < PROTOCOL_VERSION
            raise EnclaveError(
                f"The enclave speaks protocols {hello.protocols}, this client {PROTOCOL_VERSION}.",
                f"Upgrade semiopen in the {'enclave' if enclave_is_older else 'client'}.",
            )
        grant = hello.granted.open(expected.root)
        certificate = hashlib.sha256(self._socket.getpeercert(binary_form=True) or b"").hexdigest()
        for name, wanted, given in (
            ("TLS certificate", certificate, grant.tls_certificate_sha256),
            ("package", expected.package_id, grant.package_id),
            ("seal", expected.seal_id, grant.seal_id),
            ("licence", expected.license_sha256, grant.license_sha256),
            ("kind of TEE", expected.tee, grant.tee),
        ):
            if wanted != given:
                raise EnclaveError(
                    f"The enclave's grant names another {name}: {given}, not {wanted}."
                )
