"""Puts the services together, and takes them from loading through serving to a drain."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.errors import EngineError, InvalidArgumentError
from jaxserve.jobs.limits import RowLimits
from jaxserve.sidecar.guard import Guard
from jaxserve.sidecar.inference import Inference
from jaxserve.sidecar.job_queue import JobQueue
from jaxserve.sidecar.job_service import Jobs
from jaxserve.sidecar.job_store import JobStore
from jaxserve.sidecar.metrics import Metrics
from jaxserve.sidecar.options import SidecarOptions
from jaxserve.v1 import sidecar_pb2_grpc as stubs

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

logger = logging.getLogger(__name__)

_INFERENCE, _JOBS = "jaxserve.v1.Inference", "jaxserve.v1.Jobs"
TOKENIZING_THREADS = 4
_JOB_STOP_SECONDS = 2
_TRANSPORT = {
    "grpc.so_reuseport": 0,  # Else a second server would silently take half of the first one's connections.
    # A call is silent while a program compiles. By default, gRPC drops a client that pings meanwhile.
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_permit_without_calls": 1,
    # A client that vanishes without a word holds its requests until these pings go unanswered.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # By default, gRPC cancels calls at random once 1,000 wait to be picked up. The queue's limit decides here.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


class Sidecar:
    """Needs an event loop of its own. Call `listen`, then `serve` once there is an engine, and last `drain`."""

    def __init__(self, options: SidecarOptions) -> None:
        self._options, self._token, self._tls = options, options.token(), options.key_and_chain()
        loop = asyncio.get_running_loop()
        # Few, since each competes with the engine's thread for the interpreter.
        loop.set_default_executor(ThreadPoolExecutor(TOKENIZING_THREADS, "jaxserve-tokenize"))
        self.failure: asyncio.Future[EngineError] = loop.create_future()
        self._metrics = Metrics()
        self._metrics_server: Any = None
        self._guard = Guard(self._token, self._metrics, self._fail)
        self._health = health.aio.HealthServicer()
        self._inference = Inference(options, RowLimits(), self._guard, self._metrics)
        self._queue = None if options.jobs_dir is None else JobQueue(JobStore(options.jobs_dir))
        transport = _TRANSPORT | {"grpc.max_receive_message_length": options.max_message_bytes}
        self._server = grpc.aio.server(interceptors=[self._guard], options=list(transport.items()))
        stubs.add_InferenceServicer_to_server(self._inference, self._server)
        stubs.add_JobsServicer_to_server(Jobs(self._queue, options.max_job_bytes, self._guard), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [_INFERENCE, _JOBS, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def listen(self) -> dict[str, Any]:
        """Health and reflection answer from here on. Returns `address` and `metrics_address`."""
        options = self._options
        for service in ("", _INFERENCE, _JOBS):
            await self._health.set(service, health_pb2.HealthCheckResponse.NOT_SERVING)
        addresses = {"address": options.address(self._bind()), "metrics_address": self._serve_metrics()}
        if self._token is None and not options.host.startswith(("127.", "::1", "localhost")):
            logger.warning(
                "Anyone who reaches %s can use the model and read the jobs. Pass --token-file.", options.host
            )
        await self._server.start()
        return addresses

    async def serve(self, engine: "Engine") -> None:
        self._inference.attach(engine)
        self._metrics.engine_info = engine.get_server_info
        if self._queue is not None:
            loop = asyncio.get_running_loop()
            self._metrics.job_counts = self._queue.counts
            self._queue.start(engine, lambda error: loop.call_soon_threadsafe(self._fail, error))
        self._guard.ready = True
        for service in ("", _INFERENCE, *([] if self._queue is None else [_JOBS])):
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)

    async def drain(self) -> None:
        """Refuses new calls, stops the running job, and gives running calls `drain_seconds` to end."""
        self._guard.draining.set_result(None)
        await self._health.enter_graceful_shutdown()
        job_stopped = None if self._queue is None else asyncio.wrap_future(self._queue.close())
        if self._guard.calls:
            await asyncio.wait(self._guard.calls, timeout=self._options.drain_seconds)
        if job_stopped is not None:
            await asyncio.wait([job_stopped], timeout=_JOB_STOP_SECONDS)
        await self._server.stop(0.5)  # Time for the last statuses to leave. A health watch never ends by itself.
        self._inference.close()
        if self._metrics_server is not None:
            self._metrics_server.shutdown()
            self._metrics_server.server_close()

    def _bind(self) -> int:
        address = self._options.address(self._options.port)
        try:
            if self._tls is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([self._tls]))
        except RuntimeError:
            raise InvalidArgumentError(
                f"Cannot listen on {address}: the port is taken or reserved, or the host is another machine. Change it."
            ) from None

    def _serve_metrics(self) -> str | None:
        host, port = self._options.host, self._options.metrics_port
        if port is None:
            return None
        try:
            self._metrics_server, _ = prometheus_client.start_http_server(port, host, self._metrics.registry)
        except OSError as error:
            raise InvalidArgumentError(f"--metrics-port {port} cannot be used: {error}. Pass another.") from None
        return self._options.address(self._metrics_server.server_port)

    def _fail(self, error: EngineError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
