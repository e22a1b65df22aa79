"""OpenAI's files and batches, over the jobs folder. A batch is a job, and its result files are views of its output."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs.output import has_failed
from jaxserve.openai.requests import URLS
from jaxserve.serve.wire import Json, Pieces, encode, given, json_body
from jaxserve.service.errors import NotFoundError
from jaxserve.service.job_store import Batch, Record, StoredFile
from jaxserve.service.service import Service

_OF_A_JOB = re.compile(r"file-(job_[0-9a-f]{32})-(input|output|errors)")
_STATUSES = {"uploading": "validating", "queued": "in_progress", "running": "in_progress", "succeeded": "completed"}
_PIECE_BYTES = 1 << 20
_MAX_METADATA_BYTES = 16 << 10


class Batches:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        return [
            _route("/v1/files", GET=self._list_files, POST=self._upload),
            _route("/v1/files/{id}", GET=self._file, DELETE=self._delete_file),
            _route("/v1/files/{id}/content", GET=self._content),
            _route("/v1/batches", GET=self._list_batches, POST=self._create),
            _route("/v1/batches/{id}", GET=self._batch, DELETE=self._delete_batch),
            _route("/v1/batches/{id}/cancel", POST=self._cancel),
        ]

    async def _upload(self, request: Request) -> Json:
        store, most = self._service.jobs.store, self._service.options.max_job_bytes
        async with request.form(max_files=1, max_fields=8) as form:
            fields = given(form, required=("file", "purpose"))
            purpose = checks.choice("purpose", fields["purpose"], ("batch",))
            if not isinstance(file := fields["file"], UploadFile):
                raise checks.refuse("file", file, "a file in a multipart form")
            if (file.size or 0) > most:
                raise HTTPException(413, f"The file is larger than --max-job-bytes, which is {most:,}. Split it.")
            name = (file.filename or "")[:256]
            return Json(_file_object(await self._service.on_disk(store.add_file, file.file, name, purpose)))

    async def _list_files(self, request: Request) -> Json:
        query = given(request.query_params, optional=("after", "limit", "order", "purpose"))
        files = sorted(self._service.jobs.store.files.copy().values(), key=lambda file: file.created_at)
        listed = [_file_object(file) for file in files if query.get("purpose", file.purpose) == file.purpose]
        newest_first = checks.choice("order", query.get("order", "desc"), ("asc", "desc")) == "desc"
        return _page(listed[::-1] if newest_first else listed, query, 10_000, 10_000)

    async def _file(self, request: Request) -> Json:
        if not (match := _OF_A_JOB.fullmatch(id_ := request.path_params["id"])):
            return Json(_file_object(self._service.jobs.store.file(id_)))
        record, part = self._service.jobs.get(match[1]), match[2]
        size = await self._service.on_disk(lambda: sum(map(len, self._pieces(id_))))
        purpose = "batch" if part == "input" else "batch_output"
        return Json(_file_object(StoredFile(id_, f"{match[1]}_{part}.jsonl", purpose, size, record.created_at)))

    async def _content(self, request: Request) -> Pieces:
        pieces = self._pieces(request.path_params["id"])
        piece = await self._service.on_disk(next, pieces, None)  # Before the status is sent.

        async def read(piece: bytes | None) -> AsyncGenerator[bytes]:
            while piece is not None:
                yield piece
                piece = await self._service.on_disk(next, pieces, None)

        return Pieces(read(piece), "application/octet-stream")

    async def _delete_file(self, request: Request) -> Json:
        if match := _OF_A_JOB.fullmatch(id_ := request.path_params["id"]):
            raise InvalidArgumentError(f"That file is a part of its batch. Use DELETE /v1/batches/{match[1]}.")
        await self._service.on_disk(self._service.jobs.store.delete_file, id_)
        return Json({"id": id_, "object": "file", "deleted": True})

    async def _create(self, request: Request) -> Json:
        jobs, optional = self._service.jobs, ("completion_window", "metadata")
        body = given(await json_body(request), required=("input_file_id", "endpoint"), optional=optional)
        checks.choice("completion_window", body.get("completion_window", "24h"), ("24h",))
        metadata = body.get("metadata", {})
        if not isinstance(metadata, dict) or {*map(type, metadata.values())} - {str}:
            raise checks.refuse("metadata", metadata, "an object of strings")
        if len(encode(metadata)) > _MAX_METADATA_BYTES:
            raise checks.refuse("metadata", metadata, f"at most {_MAX_METADATA_BYTES:,} bytes")
        file_id = checks.text("input_file_id", body["input_file_id"])
        batch = Batch(file_id, checks.choice("endpoint", body["endpoint"], URLS), metadata)
        return Json(_batch_object(await self._service.on_disk(jobs.submit, batch)))

    async def _list_batches(self, request: Request) -> Json:
        query = given(request.query_params, optional=("after", "limit"))
        return _page(list(map(_batch_object, self._service.jobs.all()[::-1])), query, 20, 100)

    async def _batch(self, request: Request) -> Json:
        return Json(_batch_object(self._service.jobs.get(request.path_params["id"])))

    async def _cancel(self, request: Request) -> Json:
        return Json(_batch_object(await self._service.on_disk(self._service.jobs.cancel, request.path_params["id"])))

    async def _delete_batch(self, request: Request) -> Json:
        await self._service.on_disk(self._service.jobs.delete, id_ := request.path_params["id"])
        return Json({"id": id_, "object": "batch", "deleted": True})

    def _pieces(self, id_: str) -> Iterator[bytes]:
        jobs = self._service.jobs
        try:
            if not (match := _OF_A_JOB.fullmatch(id_)):
                yield from _bytes(jobs.store.content(jobs.store.file(id_).id))
            elif match[2] == "input":
                yield from _bytes(jobs.store.input(jobs.get(match[1]).job_id))
            elif size := jobs.get(match[1]).output_bytes:
                yield from _rows(jobs.store.output(match[1]), size, failed=match[2] == "errors")
        except FileNotFoundError:
            raise NotFoundError(f"The content of {id_} is gone from the server's disk.") from None


def _route(path: str, **by_method: Callable[[Request], Any]) -> Route:
    async def endpoint(request: Request) -> Any:
        return await by_method[request.method.replace("HEAD", "GET")](request)

    return Route(path, endpoint, methods=list(by_method))


def _bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _rows(path: Path, size: int, *, failed: bool) -> Iterator[bytes]:
    """The lines of one kind in the first `size` bytes, which are safely on disk."""
    with path.open("rb") as file:
        while size:
            if not (lines := file.readlines(min(size, _PIECE_BYTES))):
                raise FileNotFoundError
            kept = []
            for line in lines:
                if size >= len(line):
                    kept += [line] * (has_failed(line) == failed)
                size = max(size - len(line), 0)
            yield b"".join(kept)


def _file_object(file: StoredFile) -> dict[str, Any]:
    fields = msgspec.structs.asdict(file) | {"created_at": int(file.created_at)}
    return {key: value for key, value in fields.items() if key != "sha256"} | {"object": "file", "status": "processed"}


def _batch_object(record: Record) -> dict[str, Any]:
    batch = record.batch or Batch(f"file-{record.job_id}-input", "", {})
    status, succeeded = _STATUSES.get(record.state, record.state), record.finished_rows - record.failed_rows
    ended = status in ("completed", "failed", "cancelled")
    return {
        "id": record.job_id,
        "object": "batch",
        **msgspec.structs.asdict(batch),
        "completion_window": "24h",
        "status": status,
        "created_at": int(record.created_at),
        **({f"{status}_at": int(record.ended_at)} if ended and record.ended_at else {}),
        "output_file_id": f"file-{record.job_id}-output" if ended and succeeded else None,
        "error_file_id": f"file-{record.job_id}-errors" if ended and record.failed_rows else None,
        "errors": {"object": "list", "data": [{"code": "job_failed", "message": record.error}]}
        if record.error
        else None,
        "request_counts": {"total": record.total_rows, "completed": succeeded, "failed": record.failed_rows},
    }


def _page(objects: list[dict[str, Any]], query: dict[str, str], usual: int, most: int) -> Json:
    limit = query.get("limit", str(usual))
    size = checks.integer("limit", int(limit) if re.fullmatch("[0-9]{1,9}", limit) else limit, 1, most)
    ids = [each["id"] for each in objects]
    if "after" in query and query["after"] not in ids:
        raise checks.refuse("after", query["after"], "an id from the page before")
    start = ids.index(query["after"]) + 1 if "after" in query else 0
    shown = ids[start : start + size] or [None]
    page = {"object": "list", "data": objects[start : start + size], "has_more": start + size < len(ids)}
    return Json(page | {"first_id": shown[0], "last_id": shown[-1]})
