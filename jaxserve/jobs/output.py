"""The output file, which is also the only record of which rows are done."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from jaxserve.disk import sync
from jaxserve.jobs.causes import Causes
from jaxserve.jobs.errors import JobError, JobStoppedError, writing
from jaxserve.jobs.rows import Row
from jaxserve.openai.errors import error_object

_ID_PREFIX = "batch_req_"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Counts the whole shard, earlier runs included."""

    total: int = 0
    done: int = 0
    """Rows in the output, the failed ones among them."""
    failed: int = 0
    cut: int = 0
    """Rows with a sample that ended by length, or a text that was truncated."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    finished: bool = False
    synced_bytes: int = 0
    """The output is whole lines, safe on the disk, up to here."""


class _Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated_tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class _Choice(msgspec.Struct):
    finish_reason: str


class _Body(msgspec.Struct):
    usage: _Usage = _Usage()
    choices: list[_Choice] = []
    status: str = ""


class _Response(msgspec.Struct):
    body: _Body


class _Written(msgspec.Struct):
    """The parts of a line that are counted. The rest is skipped without being built."""

    id: str
    response: _Response
    error: dict[str, Any] | None


_read = msgspec.json.Decoder(_Written).decode


def has_failed(line: bytes) -> bool:
    return _read(line).error is not None


def result_line(row: Row, body: dict[str, Any]) -> bytes:
    return _line(row, 200, body, None)


def error_line(row: Row, message: str, status: int = 400) -> bytes:
    error = error_object(status, f"Line {row.line}: {message}") | {"line": row.line}
    return _line(row, status, {"error": error}, error)


def _line(row: Row, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> bytes:
    response = {"status_code": status, "request_id": f"req_{row.position}", "body": body}
    line = {"id": f"{_ID_PREFIX}{row.position}", "custom_id": row.custom_id, "response": response, "error": error}
    data = msgspec.json.encode(line if row.columns is None else line | {"columns": row.columns})
    if not data.isascii():
        for separator in "\x85\u2028\u2029":  # Legal in JSON, but `str.splitlines` would cut the row there.
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data + b"\n"


class Output:
    """Holds a lock on the file, which the system drops when the process dies."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, _open_locked(path)
        self.was_empty = not os.fstat(self._file.fileno()).st_size
        self._counts = dict.fromkeys(("done", "failed", "cut", "prompt_tokens", "completion_tokens"), 0)
        self._size = self._total = 0
        self.causes = Causes()
        self.summary = Summary()
        """As of the last sync."""

    def resume(self, wanted: bytearray, retry_failed: bool, stop: threading.Event) -> None:
        """Clears in `wanted` the rows that are here, and trims a torn last line."""
        self._total = wanted.count(1)
        with writing(self.path):
            if retry_failed and any(written.error for _, written in self._scan(bytearray(wanted), stop)):
                self._drop_failed(bytearray(wanted), stop)
            for data, written in self._scan(wanted, stop):
                self._count(data, written)
            self._file.truncate(self._size)
        self.sync()

    def succeeded(self, wanted: bytearray, stop: threading.Event) -> Iterator[int]:
        """The positions of the rows that have a result."""
        for _, written in self._scan(bytearray(wanted), stop):
            if written.error is None:
                yield int(written.id.removeprefix(_ID_PREFIX))

    def append(self, lines: list[bytes]) -> None:
        """Hands the lines to the system, after which a kill cannot lose them."""
        rest = memoryview(b"".join(lines))
        with writing(self.path):
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)
                    self.sync()
                raise
        for data in lines:
            self._count(data, _read(data))

    def sync(self) -> None:
        if self._size != self.summary.synced_bytes:
            with writing(self.path):
                os.fsync(self._file.fileno())
        finished = self._counts["done"] == self._total
        self.summary = Summary(total=self._total, finished=finished, synced_bytes=self._size, **self._counts)

    def close(self) -> None:
        self._file.close()

    def _count(self, data: bytes, written: _Written) -> None:
        counts, body = self._counts, written.response.body
        self._size += len(data)
        counts["done"] += 1
        if written.error is not None:
            counts["failed"] += 1
            self.causes.add(written.error.get("line", 0), str(written.error.get("message")))
        by_length = body.status == "incomplete" or any(choice.finish_reason == "length" for choice in body.choices)
        counts["cut"] += by_length or body.usage.truncated_tokens > 0
        counts["prompt_tokens"] += body.usage.prompt_tokens + body.usage.input_tokens
        counts["completion_tokens"] += body.usage.completion_tokens + body.usage.output_tokens

    def _scan(self, wanted: bytearray, stop: threading.Event) -> Iterator[tuple[bytes, _Written]]:
        with open(self._file.fileno(), "rb", 1 << 20, closefd=False) as file:
            file.seek(0)
            for number, data in enumerate(file, 1):
                if stop.is_set():
                    raise JobStoppedError
                if not data.endswith(b"\n"):
                    return
                try:
                    written = _read(data)
                    position = int(written.id.removeprefix(_ID_PREFIX))
                except (ValueError, RecursionError):
                    position = -1
                if not 0 <= position < len(wanted) or not wanted[position]:
                    raise JobError(
                        f"Line {number} of {self.path} is damaged, repeated, or not of this job. Delete that line and "
                        "run the job again: a row that is missing is rerun."
                    )
                wanted[position] = 0
                yield data, written

    def _drop_failed(self, wanted: bytearray, stop: threading.Event) -> None:
        """The copy is locked before it takes the output's name, so the name is never without a lock."""
        target = self.path.resolve()
        draft = target.with_name(f"{target.name}.retry")
        copy = _open_locked(draft)
        try:
            copy.truncate(0)
            os.fchmod(copy.fileno(), target.stat().st_mode)
            with open(copy.fileno(), "ab", closefd=False) as file:
                file.writelines(data for data, written in self._scan(wanted, stop) if written.error is None)
            os.fsync(copy.fileno())
            draft.replace(target)
            self._file, copy = copy, self._file
            sync(target.parent)
        finally:
            draft.unlink(missing_ok=True)
            copy.close()


def _open_locked(path: Path) -> BinaryIO:
    if os.path.exists(path) and not os.path.isfile(path):
        raise JobError(f"The output {path} is a folder or a device, but a job resumes from its output. Name a file.")
    with writing(path):
        try:
            file = path.open("a+b", 0)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise JobError(f"The output {path} cannot be opened: {error.strerror}. Check its folder.") from None
        with contextlib.ExitStack() as undo, contextlib.suppress(BlockingIOError):
            undo.callback(file.close)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Else a retry has just replaced it.
                undo.pop_all()
                return file
    raise JobError(f"Another runner is writing {path}. Wait for it, stop it, or choose another output.")
