"""The Admin service."""

import functools

from jaxserve.service.service import Service, in_background
from jaxserve.sidecar.guard import Context
from jaxserve.v1 import sidecar_pb2 as pb


class Admin:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def UpdateWeightsFromDisk(self, request: pb.UpdateWeightsFromDiskRequest, _: Context) -> pb.AdminResponse:
        given = {field.name: value for field, value in request.ListFields()}
        given["model_path"] = request.model_path
        await in_background(functools.partial(self._service.engine.update_weights_from_disk, **given))
        return self._response()

    async def LoadLoraAdapter(self, request: pb.LoadLoraAdapterRequest, _: Context) -> pb.AdminResponse:
        load = self._service.engine.load_lora_adapter
        await in_background(functools.partial(load, request.lora_name, request.lora_path, request.pinned))
        return self._response()

    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest, _: Context) -> pb.AdminResponse:
        self._service.engine.unload_lora_adapter(request.lora_name)
        return self._response()

    async def FlushCache(self, _: pb.FlushCacheRequest, __: Context) -> pb.AdminResponse:
        await in_background(self._service.engine.flush_cache)
        return self._response()

    def _response(self) -> pb.AdminResponse:
        info = self._service.engine.get_server_info()
        return pb.AdminResponse(
            weight_version=info.get("weight_version"), lora_adapters=list(info.get("lora_adapters", ()))
        )
