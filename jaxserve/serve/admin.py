"""The routes that change what the server runs. They need the admin key, and only they take paths."""

import functools
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from jaxserve.api import checks
from jaxserve.serve.wire import Json, given, json_body
from jaxserve.service.service import Service, in_background

_ARGUMENTS = {
    "update_weights_from_disk": (
        ["model_path"],
        ["load_format", "revision", "draft", "weight_version", "flush_cache", "pause"],
    ),
    "load_lora_adapter": (["lora_name", "lora_path"], ["pinned"]),
    "unload_lora_adapter": (["lora_name"], []),
    "flush_cache": ([], []),
}
"""The required and the optional keys for each of the engine's methods."""
_SWITCHES = ("draft", "flush_cache", "pause", "pinned")
PATHS = {f"/{method}" for method in _ARGUMENTS}


def routes(service: Service) -> list[Route]:
    async def call(method: str, request: Request) -> Json:
        required, optional = _ARGUMENTS[method]
        body = given(await json_body(request), required=required, optional=optional)
        arguments: dict[str, Any] = {
            key: (checks.flag if key in _SWITCHES else checks.text)(key, value) for key, value in body.items()
        }
        arguments.pop("flush_cache", None)  # Either way, nothing that the old weights computed is reused.
        outcome = await in_background(functools.partial(getattr(service.engine, method), **arguments))
        adapters = list(service.engine.get_server_info().get("lora_adapters", ()))
        return Json({"success": True, "message": outcome[1] if outcome else "Done.", "loaded_adapters": adapters})

    return [
        Route(f"/{method}", functools.partial(call, method), methods=["POST", *["GET"] * (method == "flush_cache")])
        for method in _ARGUMENTS
    ]
