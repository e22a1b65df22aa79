"""The jobs folder. docs/sidecar.md describes its format, which later releases must keep reading."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from jaxserve.disk import sync
from jaxserve.jobs.errors import JobError
from jaxserve.service.errors import NotFoundError

FORMAT = 1

type State = Literal["uploading", "queued", "running", "succeeded", "failed", "cancelled"]


class StoredFile(msgspec.Struct, frozen=True):
    """One that was uploaded over HTTP, for batches to run."""

    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: float
    sha256: str = ""


class Batch(msgspec.Struct, frozen=True):
    """What a job that came over HTTP was given."""

    input_file_id: str
    endpoint: str
    metadata: dict[str, str]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    job_id: str
    idempotency_key: str
    created_at: float
    """No two jobs share one, so it also orders them."""
    sha256: str = ""
    state: State = "uploading"
    uploaded: bool = False
    error: str = ""
    output_bytes: int = 0
    total_rows: int = 0
    finished_rows: int = 0
    failed_rows: int = 0
    truncated_rows: int = 0
    ended_at: float = 0
    batch: Batch | None = None


class _Header(msgspec.Struct):
    format: int


class JobStore:
    """Holds a lock on the folder, which the system drops when the process dies."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = (self._folder / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (header := self._folder / "format.json").exists():
                _replace(header, _Header(FORMAT))
        except BlockingIOError:
            raise JobError(f"Another server is using --jobs-dir {folder}. Stop it, or pass another folder.") from None
        except OSError as error:
            raise JobError(f"--jobs-dir {folder} cannot be used: {error.strerror}. Pass another folder.") from None
        if (found := _read(header, _Header).format) != FORMAT:
            raise JobError(f"{folder} has format {found}, and this version reads {FORMAT}. Upgrade jaxserve.")
        self.files: dict[str, StoredFile] = {}
        for upload in self._folder.glob("file-" + "[0-9a-f]" * 32):
            if (upload / "file.json").exists():
                self.files[upload.name] = _read(upload / "file.json", StoredFile)
            else:  # A kill came while it was being added or deleted.
                shutil.rmtree(upload)

    def load(self) -> list[Record]:
        """Also clears away what a kill left of a job that was being made or deleted."""
        records = []
        for folder in self._folder.glob("job_" + "[0-9a-f]" * 32):
            if (folder / "job.json").exists():
                records.append(_read(folder / "job.json", Record))
            elif not (folder / "input").exists():
                shutil.rmtree(folder)
        for folder in self._folder.glob("deleted_job_" + "[0-9a-f]" * 32):
            shutil.rmtree(folder)
        return sorted(records, key=lambda record: record.created_at)

    def create(self, record: Record) -> None:
        (self._folder / record.job_id).mkdir()
        if record.batch is not None:  # It keeps its input even if the file is deleted.
            content = self.content(record.batch.input_file_id)
            try:
                os.link(content, self.input(record.job_id))
            except OSError:  # Some network file systems have no links.
                shutil.copyfile(content, self.input(record.job_id))
                sync(self.input(record.job_id))
        self.save(record)
        sync(self._folder)

    def save(self, record: Record) -> None:
        _replace(self._folder / record.job_id / "job.json", record)

    def delete(self, job_id: str) -> None:
        doomed = (self._folder / job_id).rename(self._folder / f"deleted_{job_id}")
        sync(self._folder)
        shutil.rmtree(doomed)

    def add_file(self, source: BinaryIO, filename: str, purpose: str) -> StoredFile:
        (folder := self._folder / f"file-{uuid.uuid4().hex}").mkdir()
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, folder)
            with self.content(folder.name).open("w+b") as copy:
                shutil.copyfileobj(source, copy)
                size, _ = copy.tell(), copy.seek(0)
                digest = hashlib.file_digest(copy, "sha256").hexdigest()
                os.fsync(copy.fileno())
            _replace(
                folder / "file.json", file := StoredFile(folder.name, filename, purpose, size, time.time(), digest)
            )
            sync(self._folder)
            undo.pop_all()
        self.files[file.id] = file
        return file

    def file(self, file_id: str) -> StoredFile:
        if (file := self.files.get(file_id)) is None:
            raise NotFoundError(f"There is no file {file_id[:100]!r}. Upload it, or list the files.")
        return file

    def delete_file(self, file_id: str) -> None:
        if self.files.pop(self.file(file_id).id, None):
            (self._folder / file_id / "file.json").unlink()
            shutil.rmtree(self._folder / file_id)

    def content(self, file_id: str) -> Path:
        return self._folder / file_id / "content"

    def input(self, job_id: str) -> Path:
        return self._folder / job_id / "input"

    def input_bytes(self, job_id: str) -> int:
        try:
            return self.input(job_id).stat().st_size
        except FileNotFoundError:
            return 0

    def output(self, job_id: str) -> Path:
        return self._folder / job_id / "output.jsonl"


def _read[T](path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.MsgspecError) as error:
        raise JobError(f"{path} is damaged: {error}. Restore it, or move its folder away.") from None


def _replace(path: Path, value: msgspec.Struct) -> None:
    with (draft := path.with_suffix(".draft")).open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync(path.parent)
