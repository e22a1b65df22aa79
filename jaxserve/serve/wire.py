"""Bodies of requests and responses, and the status that each exception becomes."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxserve.api import checks
from jaxserve.errors import AbortedError, EngineError, InvalidArgumentError, QueueFullError
from jaxserve.openai.errors import BODY_FAULTS, error_object, fault_of
from jaxserve.service.errors import DISK_FULL, NotFoundError, TurnedOffError, UnauthenticatedError, UnavailableError

logger = logging.getLogger(__name__)

EVENT_STREAM = "text/event-stream"
LONG_BODY_BYTES = 64 << 10
"""A longer one is read on a thread, so that streams go on meanwhile."""
_PIECE_BYTES = 256 << 10
_STATUSES: dict[type[Exception], int] = {
    **dict.fromkeys(BODY_FAULTS, 400),
    UnauthenticatedError: 401,
    TurnedOffError: 403,
    NotFoundError: 404,
    QueueFullError: 429,
    UnavailableError: 503,
    EngineError: 503,
}
_OF_AN_ABORT = {"grammar": 400, "stop_regex": 400, "not_finite": 500}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


async def json_body(request: Request) -> dict[str, Any]:
    """Whatever its content type, since `curl -d` calls JSON a form."""
    data = await request.body()
    try:
        body = await asyncio.to_thread(json.loads, data) if len(data) > LONG_BODY_BYTES else json.loads(data or b"{}")
    except ValueError as error:
        raise InvalidArgumentError(f"The body is not JSON: {error}. Send one object, in UTF-8.") from None
    if not isinstance(body, dict):
        raise checks.refuse("The body", body, "a JSON object")
    return body


def given(
    values: Mapping[str, Any], *, required: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    """Those that are not null. Any other key is refused."""
    values = {key: value for key, value in values.items() if value is not None}
    for key in values:
        if key not in required and key not in optional:
            raise checks.unknown("key", key, [*required, *optional])
    for key in required:
        if key not in values:
            raise InvalidArgumentError(f"The request has no {key}. Pass one.")
    return values


def encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


class Json(Response):
    """A long one goes out in pieces, so that a client that does not read it can be seen and dropped."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for end in range(_PIECE_BYTES, len(self.body) + _PIECE_BYTES, _PIECE_BYTES):
            piece = self.body[end - _PIECE_BYTES : end]
            await send({"type": "http.response.body", "body": piece, "more_body": end < len(self.body)})


class Pieces(Response):
    """Starlette's streaming response would leave its generator open when the call is cancelled."""

    def __init__(self, pieces: AsyncGenerator[bytes], media_type: str) -> None:
        self._pieces, self.media_type = pieces, media_type
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})  # Proxies must not gather events.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for piece in self._pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def event(data: Mapping[str, Any]) -> bytes:
    """One that has a type is named after it, as the Responses API has it."""
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, encode(data))


def error_response(error: Exception) -> Json:
    message, headers = str(error), {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, AbortedError):
        status = _OF_AN_ABORT.get(error.code, 503)
    elif status := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 0):
        message = fault_of(error)
    elif isinstance(error, OSError) and error.errno in DISK_FULL:
        status, message = 507, f"The server's disk is full ({error.strerror}). Free some space, and try again."
    else:
        logger.error("A call failed.", exc_info=error)
        status, message = 500, f"The server failed with {type(error).__name__}. Its log has more."
    return Json({"error": error_object(status, message)}, status, headers | _HEADERS.get(status, {}))
