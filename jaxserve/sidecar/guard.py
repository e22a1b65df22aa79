"""What every call passes through: the token, whether the server takes calls, the status, and the metrics."""

import asyncio
import functools
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc import StatusCode

from jaxserve.errors import EngineError, JaxserveError
from jaxserve.service.room import this_call
from jaxserve.service.service import Service
from jaxserve.sidecar.requests import check_known
from jaxserve.sidecar.status import StatusError, status_of

type Context = grpc.aio.ServicerContext[Any, Any]
type Behaviour = Callable[[Any, Context], Awaitable[Any]]


class Guard(grpc.aio.ServerInterceptor):
    """The methods of `jaxserve.v1` are all coroutines, which stream with `context.read` and `context.write`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path, handler = handler_call_details.method, await continuation(handler_call_details)
        if handler is None or path.startswith("/grpc.health."):  # Probes cannot send a token.
            return handler
        method, metadata = path.rpartition("/")[2], dict(handler_call_details.invocation_metadata)
        try:
            self._service.check_key(metadata.get("authorization", ""), admin=path.startswith("/jaxserve.v1.Admin/"))
            if not path.startswith("/jaxserve."):
                return handler
            self._service.check_serving()
        except JaxserveError as error:
            return self._refusal(method, *status_of(error))
        kind = "_".join(
            "stream" if side else "unary" for side in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = functools.partial(self._call, method, getattr(handler, kind), not handler.request_streaming)
        return handler._replace(**{kind: behaviour})

    async def until_draining(self, task: asyncio.Task[Any]) -> bool:
        """Waits for a task that could go on for ever. False if the server began to shut down, which cancels it."""
        try:
            await asyncio.wait([task, self._service.draining], return_when=asyncio.FIRST_COMPLETED)
            return task.done()
        finally:
            task.cancel()

    async def _call(self, method: str, behaviour: Behaviour, unary: bool, request: Any, context: Context) -> Any:
        started, code = time.perf_counter(), StatusCode.CANCELLED
        self._service.track(this_call())
        try:
            if unary:
                check_known(request)
            response = await behaviour(request, context)
            code = StatusCode.OK
            return response
        except Exception as error:
            code, message = self.status_of(error)
            traceback.clear_frames(error.__traceback__)  # Or the request's images wait for the garbage collector.
            await context.abort(code, message)
        finally:
            self._service.metrics.count_call(method, code.name, time.perf_counter() - started)

    def status_of(self, error: Exception) -> tuple[StatusCode, str]:
        if isinstance(error, EngineError):
            self._service.check_engine()
        return status_of(error)

    def _refusal(self, method: str, code: StatusCode, message: str) -> Any:
        """A two-way handler fits any method, and answers without reading the request."""

        async def refuse(_: Any, __: Context) -> None:
            raise StatusError(code, message)

        return grpc.stream_stream_rpc_method_handler(functools.partial(self._call, method, refuse, False))
