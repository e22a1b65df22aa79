"""What every request passes through: who may call, how much it may send, its errors, and a client that leaves."""

import asyncio
import contextlib
import ipaddress
import time
import traceback
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.errors import EngineError
from jaxserve.serve import admin, wire
from jaxserve.serve.options import HttpOptions
from jaxserve.service.errors import STOPPING, UnavailableError
from jaxserve.service.room import Room
from jaxserve.service.service import Service

_CLIENT_LEFT = 499
_FORM_BYTES = 1 << 16
"""What an upload may have beside its file."""


class _Exchange:
    """One request's two channels. Once the body is in, a client that leaves cancels the task."""

    task: asyncio.Task[Any]

    def __init__(self, receive: Receive, send: Send, live: Room, limit: int, flag: str) -> None:
        self._receive, self._send, self._live, self._limit, self._flag = receive, send, live, limit, flag
        self._size, self._ended = 0, False
        self.status, self._is_events = 0, False
        self.watcher: asyncio.Task[None] | None = None

    def check_size(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"The body is larger than {self._flag} allows. Split it.")

    async def receive(self) -> Message:
        message = await self._receive()
        self._size += len(message.get("body", b""))
        self.check_size(self._size)
        if not message.get("more_body"):
            self.watch()
        return message

    def watch(self) -> None:
        async def until_gone() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not self._ended:
                self.task.cancel()

        self.watcher = self.watcher or asyncio.create_task(until_gone())

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._is_events = Headers(raw=message["headers"]).get("content-type", "").startswith(wire.EVENT_STREAM)
        else:
            self._ended = not message.get("more_body")
        with self._live.sending(self.task):
            await self._send(message)

    async def fail(self, scope: Scope, response: wire.Json) -> None:
        """Any other response that has begun is left unfinished, which closes the connection."""
        if not self.status:
            await response(scope, self._receive, self.send)
        elif self._is_events and not self._ended:
            await self.send({"type": "http.response.body", "body": b"data: %b\n\n" % bytes(response.body)})
        self.status = response.status_code


class Guard:
    def __init__(self, app: ASGIApp, service: Service, options: HttpOptions) -> None:
        self._app, self._service, self._options = app, service, options
        self._names = {name.lower() for name in ("localhost", options.host, *options.allowed_hosts)}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = self._options.max_message_bytes, "--max-message-bytes"
        if scope["path"] == "/v1/files":
            limit = self._options.max_job_bytes + _FORM_BYTES, "--max-job-bytes"
        started, exchange = time.perf_counter(), _Exchange(receive, send, self._service.live, *limit)
        exchange.task = task = asyncio.create_task(self._answer(scope, exchange))
        self._service.track(task)
        self._tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._tasks.remove(task)
            for each in filter(None, (task, exchange.watcher)):
                each.cancel()
            route = getattr(scope.get("route"), "path", "other")
            self._service.metrics.count_call(route, str(exchange.status or _CLIENT_LEFT), time.perf_counter() - started)

    async def _answer(self, scope: Scope, exchange: _Exchange) -> None:
        try:
            self._check(scope, headers := Headers(scope=scope))
            exchange.check_size(int(headers.get("content-length", 0)))
            if scope["method"] != "POST":
                exchange.watch()
            scope["app"] = self  # Starlette then raises its errors, in place of answering in plain text.
            await self._app(scope, exchange.receive, exchange.send)
            return
        except (asyncio.CancelledError, ClientDisconnect):
            if not self._stopped:
                exchange.status = _CLIENT_LEFT
                return
            response = wire.error_response(UnavailableError(STOPPING))
        except Exception as error:
            if isinstance(error, EngineError):
                self._service.check_engine()
            response = wire.error_response(error)
            traceback.clear_frames(error.__traceback__)  # Or the request's images wait for the garbage collector.
        with contextlib.suppress(OSError):
            await exchange.fail(scope, response)

    def _check(self, scope: Scope, headers: Headers) -> None:
        """A web page can reach loopback. Its requests name its origin, or after DNS rebinding its site as the host."""
        service, path = self._service, scope["path"]
        if (origin := headers.get("origin")) is not None and origin not in self._options.allowed_origins:
            raise HTTPException(403, f"Pages of {origin[:200]} may not call this server. See --allowed-origins.")
        name = _without_port(headers.get("host", "localhost")).lower()
        if not (name in self._names or _is_address(name) or (service.has_key and not self._options.on_loopback)):
            raise HTTPException(403, f"The server does not answer to the name {name[:200]}. See --allowed-hosts.")
        if path == "/health":
            service.check_engine()
            if service.failure.done():
                raise UnavailableError(STOPPING)
        else:
            service.check_key(headers.get("authorization", ""), admin=path in admin.PATHS)
        if path != "/metrics":
            service.check_serving()


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).strip("[]")


def _is_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False
