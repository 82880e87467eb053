"""The broker's routes. Needs the `broker` extra."""

import logging
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable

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
from semiopen.formats.licensing.key_release import MAX_MESSAGE_BYTES, Request, Statement
from semiopen.formats.protocols import RELEASE_PROTOCOLS
from semiopen.formats.signing import Envelope
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.process.rate_limit import RateLimit
from semiopen.vendor_sdk.broker.http_gate import gate_class
from semiopen.vendor_sdk.granting.granter import Granter

_log = logging.getLogger("semiopen.broker")

_MAX_ADDRESSES = 10_000


class _Health(OpenRecord):
    status: str = "ok"
    protocols: list[Count]


class _Receipt(OpenRecord):
    returned_tokens: Count


def _respond(status: int, record: Record) -> Response:
    return Response(record.to_bytes(), status, media_type="application/json")


def _refuse(status: int, code: str, message: str) -> Response:
    return _respond(status, Problem(code=code, message=message))


def make_app(granter: Granter, max_requests_per_second: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    rates: OrderedDict[str, RateLimit] = OrderedDict()

    def is_too_fast(request: HttpRequest) -> bool:
        address = request.client.host if request.client else ""
        rate = rates.setdefault(address, RateLimit(max_requests_per_second))
        rates.move_to_end(address)
        if len(rates) > _MAX_ADDRESSES:
            rates.popitem(last=False)
        return not rate.admits()

    async def handle(request: HttpRequest, work: Callable[[bytes], Response]) -> Response:
        if is_too_fast(request):
            message = f"An address may send {max_requests_per_second:,} requests a second."
            response = _refuse(429, "rate", message)
            response.headers["Retry-After"] = "1"
            return response
        too_large = _refuse(413, "size", f"A request may have {MAX_MESSAGE_BYTES:,} bytes.")
        if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            return too_large
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_MESSAGE_BYTES:
                    return too_large
            return await run_in_threadpool(work, bytes(body))
        except ClientDisconnect:
            return _refuse(400, "format", "The request was cut short.")
        except (KeyStoreError, LicenseError, OSError) as error:
            _log.error("%s", error)  # It names the broker's own files.
            return _refuse(503, "broker", "The broker cannot use its keys or its ledger.")
        except SemiOpenError as error:
            status = 400 if isinstance(error, FormatError | ProtocolError) else 403
            return _respond(status, Problem.from_error(error))

    def check_health(_: bytes) -> Response:
        granter.check_health()
        return _respond(200, _Health(protocols=[*RELEASE_PROTOCOLS]))

    def decide(body: bytes) -> Response:
        answer = granter.decide(Request.parse(body, "The request"))
        return _respond(200 if answer.granted else 403, answer)

    def settle(body: bytes) -> Response:
        returned = granter.settle(Statement.parse(body, "The statement"))
        return _respond(200, _Receipt(returned_tokens=returned))

    def tell_standing(body: bytes) -> Response:
        return _respond(200, granter.standing(Envelope.parse(body, "The inquiry")))

    @app.get("/health")
    async def health(request: HttpRequest) -> Response:
        return await handle(request, check_health)

    @app.post("/v1/challenge")
    async def challenge(request: HttpRequest) -> Response:
        return await handle(request, lambda _: _respond(200, granter.challenge()))

    @app.post("/v1/grant")
    async def grant(request: HttpRequest) -> Response:
        return await handle(request, decide)

    @app.post("/v1/statement")
    async def statement(request: HttpRequest) -> Response:
        return await handle(request, settle)

    @app.post("/v1/standing")
    async def standing(request: HttpRequest) -> Response:
        return await handle(request, tell_standing)

    return app


def run_app(
    granter: Granter,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    max_requests_per_second: int,
) -> None:
    config = uvicorn.Config(
        make_app(granter, max_requests_per_second),
        http=gate_class(tls),
        ws="none",
        lifespan="off",
        headers=[("connection", "close")],  # One request each, so one deadline covers it.
        backlog=128,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])
