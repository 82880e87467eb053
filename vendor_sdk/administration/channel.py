"""The builder's end of a sync's messages: it signs and encrypts orders, and checks replies."""

import base64
import hashlib
import http.client
import secrets
import ssl
import time
import urllib.request

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from semiopen.formats.errors import GrantError, LicenseError, SemiOpenError, SignerError
from semiopen.formats.signing import Envelope, PublicKey, Signer
from semiopen.formats.wire.problems import Problem
from semiopen.vendor_sdk.administration.messages import (
    HELLO_ROUTE,
    MAX_OPENING_BYTES,
    MAX_TASK_BYTES,
    ORDER_HEADER,
    ORDER_ROUTE,
    ORDER_SECONDS,
    Greeting,
    Introduction,
    Order,
    Part,
    Reply,
    Task,
)

_HELLO_SECONDS = 20
_TRIES_WHEN_TOO_FAST = 30


class _EveryStatus(urllib.request.HTTPErrorProcessor):
    """Raises for no status, and so follows no redirect."""

    def http_response(
        self, request: urllib.request.Request, response: http.client.HTTPResponse
    ) -> http.client.HTTPResponse:
        return response

    https_response = http_response


class Channel:
    """Trusts nothing but the broker's key with this fingerprint, with or without TLS."""

    def __init__(self, url: str, fingerprint: str, certificate: str | None) -> None:
        self._url, self._fingerprint = url, fingerprint
        tls = ssl.create_default_context(cadata=certificate) if url.startswith("https") else None
        self._opener = urllib.request.build_opener(
            _EveryStatus, urllib.request.HTTPSHandler(context=tls)
        )

    def greet(self) -> Introduction:
        greeting = Greeting(broker=self._fingerprint, nonce=secrets.token_hex(16))
        data = self._post(HELLO_ROUTE, greeting.to_bytes(), {}, MAX_OPENING_BYTES, _HELLO_SECONDS)
        what = f"The answer of {self._url}"
        signed = Envelope.parse(data, what)
        key = PublicKey.load(Introduction.parse(signed.unverified_payload, what).key, what)
        if key.fingerprint != self._fingerprint:
            raise SignerError(f"The server at {self._url} is not broker {self._fingerprint}.")
        introduction = key.open(signed, Introduction, what)
        if introduction.nonce != greeting.nonce:
            raise SignerError(f"{what} was made for another greeting.")
        return introduction

    def ask(self, root: Signer, ledger: str | None, task: Task) -> Reply:
        introduction, reply_key = self.greet(), X25519PrivateKey.generate()
        body = Part.TASK.encrypt(task, introduction.hpke_key)
        if len(body) > MAX_TASK_BYTES:
            raise LicenseError(f"A licence's records pass the limit of {MAX_TASK_BYTES:,} bytes.")
        order = root.sign(
            Order(
                broker=self._fingerprint,
                ledger=ledger,
                hpke_key=introduction.hpke_key,
                time=introduction.time,
                task_sha256=hashlib.sha256(body).hexdigest(),
                task_bytes=len(body),
                reply_key=reply_key.public_key().public_bytes_raw(),
            )
        )
        header = base64.b64encode(Part.ORDER.encrypt(order, introduction.hpke_key)).decode()
        data = self._post(ORDER_ROUTE, body, {ORDER_HEADER: header}, MAX_TASK_BYTES, ORDER_SECONDS)
        what = f"The reply of {self._url}"
        signed = Envelope.parse(Part.REPLY.decrypt(data, reply_key), what)
        reply = PublicKey(introduction.key).open(signed, Reply, what)
        if reply.order_sha256 != hashlib.sha256(order.unverified_payload).hexdigest():
            raise SignerError(f"{what} was made for another order.")
        if problem := reply.problem:
            raise LicenseError(
                f"The broker at {self._url} says: {problem.message[:500]}",
                problem.hint and f"On the broker: {problem.hint[:500]}",
            )
        return reply

    def _post(
        self, route: str, body: bytes, headers: dict[str, str], max_bytes: int, seconds: float
    ) -> bytes:
        headers = {"Content-Type": "application/octet-stream", **headers}
        request = urllib.request.Request(self._url + route, body, headers)  # noqa: S310
        for _ in range(_TRIES_WHEN_TOO_FAST):
            status, data = self._send(request, max_bytes, seconds)
            if status != 429:
                break
            time.sleep(1)
        if status == 200:
            return data
        try:
            problem = Problem.parse(data, "It")
        except SemiOpenError:
            problem = Problem(
                code="", message="", hint="Check its URL, and upgrade semiopen there."
            )
        raise GrantError(
            f"The broker at {self._url} answered {status}. {problem.message[:300]}".strip(),
            problem.hint and problem.hint[:300],
        )

    def _send(
        self, request: urllib.request.Request, max_bytes: int, seconds: float
    ) -> tuple[int, bytes]:
        deadline, data = time.monotonic() + seconds, bytearray()
        try:
            with self._opener.open(request, timeout=seconds) as response:
                while len(data) <= max_bytes and (piece := response.read1(1 << 16)):
                    data += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                if len(data) > max_bytes and response.status == 200:
                    raise ValueError(f"its answer is over {max_bytes:,} bytes")
                return response.status, bytes(data)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", None) or error
            hint = "Check that it is running, and sync again."
            if isinstance(reason, ssl.SSLCertVerificationError):
                reason = f"its certificate is not trusted ({reason.verify_message.rstrip('.')})"
                hint = "Give its URL and --certificate FILE, with the certificate or its CA's."
            raise GrantError(
                f"The broker at {self._url} cannot be reached: {reason}.", hint
            ) from None
