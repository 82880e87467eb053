"""The broker's routes and limits. Needs the `broker` extra."""

import asyncio
import logging
import socket
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import uvicorn
from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from semiopen.formats.documents import Count, OpenRecord, Record
from semiopen.formats.errors import FormatError, KeyStoreError, LicenseError, SemiOpenError
from semiopen.formats.frames import Problem
from semiopen.formats.release import MAX_MESSAGE_BYTES, Request, Statement
from semiopen.runtime.enclave.limits import RateLimit
from semiopen.vendor_sdk.release.granter import Granter

_log = logging.getLogger("semiopen.broker")

_REQUEST_SECONDS = 10
_MAX_UNFINISHED = 256
_MAX_CONNECTIONS = 768
_MAX_ADDRESSES = 10_000


class _Health(OpenRecord):
    status: str = "ok"
    protocols: list[Count] = [1]  # noqa: RUF012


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
            status = 400 if isinstance(error, FormatError) else 403
            return _respond(status, Problem.from_error(error))

    def check_health(_: bytes) -> Response:
        granter.check_health()
        return _respond(200, _Health())

    def decide(body: bytes) -> Response:
        answer = granter.decide(Request.parse(body, "The request"))
        return _respond(200 if answer.granted else 403, answer)

    def settle(body: bytes) -> Response:
        returned = granter.settle(Statement.parse(body, "The statement"))
        return _respond(200, _Receipt(returned_tokens=returned))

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

    return app


class _Impatient(H11Protocol):
    """uvicorn waits for ever for a request, so stalled peers could fill every connection."""

    _unfinished: ClassVar[dict["_Impatient", asyncio.TimerHandle]] = {}

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unfinished[self] = self.loop.call_later(_REQUEST_SECONDS, self._drop)
        if len(self._unfinished) > _MAX_UNFINISHED:
            next(iter(self._unfinished))._drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is not None and not self.cycle.more_body:
            self._stop_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _drop(self) -> None:
        self._stop_timer()
        self.transport.abort()

    def _stop_timer(self) -> None:
        if timer := self._unfinished.pop(self, None):
            timer.cancel()


def run_app(
    granter: Granter,
    listener: socket.socket,
    tls: tuple[str, str] | None,
    max_requests_per_second: int,
) -> None:
    config = uvicorn.Config(
        make_app(granter, max_requests_per_second),
        http=_Impatient,
        ws="none",
        lifespan="off",
        headers=[("connection", "close")],  # One request each, so one deadline covers it.
        limit_concurrency=_MAX_CONNECTIONS,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])
