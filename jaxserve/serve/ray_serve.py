"""The HTTP server's routes as a Ray Serve application, whose replicas may lie on any hosts of a cluster."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

import jaxserve
from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError
from jaxserve.serve.options import HttpOptions
from jaxserve.serve.server import HttpServer
from jaxserve.service.options import ADMIN_VARIABLE
from jaxserve.service.service import Service, in_background


def ray_application(
    engine_options: dict[str, Any],
    *,
    replicas: int,
    gpus_per_replica: float = 1,
    api_key: str | None = None,
    allow_anyone_without_a_key: bool = False,
    allowed_hosts: Sequence[str] = (),
) -> Any:
    """For `ray.serve.run`. Ray decides where it listens, so it needs a key as a server off loopback does."""
    try:
        from ray import serve
    except ImportError:
        raise JaxserveError("ray_application needs Ray Serve. Install the extra jaxserve[ray].") from None
    if EngineOptions.parse(engine_options).nnodes > 1:
        raise InvalidArgumentError("A replica lies on one host. Leave out nnodes.")
    keys = {"api_key": api_key, "allow_anyone_without_a_key": allow_anyone_without_a_key}
    options = HttpOptions(host="0.0.0.0", allowed_hosts=allowed_hosts, **keys)  # type: ignore[arg-type]
    options = dataclasses.replace(options, api_key=options.keys()[0])  # A replica lacks this process's environment.
    return serve.deployment(
        _Replica,
        name="jaxserve",
        num_replicas=checks.integer("replicas", replicas, 1),
        max_ongoing_requests=options.max_queued_requests,
        ray_actor_options={"num_gpus": gpus_per_replica},
    ).bind(engine_options, options)


class _Replica:
    async def __init__(self, engine_options: dict[str, Any], options: HttpOptions) -> None:  # type: ignore[misc]
        os.environ.pop(ADMIN_VARIABLE, None)  # A call would change only the replica that it reaches.
        self._service = Service(options)
        self._app = HttpServer(self._service, options).app
        await self._service.serve(await in_background(lambda: jaxserve.Engine(**engine_options)))

    async def __call__(self, _: Any) -> Response:
        return _Handover(self._app)

    def check_health(self) -> None:
        """Ray replaces a replica whose check raises."""
        if failure := self._service.engine.get_server_info().get("failure"):
            raise EngineError(failure)


class _Handover(Response):
    """Ray gives a response the request's own channels, so the app can read its body and stream its answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
