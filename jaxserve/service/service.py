"""Takes a server from loading through serving to a drain, and says which calls may come in."""

import asyncio
import hmac
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

import prometheus_client

from jaxserve.api.admission import RequestLimits
from jaxserve.errors import InvalidArgumentError, QueueFullError
from jaxserve.service.errors import STOPPING, TurnedOffError, UnauthenticatedError, UnavailableError
from jaxserve.service.job_queue import JobQueue
from jaxserve.service.job_store import JobStore
from jaxserve.service.metrics import Metrics
from jaxserve.service.options import ServerOptions
from jaxserve.service.request_ids import RequestIds
from jaxserve.service.room import Room, this_call

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

TOKENIZING_THREADS = 4
_JOB_STOP_SECONDS = 2


class Front(Protocol):
    """One protocol's listener."""

    async def listen(self) -> dict[str, str]:
        """Opens its port, and returns its addresses by name."""

    async def announce(self, *, serving: bool) -> None:
        """The model has loaded, or else the drain has begun."""

    async def stop(self) -> None:
        """Ends the calls that are left, and closes the port."""


class Service:
    """Needs an event loop of its own. Call `listen`, then `serve` once there is an engine, and last `drain`."""

    engine: "Engine"
    """Once it is `ready`."""

    def __init__(self, options: ServerOptions) -> None:
        self.options, self.limits = options, RequestLimits()
        (self._key, self._admin_key), self.tls = options.keys(), options.key_and_chain()
        loop = asyncio.get_running_loop()
        # Few, since each competes with the engine's thread for the interpreter.
        loop.set_default_executor(ThreadPoolExecutor(TOKENIZING_THREADS, "jaxserve-tokenize"))
        self._disk = ThreadPoolExecutor(4, "jaxserve-disk")  # Not those, so that no live call waits for a disk.
        self.ready, self.has_key = False, self._key is not None
        self.failure: asyncio.Future[str] = loop.create_future()
        self.draining: asyncio.Future[None] = loop.create_future()
        self.live, self.ids, self.metrics = Room(options.max_queued_requests), RequestIds(), Metrics()
        self.metrics.live.set_function(lambda: self.live.used)
        self._queue = None if options.jobs_dir is None else JobQueue(JobStore(options.jobs_dir))
        self._calls: set[asyncio.Task[Any]] = set()
        self.metrics.calls.set_function(lambda: len(self._calls))
        self._fronts: list[Front] = []
        self._metrics_server: Any = None

    @property
    def jobs(self) -> JobQueue:
        if self._queue is None:
            raise TurnedOffError("This server keeps no jobs. Start it with --jobs-dir.")
        return self._queue

    async def listen(self, *fronts: Front) -> dict[str, str | None]:
        addresses: dict[str, str | None] = {"metrics_address": self._serve_metrics()}
        for front in fronts:
            addresses |= await front.listen()
            self._fronts.append(front)
        return addresses

    async def serve(self, engine: "Engine") -> None:
        self.engine, self.metrics.engine_info = engine, engine.get_server_info
        self.live.size += engine.get_server_info()["max_running_requests"]
        if self._queue is not None:
            loop = asyncio.get_running_loop()
            self.metrics.job_counts = self._queue.counts
            self._queue.start(engine, lambda error: loop.call_soon_threadsafe(self._fail, str(error)))
        self.ready = True
        for front in self._fronts:
            await front.announce(serving=True)

    async def drain(self) -> None:
        """Refuses new calls, stops the running job, and gives running calls `drain_seconds` to end."""
        self.draining.set_result(None)
        for front in self._fronts:
            await front.announce(serving=False)
        job_stopped = None if self._queue is None else asyncio.wrap_future(self._queue.close())
        if self._calls:
            await asyncio.wait(self._calls, timeout=self.options.drain_seconds)
        if job_stopped is not None:
            await asyncio.wait([job_stopped], timeout=_JOB_STOP_SECONDS)
        await asyncio.gather(*(front.stop() for front in self._fronts))
        if self._metrics_server is not None:
            self._metrics_server.shutdown()
            self._metrics_server.server_close()

    def check_key(self, authorization: str, *, admin: bool) -> None:
        """The admin key opens everything."""
        if admin and self._admin_key is None:
            raise TurnedOffError("This changes what the server runs, so it is off. Start it with --admin-api-key.")
        scheme, _, given = authorization.partition(" ")
        keys = filter(None, (self._admin_key, None if admin else self._key))
        matches = [hmac.compare_digest(given.strip().encode(errors="replace"), key.encode()) for key in keys]
        if (admin or self._key is not None) and not (scheme.lower() == "bearer" and any(matches)):
            raise UnauthenticatedError(
                f"The {'admin' if admin else 'API'} key is missing or wrong. Send the header "
                "`authorization: Bearer KEY`."
            )

    def check_serving(self) -> None:
        if self.draining.done():
            raise UnavailableError(STOPPING)
        if not self.ready:
            raise UnavailableError("The model is still loading. Wait until the server's health check passes.")

    def track(self, call: asyncio.Task[Any]) -> None:
        """A drain waits for it."""
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    async def take_place(self, requests: int) -> None:
        """For as long as the calling task lives."""
        if not await self.live.has_room():
            raise QueueFullError(
                f"The server holds {self.live.used} live requests, and --max-queued-requests is "
                f"{self.options.max_queued_requests}. Try again later."
            )
        self.live.hold(this_call(), requests)

    def check_engine(self) -> None:
        """An engine that has failed also ends the server, so that whatever supervises it starts another."""
        if self.ready and (failure := self.engine.get_server_info().get("failure")):
            self._fail(failure)

    async def on_disk[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._disk.submit(function, *arguments))

    def _serve_metrics(self) -> str | None:
        host, port = self.options.host, self.options.metrics_port
        if port is None:
            return None
        try:
            self._metrics_server, _ = prometheus_client.start_http_server(port, host, self.metrics.registry)
        except OSError as error:
            raise InvalidArgumentError(f"--metrics-port {port} cannot be used: {error}. Pass another.") from None
        return self.options.address(self._metrics_server.server_port)

    def _fail(self, message: str) -> None:
        if not self.failure.done():
            self.failure.set_result(message)


def in_background[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, on a thread of its own that nothing waits for."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
