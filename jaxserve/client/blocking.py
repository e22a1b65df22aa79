"""The client for threads."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self, Unpack

import grpc

from jaxserve.client import messages
from jaxserve.client.connection import Connection
from jaxserve.client.messages import Completion, Options, Prompt, Sampling, request
from jaxserve.v1 import sidecar_pb2 as pb


class Client(Connection):
    """Any thread may use it."""

    def wait_until_ready(self, seconds: float = 600) -> pb.ModelInfo:
        """Waits for the server to start and load its model."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.model_info()
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def model_info(self) -> pb.ModelInfo:
        return self.inference.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    def generate(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """The `n` samples."""
        message = request(prompt, sampling_params, **options)
        return Completion.join(_read(self.inference.Generate(message, **self._call)))

    def stream(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Each piece holds only what is new. Closing or dropping the iterator cancels the request."""
        message = request(prompt, sampling_params, **options)
        message.stream = True
        return _read(self.inference.Generate(message, **self._call))

    def generate_many(
        self, requests: Iterable[pb.GenerateRequest]
    ) -> Generator[tuple[int, list[Completion] | pb.Error]]:
        """Each request's place and outcome, as they end. `requests` is read only as the server makes room."""
        many = messages.Many()
        for news in _read(self.inference.GenerateMany(many.source(requests), **self._call)):
            if (outcome := many.add(news)) is not None:
                yield news.item, outcome
        many.raise_failure()

    def embed(
        self, inputs: str | Sequence[str] | Sequence[Sequence[int]], **options: Unpack[messages.EmbedOptions]
    ) -> list[pb.Embedding]:
        call = self.inference.Embed(messages.embedding(inputs, options), **self._call)
        return [vector for piece in _read(call) for vector in piece.embeddings]

    def rerank(
        self, query: str, passages: Sequence[str], **options: Unpack[messages.RerankOptions]
    ) -> list[pb.PassageScore]:
        return list(self.inference.Rerank(messages.reranking(query, passages, options), **self._call).scores)

    def abort(self, rid: str) -> bool:
        """Whether such a request was running."""
        return self.inference.Abort(pb.AbortRequest(request_id=rid), **self._call).found

    def submit_job(self, file: str | os.PathLike[str] | bytes, key: str | None = None) -> pb.Job:
        """Uploads a file of this machine, or its bytes. Calling it again continues a cut upload, or finds the job.

        `key` is the content's SHA-256 by default.
        """
        with messages.opened(file) as source:
            header = messages.job_header(source, key)
            job = self.jobs.SubmitJob(iter([header]), **self._call)
            if job.state != pb.JOB_STATE_UPLOADING:
                return job
            return self.jobs.SubmitJob(messages.upload(header, source, job.input_bytes), **self._call)

    def get_job(self, job_id: str) -> pb.Job:
        return self.jobs.GetJob(pb.GetJobRequest(job_id=job_id), **self._call)

    def list_jobs(self) -> list[pb.Job]:
        pages = [self.jobs.ListJobs(pb.ListJobsRequest(), **self._call)]
        while token := pages[-1].next_page_token:
            pages.append(self.jobs.ListJobs(pb.ListJobsRequest(page_token=token), **self._call))
        return [job for page in pages for job in page.jobs]

    def cancel_job(self, job_id: str) -> pb.Job:
        return self.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id), **self._call)

    def resume_job(self, job_id: str) -> pb.Job:
        return self.jobs.ResumeJob(pb.ResumeJobRequest(job_id=job_id), **self._call)

    def delete_job(self, job_id: str) -> None:
        self.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id), **self._call)

    def results(self, job_id: str, offset: int = 0, *, follow: bool = False) -> Generator[tuple[dict[str, Any], int]]:
        """Each output row, with the offset from which to go on after it. `follow` waits for the job to end."""
        message, rows = pb.ReadResultsRequest(job_id=job_id, offset=offset, follow=follow), messages.Rows(offset)
        for piece in _read(self.jobs.ReadResults(message, **self._call)):
            yield from rows.add(piece.data)

    def close(self) -> None:
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(call: Any) -> Generator[Any]:
    try:
        yield from call
    finally:
        call.cancel()
