"""The builder's end of a sync's messages: it signs and encrypts orders, and checks replies."""

import base64
import hashlib
import http.client
import secrets
import ssl
import time
import urllib.error
import urllib.request

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from semiopen.formats.errors import (
    GrantError,
    LicenseError,
    NewerFormatError,
    SemiOpenError,
    SignerError,
)
from semiopen.formats.licensing.license import Broker
from semiopen.formats.signing import Envelope, PublicKey, Signer
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.enclave.lease.tls import broker_context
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
    Survey,
    Task,
)
from semiopen.vendor_sdk.administration.posting import TooLongError, post

_HELLO_SECONDS = 20
_SURVEY_SECONDS = 60  # Other brokers' revocations wait for it.
_TRIES_WHEN_TOO_FAST = 30

# Anyone on the path can forge a refusal, so its code only chooses among these words.
_SYNC_AGAIN = "Sync again. If that fails too, check that no other server answers at this URL."
_REFUSALS = {
    (HELLO_ROUTE, "signer"): (
        "It has no key with that fingerprint.",
        "Check the URL. `semiopen broker init` prints the fingerprint on the broker itself, which "
        "is the only place to take it from.",
    ),
    (ORDER_ROUTE, "signer"): ("It took the order for stale, or not its root's.", _SYNC_AGAIN),
    (ORDER_ROUTE, "integrity"): ("It has restarted, or the order was changed.", _SYNC_AGAIN),
}
_OTHER_REFUSAL = "", "Check its URL, its log and any proxy, and that semiopen is up to date there."


class Channel:
    """Trusts nothing but the broker's key with this fingerprint, with or without TLS.

    No error quotes text that this key has not signed.
    """

    def __init__(self, url: str, fingerprint: str, certificate: str | None) -> None:
        self._url, self._fingerprint = url, fingerprint
        address = Broker(url=url, certificate=certificate)
        self._tls = broker_context(address) if url.startswith("https") else None

    def greet(self) -> Introduction:
        greeting = Greeting(broker=self._fingerprint, nonce=secrets.token_hex(16))
        data = self._post(HELLO_ROUTE, greeting.to_bytes(), {}, MAX_OPENING_BYTES, _HELLO_SECONDS)
        what = f"The answer of {self._url}"
        try:
            signed = Envelope.parse(data, what)
            key = PublicKey.load(Introduction.parse(signed.unverified_payload, what).key, what)
            introduction = key.open(signed, Introduction, what)
        except NewerFormatError:
            raise NewerFormatError(f"{what} is in a newer format.", "Upgrade semiopen.") from None
        except SemiOpenError:
            introduction = None
        if introduction is None or key.fingerprint != self._fingerprint:
            raise SignerError(f"The server at {self._url} is not broker {self._fingerprint}.")
        if introduction.nonce != greeting.nonce:
            raise SignerError(f"{what} was made for another greeting.")
        return introduction

    def survey(self, root: Signer) -> Survey:
        survey = self.ask(root, None, Task(wants_survey=True)).survey
        if survey is None:
            raise SignerError(f"The broker at {self._url} did not say what it has.")
        return survey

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
        seconds = _SURVEY_SECONDS if task.wants_survey else ORDER_SECONDS
        data = self._post(ORDER_ROUTE, body, {ORDER_HEADER: header}, MAX_TASK_BYTES, seconds)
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
        deadline = time.monotonic() + seconds
        for _ in range(_TRIES_WHEN_TOO_FAST):
            status, data = self._send(request, max_bytes, deadline)
            if status != 429 or time.monotonic() + 1 >= deadline:
                break
            time.sleep(1)
        if status == 200:
            return data
        try:
            code = Problem.parse(data, "It").code
        except SemiOpenError:
            code = ""
        reason, hint = _REFUSALS.get((route, code), _OTHER_REFUSAL)
        raise GrantError(f"The server at {self._url} answered {status}. {reason}".strip(), hint)

    def _send(
        self, request: urllib.request.Request, max_bytes: int, deadline: float
    ) -> tuple[int, bytes]:
        try:
            return post(request, self._tls, max_bytes, deadline)
        except (OSError, ValueError, http.client.HTTPException, TooLongError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
        hint = "Check that it is running, and sync again."
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = f"its certificate is not trusted ({cause.verify_message.rstrip('.')})"
            hint = "Give its URL and --certificate FILE, with the certificate or its CA's."
        elif isinstance(cause, TooLongError):
            reason = f"its answer is over {max_bytes:,} bytes"
        elif isinstance(cause, TimeoutError):
            reason = "it took too long"
        else:  # Only the system's own words, since other errors quote what was received.
            reason = getattr(cause, "strerror", None) or "no HTTP answer came from it"
        raise GrantError(f"The broker at {self._url} cannot be reached: {reason}.", hint)
