"""The Inference service."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import json
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import grpc
from grpc import StatusCode

import jaxserve
from jaxserve.errors import QueueFullError
from jaxserve.jobs.limits import RowLimits
from jaxserve.sidecar import requests, responses
from jaxserve.sidecar.guard import STOPPING, Context, Guard, this_call
from jaxserve.sidecar.metrics import Metrics
from jaxserve.sidecar.options import SidecarOptions
from jaxserve.sidecar.requests import Generation
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

_ENCODING_THREADS = 8
_ABORT_AGAIN_SECONDS = 0.02


class Room:
    """Counts what tasks hold. Whoever finds any room may take any amount, so nothing is too big to ever get in."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._freed = asyncio.Event()

    async def wait(self) -> None:
        while self.used >= self.size:
            self._freed.clear()
            await self._freed.wait()

    def hold(self, task: asyncio.Task[Any], amount: int) -> None:
        self.used += amount
        task.add_done_callback(functools.partial(self._release, amount))

    def _release(self, amount: int, _: object) -> None:
        self.used -= amount
        self._freed.set()


class Inference:
    def __init__(self, options: SidecarOptions, limits: RowLimits, guard: Guard, metrics: Metrics) -> None:
        self._options, self._limits, self._guard, self._metrics = options, limits, guard, metrics
        self._running: dict[str, asyncio.Event] = {}
        """By request id. Set once an abort cannot come too early: the engine has the request, or is done with it."""
        # `encode` holds its thread to the end, so it must not share those that tokenize for `generate`.
        self._encoding = ThreadPoolExecutor(_ENCODING_THREADS, "jaxserve-encode")

    def attach(self, engine: "Engine") -> None:
        info = engine.get_server_info()
        self._engine, self._generates = engine, "pages_total" in info
        self._window = 2 * info["max_running_requests"]  # For each request that runs, another to take its place.
        self._live = Room(info["max_running_requests"] + self._options.max_queued_requests)
        self._metrics.live.set_function(lambda: self._live.used)

    def close(self) -> None:
        self._encoding.shutdown(wait=False, cancel_futures=True)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        self._admit(min(max(request.sampling_params.n, 1), self._limits.n))
        async with contextlib.aclosing(self._generate(await self._parse(request))) as pieces:
            async for response in pieces:
                await context.write(response)

    async def GenerateMany(self, _: object, context: Context) -> None:
        window, writing = Room(self._window), asyncio.Lock()

        async def send(item: int, **fields: Any) -> None:
            async with writing:
                await context.write(pb.GenerateManyResponse(item=item, **fields))

        async def fail(item: int, error: Exception) -> None:
            code, message = self._guard.status_of(error)
            await send(item, error=pb.Error(code=code.value[0], message=message), done=True)

        async def answer(item: int, generation: Generation) -> None:
            unfinished = generation.samples
            try:
                async with contextlib.aclosing(self._generate(generation)) as pieces:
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
                    generation = await self._parse(request)
                except Exception as error:  # In a task, since a drain cancels this one, and must not cut a write.
                    window.hold(group.create_task(fail(item, error)), 1)
                    continue
                await self._live.wait()
                task = group.create_task(answer(item, generation))
                self._live.hold(task, generation.samples)
                window.hold(task, generation.samples + generation.megabytes // 8)

        async with asyncio.TaskGroup() as group:
            read_all = await self._guard.until_draining(group.create_task(read()))
        if not read_all:
            raise StatusError(StatusCode.UNAVAILABLE, f"Requests without an answer did not run. {STOPPING}")

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> None:
        arguments = requests.embedding(request, self._limits)
        results = await self._encode(self._engine.encode, len(request.texts or request.input_ids), arguments)
        for response in responses.embeddings(results):
            await context.write(response)

    async def Rerank(self, request: pb.RerankRequest, _: Context) -> pb.RerankResponse:
        arguments = requests.reranking(request, self._limits)
        return responses.scores(await self._encode(self._engine.rerank, len(request.passages), arguments))

    async def Abort(self, request: pb.AbortRequest, _: Context) -> pb.AbortResponse:
        if (settled := self._running.get(request.request_id)) is None:
            return pb.AbortResponse(found=False)
        while self._running.get(request.request_id) is settled:  # It may still be with the tokenizer.
            self._engine.abort(request.request_id)
            if settled.is_set():
                break
            await asyncio.sleep(_ABORT_AGAIN_SECONDS)
        return pb.AbortResponse(found=True)

    async def GetModelInfo(self, _: pb.GetModelInfoRequest, __: Context) -> pb.ModelInfo:
        info, tokenizer = self._engine.get_server_info(), self._engine.tokenizer
        flags = ("max_queued_requests", "max_message_bytes", "max_job_bytes")
        limits = dataclasses.asdict(self._limits) | requests.FIXED_LIMITS
        return pb.ModelInfo(
            **{name: info[name] for name in ("model_path", "commit", "dtype", "context_length")},
            generates=self._generates,
            has_tokenizer=tokenizer is not None,
            has_chat_template=tokenizer is not None and bool(tokenizer.chat_template),
            server_version=jaxserve.__version__,
            limits=limits | {name: getattr(self._options, name) for name in flags},
            server_info_json=json.dumps(info, default=str),
        )

    def _admit(self, count: int) -> None:
        if self._live.used >= self._live.size:
            raise QueueFullError(
                f"The server holds {self._live.used} live requests, and --max-queued-requests is "
                f"{self._options.max_queued_requests}. Try again later."
            )
        self._live.hold(this_call(), count)

    async def _parse(self, request: pb.GenerateRequest) -> Generation:
        if request.images or request.HasField("chat"):
            return await asyncio.to_thread(requests.generation, request, self._limits)
        return requests.generation(request, self._limits)

    async def _generate(self, generation: Generation) -> AsyncGenerator[pb.GenerateResponse]:
        """Without `stream`, nothing here or in the engine runs for each token."""
        start = self._engine.async_chat if generation.chats else self._engine.async_generate
        samples = [responses.Deltas(generation.rid, sample) for sample in range(generation.samples)]
        with self._named(generation.rid) as settled:
            answer = await start(rid=generation.rid, stream=generation.streams, **generation.arguments)
            settled.set()
            try:
                async for sample, result in _numbered(answer):
                    if result["meta_info"]["finish_reason"] is not None:
                        self._metrics.count_tokens(result["meta_info"])
                    for response in samples[sample].responses(result):
                        yield response
            finally:
                if generation.streams:
                    answer.close()

    @contextlib.contextmanager
    def _named(self, rid: str) -> Iterator[asyncio.Event]:
        if rid in self._running:
            raise StatusError(StatusCode.ALREADY_EXISTS, f"request_id {rid!r} belongs to a running request.")
        self._running[rid] = asyncio.Event()
        try:
            yield self._running[rid]
        finally:
            del self._running[rid]

    async def _encode(self, method: Callable[..., Any], count: int, arguments: dict[str, Any]) -> list[Any]:
        self._admit(count)
        rids = [uuid.uuid4().hex for _ in range(count)]
        future = self._encoding.submit(method, rid=rids, **arguments)
        try:
            results = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if self._generates:  # An encoder holds no pages, and cannot be stopped.
                self._abort_until_done(future, rids)
            raise
        for result in results:
            self._metrics.count_tokens(result["meta_info"])
        return results

    def _abort_until_done(self, future: Future[Any], rids: list[str]) -> None:
        if not future.done():
            for rid in rids:
                self._engine.abort(rid)
            asyncio.get_running_loop().call_later(5 * _ABORT_AGAIN_SECONDS, self._abort_until_done, future, rids)


async def _numbered(answer: Any) -> AsyncIterator[tuple[int, Any]]:
    """Each result with its sample's index, whether the engine gave one result, a list or a stream."""
    if isinstance(answer, dict | list):
        for pair in enumerate([answer] if isinstance(answer, dict) else answer):
            yield pair
    else:
        async for chunk in answer:
            yield chunk.get("index", 0), chunk
