"""Telling the server's clients, in OpenAI's form, what is wrong with the enclave or the licence."""

import asyncio
import json
import re
from pathlib import Path
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from semiopen.formats import errors
from semiopen.formats.wire.problems import Problem
from semiopen.runtime.client.connection import UnreachableError
from semiopen.runtime.compat.transformers import served_error
from semiopen.runtime.endpoint.health import reported_trouble

# A model's text cannot look like this, since it comes within JSON, where a newline is escaped.
_ERROR_EVENT = re.compile(rb'^data: (\{"error": ".*"\})$', re.MULTILINE)
_KINDS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), UnreachableError)
    if isinstance(kind, type) and issubclass(kind, errors.SemiOpenError)
}


class EnclaveMiddleware:
    def __init__(self, app: ASGIApp, health_folder: Path) -> None:
        self._app, self._health_folder = app, health_folder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == "/health" and (
            trouble := await asyncio.to_thread(reported_trouble, self._health_folder)
        ):
            unhealthy = {"status": "unhealthy", "reason": str(trouble)}
            await JSONResponse(unhealthy, 503)(scope, receive, send)
            return
        has_begun = is_stream = False

        async def send_in_words(message: Message) -> None:
            nonlocal has_begun, is_stream
            if message["type"] == "http.response.start":
                kind = dict(message["headers"]).get(b"content-type", b"")
                has_begun, is_stream = True, kind.startswith(b"text/event-stream")
            elif is_stream and "body" in message:
                message["body"] = _ERROR_EVENT.sub(_event_in_words, message["body"])
            await send(message)

        try:
            await self._app(scope, receive, send_in_words)
        except (RuntimeError, errors.SemiOpenError) as error:
            if (own := own_error(error)) is None or has_begun:
                raise
            await JSONResponse(_described(own), _status(own))(scope, receive, send)


def own_error(error: Exception | str) -> errors.SemiOpenError | None:
    """The same error, if it is one of semiopen's. Those of the model's process come as text."""
    if isinstance(error, errors.SemiOpenError):
        return error
    name, words = served_error(str(error))
    return _KINDS[name](words) if name in _KINDS else None


def _event_in_words(event: re.Match[bytes]) -> bytes:
    own = own_error(json.loads(event[1])["error"])
    return event[0] if own is None else b"data: " + json.dumps(_described(own)).encode()


def _status(error: errors.SemiOpenError) -> int:
    return 400 if isinstance(error, errors.SealedError | errors.SourceError) else 503


def _described(error: errors.SemiOpenError) -> dict[str, Any]:
    kind = "invalid_request_error" if _status(error) == 400 else "server_error"
    code = Problem.from_error(error).code
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
