"""The broker's routes. Needs the `broker` extra."""

import logging
import ssl
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import FastAPI, Request as HttpRequest, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from semiopen.formats.documents import Count, OpenRecord, Record
from semiopen.formats.errors import (
    FormatError,
    KeyStoreError,
    LicenseError,
    ProtocolError,
    SemiOpenError,
)
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Receipt, Request, Statement
from semiopen.formats.protocols import RELEASE_PROTOCOLS
from semiopen.formats.signing import Envelope
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.process.rate_limit import RateLimit
from semiopen.vendor_sdk.administration import messages
from semiopen.vendor_sdk.administration.responder import Responder
from semiopen.vendor_sdk.broker.http_gate import gate_class, spare
from semiopen.vendor_sdk.broker.metrics import Metrics
from semiopen.vendor_sdk.broker.watch import Watch
from semiopen.vendor_sdk.granting.granter import Granter

_log = logging.getLogger("semiopen.broker")

_MAX_ADDRESSES = 10_000

_Handler = Callable[[HttpRequest], Awaitable[Response]]


class _Health(OpenRecord):
    status: str = "ok"
    protocols: list[Count]


class _TooLargeError(SemiOpenError):
    pass


def _respond(status: int, record: Record) -> Response:
    return Response(record.to_bytes(), status, media_type="application/json")


def _refuse(status: int, code: str, message: str) -> Response:
    return _respond(status, Problem(code=code, message=message))


def _unavailable() -> Response:
    return _refuse(503, "broker", "The broker cannot use its keys or its ledger.")


async def _read_body(request: HttpRequest, max_bytes: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= max_bytes:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                break
        else:
            return bytes(body)
    raise _TooLargeError(f"A request may have {max_bytes:,} bytes.")


def _in_thread(work: Callable[[bytes], Response], max_bytes: int = MAX_MESSAGE_BYTES) -> _Handler:
    async def handle(request: HttpRequest) -> Response:
        return await run_in_threadpool(work, await _read_body(request, max_bytes))

    return handle


class _Doorway:
    """What every route shares: the limit on each address, the statuses of errors, and counting."""

    def __init__(self, metrics: Metrics, max_requests_per_second: int) -> None:
        self._metrics, self._per_second = metrics, max_requests_per_second
        self._rates: OrderedDict[str, RateLimit] = OrderedDict()

    def around(self, route: str, handler: _Handler) -> _Handler:
        async def handle(request: HttpRequest) -> Response:
            began, status = time.monotonic(), 500
            try:
                response = await self._answer(request, handler)
                status = response.status_code
                return response
            finally:
                self._metrics.count_request(route, status, time.monotonic() - began)

        return handle

    async def _answer(self, request: HttpRequest, handler: _Handler) -> Response:
        if self._is_too_fast(request):
            message = f"An address may send {self._per_second:,} requests a second."
            response = _refuse(429, "rate", message)
            response.headers["Retry-After"] = "1"
            return response
        try:
            return await handler(request)
        except ClientDisconnect:
            return _refuse(400, "format", "The request was cut short.")
        except _TooLargeError as error:
            return _refuse(413, "size", error.message)
        except (KeyStoreError, LicenseError, OSError) as error:
            _log.error("%s", error)  # It names the broker's own files.
            return _unavailable()
        except SemiOpenError as error:
            status = 400 if isinstance(error, FormatError | ProtocolError) else 403
            return _respond(status, Problem.from_error(error))

    def _is_too_fast(self, request: HttpRequest) -> bool:
        address = request.client.host if request.client else ""
        rate = self._rates.setdefault(address, RateLimit(self._per_second))
        self._rates.move_to_end(address)
        if len(self._rates) > _MAX_ADDRESSES:
            self._rates.popitem(last=False)
        return not rate.admits()


def make_app(
    granter: Granter,
    responder: Responder,
    watch: Watch,
    metrics: Metrics,
    max_requests_per_second: int,
) -> FastAPI:
    def check_health(_: bytes) -> Response:
        if not watch.check_health():
            return _unavailable()
        return _respond(200, _Health(protocols=[*RELEASE_PROTOCOLS]))

    def challenge(_: bytes) -> Response:
        return _respond(200, granter.challenge())

    def decide(body: bytes) -> Response:
        answer = granter.decide(Request.parse(body, "The request"))
        metrics.count_answer(answer)
        return _respond(200 if answer.granted else 403, answer)

    def settle(body: bytes) -> Response:
        returned = granter.settle(Statement.parse(body, "The statement"))
        metrics.statements.inc()
        return _respond(200, Receipt(returned_tokens=returned))

    def tell_standing(body: bytes) -> Response:
        return _respond(200, granter.standing(Envelope.parse(body, "The inquiry")))

    def introduce(body: bytes) -> Response:
        return _respond(200, responder.introduce(body))

    async def obey(request: HttpRequest) -> Response:
        header = request.headers.get(messages.ORDER_HEADER, "")
        admitted = await run_in_threadpool(responder.admit, header)  # Before any of the body.
        spare(request.scope, messages.ORDER_SECONDS)
        body = await _read_body(request, admitted.order.task_bytes)
        reply = await run_in_threadpool(responder.carry_out, admitted, body)
        return Response(reply, media_type="application/octet-stream")

    app, doorway = FastAPI(openapi_url=None), _Doorway(metrics, max_requests_per_second)
    for method, route, handler in (
        ("GET", "/health", _in_thread(check_health)),
        ("POST", "/v1/challenge", _in_thread(challenge)),
        ("POST", "/v1/grant", _in_thread(decide)),
        ("POST", "/v1/statement", _in_thread(settle)),
        ("POST", "/v1/standing", _in_thread(tell_standing)),
        ("POST", messages.HELLO_ROUTE, _in_thread(introduce, messages.MAX_OPENING_BYTES)),
        ("POST", messages.ORDER_ROUTE, obey),
    ):
        app.add_api_route(route, doorway.around(route, handler), methods=[method])
    return app


def make_server(app: FastAPI, tls: ssl.SSLContext | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=gate_class(tls),
        ws="none",
        lifespan="off",
        headers=[("connection", "close")],  # One request each, so one deadline covers it.
        backlog=128,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)
