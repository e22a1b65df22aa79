"""Puts the gRPC services together."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.errors import InvalidArgumentError
from jaxserve.service.service import Service
from jaxserve.sidecar.admin import Admin
from jaxserve.sidecar.guard import Guard
from jaxserve.sidecar.inference import Inference
from jaxserve.sidecar.job_service import Jobs
from jaxserve.v1 import sidecar_pb2_grpc as stubs

_INFERENCE, _JOBS, _ADMIN = "jaxserve.v1.Inference", "jaxserve.v1.Jobs", "jaxserve.v1.Admin"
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
    def __init__(self, service: Service, port: int, name: str = "address") -> None:
        """`name` is what `listen` calls its address."""
        self._service, self._port, self._name = service, port, name
        self._health, guard = health.aio.HealthServicer(), Guard(service)
        transport = _TRANSPORT | {"grpc.max_receive_message_length": service.options.max_message_bytes}
        self._server = grpc.aio.server(interceptors=[guard], options=list(transport.items()))
        stubs.add_InferenceServicer_to_server(Inference(service, guard), self._server)
        stubs.add_JobsServicer_to_server(Jobs(service), self._server)
        stubs.add_AdminServicer_to_server(Admin(service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [_INFERENCE, _JOBS, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def listen(self) -> dict[str, str]:
        """Health and reflection answer from here on."""
        for name in ("", _INFERENCE, _JOBS):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
        address = self._service.options.address(self._bind())
        await self._server.start()
        return {self._name: address}

    async def announce(self, *, serving: bool) -> None:
        if not serving:
            await self._health.enter_graceful_shutdown()
            return
        for name in ("", _INFERENCE, *([] if self._service.options.jobs_dir is None else [_JOBS])):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)

    async def stop(self) -> None:
        await self._server.stop(0.5)  # Time for the last statuses to leave. A health watch never ends by itself.

    def _bind(self) -> int:
        address, tls = self._service.options.address(self._port), self._service.tls
        try:
            if tls is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([tls]))
        except RuntimeError:
            raise InvalidArgumentError(
                f"Cannot listen on {address}: the port is taken or reserved, or the host is another machine. Change it."
            ) from None
