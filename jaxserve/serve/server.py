"""Puts the routes together, and runs them on uvicorn."""

import asyncio
import contextlib
import socket
from typing import Any

import prometheus_client
import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.errors import InvalidArgumentError
from jaxserve.serve import admin
from jaxserve.serve.batches import Batches
from jaxserve.serve.guard import Guard
from jaxserve.serve.inference import Inference
from jaxserve.serve.options import HttpOptions
from jaxserve.service.errors import NotFoundError
from jaxserve.service.service import Service

_BACKLOG = 4096
_IDLE_SECONDS = 120
"""Longer than clients and proxies keep a connection, so that none sends a request just as it closes."""


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """The service drains first."""
        return contextlib.nullcontext()


class HttpServer:
    def __init__(self, service: Service, options: HttpOptions) -> None:
        async def health(_: Request) -> Response:
            return Response()

        async def metrics(_: Request) -> Response:
            page = prometheus_client.generate_latest(service.metrics.registry)
            return Response(page, media_type="text/plain; version=0.0.4")

        routes = [*Inference(service).routes(), *Batches(service).routes(), *admin.routes(service)]
        routes += [Route("/health", health), Route("/metrics", metrics)]
        self._options = options
        self._guard = Guard(Router(routes, redirect_slashes=False, default=_not_found), service, options)
        self.app: ASGIApp = self._guard
        if options.allowed_origins:
            self.app = CORSMiddleware(self.app, options.allowed_origins, allow_methods=["*"], allow_headers=["*"])
        config = uvicorn.Config(
            self.app,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # It would log each client that misbehaves or is dropped.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        self._server = _Uvicorn(config)

    async def listen(self) -> dict[str, str]:
        options = self._options
        try:
            family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
            listener = socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InvalidArgumentError(
                f"Cannot listen on {options.address(options.port)}: {error.strerror}. Change --host or --port."
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        self._running = asyncio.create_task(self._server.serve([listener]))
        address = options.address(listener.getsockname()[1])
        return {"address": address, "url": f"{'https' if options.tls_cert else 'http'}://{address}"}

    async def announce(self, *, serving: bool) -> None:
        """`/health` asks the service each time."""

    async def stop(self) -> None:
        self._guard.stop()
        self._server.should_exit = True
        await self._running


async def _not_found(scope: Scope, _: Receive, __: Send) -> None:
    path = scope["path"][:200]
    raise NotFoundError(
        f"There is no route {path}." + " OpenAI's routes start with /v1." * (not path.startswith("/v1/"))
    )
