"""The Inference service."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import grpc
from grpc import StatusCode

import jaxserve
from jaxserve.api.admission import EngineCall, admit, async_admit
from jaxserve.service.errors import STOPPING
from jaxserve.service.room import Room, this_call
from jaxserve.service.service import Service
from jaxserve.sidecar import requests, responses
from jaxserve.sidecar.guard import Context, Guard
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

_BYTES_OF_A_PLACE = 8 << 20
"""A request counts as one more for each so many bytes. An image counts as one, for its pixels."""


class Inference:
    def __init__(self, service: Service, guard: Guard) -> None:
        self._service, self._limits, self._live, self._guard = service, service.limits, service.live, guard

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        await self._service.take_place(min(max(request.sampling_params.n, 1), self._limits.n))
        async with contextlib.aclosing(self._generate(await self._admit(request))) as pieces:
            async for response in pieces:
                await self._write(this_call(), context, response)

    async def GenerateMany(self, _: object, context: Context) -> None:
        # For each request that runs, another to take its place.
        window = Room(2 * self._service.engine.get_server_info()["max_running_requests"])
        writing, owner, caller = asyncio.Lock(), this_call(), uuid.uuid4().hex

        async def send(item: int, **fields: Any) -> None:
            async with writing:
                await self._write(owner, context, pb.GenerateManyResponse(item=item, **fields))

        async def fail(item: int, error: Exception) -> None:
            code, message = self._guard.status_of(error)
            await send(item, error=pb.Error(code=code.value[0], message=message), done=True)

        async def answer(item: int, call: EngineCall) -> None:
            unfinished = call.requests
            try:
                async with contextlib.aclosing(self._generate(call, caller=caller)) as pieces:
                    async for response in pieces:
                        unfinished -= response.HasField("finish")
                        await send(item, response=response, done=not unfinished)
            except Exception as error:
                await fail(item, error)

        async def read() -> None:
            for item in itertools.count():
                await window.wait()
                if (request := await context.read()) is grpc.aio.EOF:
                    return
                try:
                    requests.check_known(request)
                    call = await self._admit(request)
                except Exception as error:  # In a task, since a drain cancels this one, and must not cut a write.
                    window.hold(group.create_task(fail(item, error)), 1)
                    continue
                await self._live.wait()
                task = group.create_task(answer(item, call))
                self._live.hold(task, call.requests)
                window.hold(task, call.requests + len(call.images) + request.ByteSize() // _BYTES_OF_A_PLACE)

        async with asyncio.TaskGroup() as group:
            read_all = await self._guard.until_draining(group.create_task(read()))
        if not read_all:
            raise StatusError(StatusCode.UNAVAILABLE, f"Requests without an answer did not run. {STOPPING}")

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> None:
        results = await self._encode(requests.embedding(request, self._limits))
        for response in responses.embeddings(results):
            await self._write(this_call(), context, response)

    async def Rerank(self, request: pb.RerankRequest, _: Context) -> pb.RerankResponse:
        return responses.scores(await self._encode(requests.reranking(request, self._limits)))

    async def Abort(self, request: pb.AbortRequest, _: Context) -> pb.AbortResponse:
        return pb.AbortResponse(found=self._service.ids.abort(request.request_id, self._service.engine.abort))

    async def GetModelInfo(self, _: pb.GetModelInfoRequest, __: Context) -> pb.ModelInfo:
        info, tokenizer = self._service.engine.get_server_info(), self._service.engine.tokenizer
        flags = ("max_queued_requests", "max_message_bytes", "max_job_bytes")
        limits = dataclasses.asdict(self._limits)
        return pb.ModelInfo(
            **{name: info[name] for name in ("model_path", "commit", "dtype", "context_length")},
            generates=self._service.engine.capabilities.generates,
            has_tokenizer=tokenizer is not None,
            has_chat_template=tokenizer is not None and bool(tokenizer.chat_template),
            server_version=jaxserve.__version__,
            limits=limits | {name: getattr(self._service.options, name) for name in flags},
            server_info_json=json.dumps(info, default=str),
        )

    async def _write(self, call: asyncio.Task[Any], context: Context, response: Any) -> None:
        with self._live.sending(call):
            await context.write(response)

    async def _admit(self, request: pb.GenerateRequest) -> EngineCall:
        if request.HasField("chat"):  # Many messages take a while to unpack.
            return await asyncio.to_thread(
                lambda: admit(requests.generation(request, self._limits), self._limits, trusted=False)
            )
        return await async_admit(requests.generation(request, self._limits), self._limits, trusted=False)

    async def _generate(self, call: EngineCall, **options: Any) -> AsyncGenerator[pb.GenerateResponse]:
        """Without `stream`, nothing here or in the engine runs for each token."""
        if (rid := call.arguments["rid"]) in self._service.ids:
            raise StatusError(StatusCode.ALREADY_EXISTS, f"request_id {rid!r} belongs to a running request.")
        with self._service.ids.holding(rid) as settled:
            answer = await getattr(self._service.engine, f"async_{call.method}")(**call.arguments, **options)
            settled.set()
            try:
                async for sample, result in _numbered(answer):
                    for response in responses.pieces(rid, sample, result):
                        yield response
            finally:
                if call.arguments["stream"]:
                    answer.close()

    async def _encode(self, call: EngineCall) -> list[Any]:
        call = admit(call, self._limits, trusted=False)
        await self._service.take_place(call.requests)
        return await getattr(self._service.engine, f"async_{call.method}")(**call.arguments)


async def _numbered(answer: Any) -> AsyncIterator[tuple[int, Any]]:
    """Each result with its sample's index, whether the engine gave one result, a list or a stream."""
    if isinstance(answer, dict | list):
        for pair in enumerate([answer] if isinstance(answer, dict) else answer):
            yield pair
    else:
        async for chunk in answer.deltas():
            yield chunk.get("index", 0), chunk
