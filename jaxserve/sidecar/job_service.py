"""The Jobs service."""

import asyncio
from pathlib import Path
from typing import Any

import grpc
import msgspec
from grpc import StatusCode

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.service.errors import STOPPING
from jaxserve.service.job_queue import JobQueue
from jaxserve.service.job_store import Record
from jaxserve.service.service import Service
from jaxserve.sidecar.guard import Context
from jaxserve.sidecar.job_upload import Upload
from jaxserve.sidecar.requests import check_known
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

_PIECE_BYTES = 1 << 20
_FOLLOW_SECONDS = 0.1


class Jobs:
    def __init__(self, service: Service) -> None:
        self._service, self._on_disk = service, service.on_disk

    async def SubmitJob(self, _: object, context: Context) -> pb.Job:
        queue = self._queue
        upload: Upload | None = None
        while (piece := await context.read()) is not grpc.aio.EOF:  # A cut connection also looks like the end.
            check_known(piece)
            upload = upload or await self._on_disk(Upload, queue, self._service.options.max_job_bytes, piece)
            await self._on_disk(upload.write, piece)
        if upload is None:
            raise InvalidArgumentError("The call had no message. Send at least an idempotency_key.")
        return self._describe(queue.get(upload.job_id))

    async def GetJob(self, request: pb.GetJobRequest, _: Context) -> pb.Job:
        return self._describe(self._queue.get(request.job_id))

    async def ListJobs(self, request: pb.ListJobsRequest, _: Context) -> pb.ListJobsResponse:
        size = checks.integer("page_size", request.page_size or 100, 1, 1000)
        try:
            after = checks.number("page_token", float(request.page_token or 0), 0, 1e12)
        except ValueError:
            raise checks.refuse("page_token", request.page_token, "a response's next_page_token") from None
        rest = [record for record in self._queue.all() if record.created_at > after]
        token = repr(rest[size - 1].created_at) if len(rest) > size else ""
        return pb.ListJobsResponse(jobs=map(self._describe, rest[:size]), next_page_token=token)

    async def CancelJob(self, request: pb.CancelJobRequest, _: Context) -> pb.Job:
        return self._describe(await self._on_disk(self._queue.cancel, request.job_id))

    async def ResumeJob(self, request: pb.ResumeJobRequest, _: Context) -> pb.Job:
        return self._describe(await self._on_disk(self._queue.resume, request.job_id))

    async def DeleteJob(self, request: pb.DeleteJobRequest, _: Context) -> pb.DeleteJobResponse:
        await self._on_disk(self._queue.delete, request.job_id)
        return pb.DeleteJobResponse()

    async def ReadResults(self, request: pb.ReadResultsRequest, context: Context) -> None:
        queue, job_id, offset = self._queue, request.job_id, request.offset
        if not 0 <= offset <= (end := queue.get(job_id).output_bytes):
            raise StatusError(StatusCode.OUT_OF_RANGE, f"offset is {offset}, but the job has {end} bytes of results.")
        if offset and await self._read(job_id, offset - 1, offset) != b"\n":
            raise checks.refuse("offset", offset, "0 or the byte after a line end")
        while True:
            may_grow, record = queue.may_grow(job_id), queue.get(job_id)  # In this order, no last row is missed.
            while offset < record.output_bytes:
                data = await self._read(job_id, offset, record.output_bytes)
                offset += len(data)
                await context.write(pb.ReadResultsResponse(data=data, next_offset=offset))
            if not request.follow or record.state == "succeeded":
                return
            if self._service.draining.done():
                raise StatusError(StatusCode.UNAVAILABLE, STOPPING)
            if not may_grow:
                message = f"The job has not succeeded: its state is {record.state}. {record.error}"
                raise StatusError(StatusCode.FAILED_PRECONDITION, message.strip())
            await asyncio.sleep(_FOLLOW_SECONDS)

    @property
    def _queue(self) -> JobQueue:
        return self._service.jobs

    def _describe(self, record: Record) -> pb.Job:
        fields: dict[str, Any] = msgspec.structs.asdict(record) | {"state": f"JOB_STATE_{record.state.upper()}"}
        fields = {name: value for name, value in fields.items() if name in pb.Job.DESCRIPTOR.fields_by_name}
        return pb.Job(**fields, input_bytes=self._queue.store.input_bytes(record.job_id))

    async def _read(self, job_id: str, start: int, end: int) -> bytes:
        if not (data := await self._on_disk(_lines, self._queue.store.output(job_id), start, end)):
            self._queue.get(job_id)  # It may have just been deleted.
            message = "The job's output file is missing or was cut short. Delete the job, and submit it again."
            raise StatusError(StatusCode.DATA_LOSS, message)
        return data


def _lines(path: Path, start: int, end: int) -> bytes:
    """A piece that ends with a line, if it holds the end of one."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(min(end - start, _PIECE_BYTES))
    except FileNotFoundError:
        return b""
    return data[: data.rfind(b"\n") + 1] or data
