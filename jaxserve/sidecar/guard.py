"""What every call passes through: the token, whether the server takes calls, the status, and the metrics."""

import asyncio
import functools
import hmac
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc import StatusCode

from jaxserve.errors import EngineError, QueueFullError
from jaxserve.sidecar.metrics import Metrics
from jaxserve.sidecar.requests import check_known
from jaxserve.sidecar.status import StatusError, status_of

STOPPING = "The server is shutting down. Send this to another, or again after its restart."

type Context = grpc.aio.ServicerContext[Any, Any]
type Behaviour = Callable[[Any, Context], Awaitable[Any]]


class Guard(grpc.aio.ServerInterceptor):
    """The methods of `jaxserve.v1` are all coroutines, which stream with `context.read` and `context.write`."""

    def __init__(self, token: str | None, metrics: Metrics, on_failure: Callable[[EngineError], None]) -> None:
        self._token, self._metrics, self._on_failure = token, metrics, on_failure
        self.ready = False
        self.draining = asyncio.get_running_loop().create_future()
        self.calls: set[asyncio.Task[Any]] = set()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path, handler = handler_call_details.method, await continuation(handler_call_details)
        if handler is None or path.startswith("/grpc.health."):  # Probes cannot send a token.
            return handler
        method = path.rpartition("/")[2]
        if not self._authorized(handler_call_details.invocation_metadata):
            message = "The bearer token is missing or wrong. Send the header `authorization: Bearer TOKEN`."
            return self._refusal(method, StatusCode.UNAUTHENTICATED, message)
        if not path.startswith("/jaxserve."):
            return handler
        if self.draining.done() or not self.ready:
            message = STOPPING if self.draining.done() else "The model is still loading. Wait for the health service."
            return self._refusal(method, StatusCode.UNAVAILABLE, message)
        kind = "_".join(
            "stream" if side else "unary" for side in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = functools.partial(self._call, method, getattr(handler, kind), not handler.request_streaming)
        return handler._replace(**{kind: behaviour})

    async def until_draining(self, task: asyncio.Task[Any]) -> bool:
        """Waits for a task that could go on for ever. False if the server began to shut down, which cancels it."""
        try:
            await asyncio.wait([task, self.draining], return_when=asyncio.FIRST_COMPLETED)
            return task.done()
        finally:
            task.cancel()

    async def _call(self, method: str, behaviour: Behaviour, unary: bool, request: Any, context: Context) -> Any:
        started, code = time.perf_counter(), StatusCode.CANCELLED
        self.calls.add(task := this_call())
        task.add_done_callback(self.calls.discard)
        try:
            if unary:
                check_known(request)
            response = await behaviour(request, context)
            code = StatusCode.OK
            return response
        except Exception as error:
            code, message = self.status_of(error)
            await context.abort(code, message)
        finally:
            self._metrics.count_call(method, code, time.perf_counter() - started)

    def status_of(self, error: Exception) -> tuple[StatusCode, str]:
        """An engine that has failed also ends the server, so that whatever supervises it starts another."""
        if isinstance(error, EngineError) and not isinstance(error, QueueFullError):
            self._on_failure(error)
        return status_of(error)

    def _authorized(self, metadata: Any) -> bool:
        if self._token is None:
            return True
        scheme, _, token = dict(metadata).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(token.encode(errors="replace"), self._token.encode())

    def _refusal(self, method: str, code: StatusCode, message: str) -> Any:
        """A two-way handler fits any method, and answers without reading the request."""

        async def refuse(_: Any, __: Context) -> None:
            raise StatusError(code, message)

        return grpc.stream_stream_rpc_method_handler(functools.partial(self._call, method, refuse, False))


def this_call() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
