"""The client for an event loop."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from typing import Any, Self, Unpack

import grpc

from jaxserve.client import messages
from jaxserve.client.connection import Connection
from jaxserve.client.messages import Completion, Options, Prompt, Sampling, request
from jaxserve.v1 import sidecar_pb2 as pb


class AsyncClient(Connection):
    """`Client`, with coroutines for its methods and asynchronous generators for its iterators.

    Make it on the loop that will use it. Cancelling a task, or closing a generator, cancels its request.
    """

    _GRPC = grpc.aio

    async def wait_until_ready(self, seconds: float = 600) -> pb.ModelInfo:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return await self.model_info()
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.1)

    async def model_info(self) -> pb.ModelInfo:
        return await self.inference.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    async def generate(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> list[Completion]:
        call = self.inference.Generate(request(prompt, sampling_params, **options), **self._call)
        return Completion.join([piece async for piece in _read(call)])

    def stream(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        message = request(prompt, sampling_params, **options)
        message.stream = True
        return _read(self.inference.Generate(message, **self._call))

    async def generate_many(
        self, requests: Iterable[pb.GenerateRequest] | AsyncIterable[pb.GenerateRequest]
    ) -> AsyncGenerator[tuple[int, list[Completion] | pb.Error]]:
        many = messages.Many()

        async def source() -> AsyncIterator[pb.GenerateRequest]:
            with many.keeping_failure():
                async for message in requests:  # type: ignore[union-attr]
                    yield many.checked(message)

        sent = source() if isinstance(requests, AsyncIterable) else many.source(requests)
        async with contextlib.aclosing(_read(self.inference.GenerateMany(sent, **self._call))) as responses:
            async for news in responses:
                if (outcome := many.add(news)) is not None:
                    yield news.item, outcome
        many.raise_failure()

    async def embed(
        self, inputs: str | Sequence[str] | Sequence[Sequence[int]], **options: Unpack[messages.EmbedOptions]
    ) -> list[pb.Embedding]:
        call = self.inference.Embed(messages.embedding(inputs, options), **self._call)
        return [vector async for piece in _read(call) for vector in piece.embeddings]

    async def rerank(
        self, query: str, passages: Sequence[str], **options: Unpack[messages.RerankOptions]
    ) -> list[pb.PassageScore]:
        return list((await self.inference.Rerank(messages.reranking(query, passages, options), **self._call)).scores)

    async def abort(self, rid: str) -> bool:
        return (await self.inference.Abort(pb.AbortRequest(request_id=rid), **self._call)).found

    async def submit_job(self, file: str | os.PathLike[str] | bytes, key: str | None = None) -> pb.Job:
        with messages.opened(file) as source:
            header = await asyncio.to_thread(messages.job_header, source, key)
            job = await self.jobs.SubmitJob(iter([header]), **self._call)
            if job.state != pb.JOB_STATE_UPLOADING:
                return job
            return await self.jobs.SubmitJob(messages.upload(header, source, job.input_bytes), **self._call)

    async def get_job(self, job_id: str) -> pb.Job:
        return await self.jobs.GetJob(pb.GetJobRequest(job_id=job_id), **self._call)

    async def list_jobs(self) -> list[pb.Job]:
        pages = [await self.jobs.ListJobs(pb.ListJobsRequest(), **self._call)]
        while token := pages[-1].next_page_token:
            pages.append(await self.jobs.ListJobs(pb.ListJobsRequest(page_token=token), **self._call))
        return [job for page in pages for job in page.jobs]

    async def cancel_job(self, job_id: str) -> pb.Job:
        return await self.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id), **self._call)

    async def resume_job(self, job_id: str) -> pb.Job:
        return await self.jobs.ResumeJob(pb.ResumeJobRequest(job_id=job_id), **self._call)

    async def delete_job(self, job_id: str) -> None:
        await self.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id), **self._call)

    async def results(
        self, job_id: str, offset: int = 0, *, follow: bool = False
    ) -> AsyncGenerator[tuple[dict[str, Any], int]]:
        message, rows = pb.ReadResultsRequest(job_id=job_id, offset=offset, follow=follow), messages.Rows(offset)
        async with contextlib.aclosing(_read(self.jobs.ReadResults(message, **self._call))) as pieces:
            async for piece in pieces:
                for row in rows.add(piece.data):
                    yield row

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _read(call: Any) -> AsyncGenerator[Any]:
    try:
        async for response in call:
            yield response
    finally:
        call.cancel()
