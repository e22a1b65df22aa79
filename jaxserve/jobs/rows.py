"""The rows of an input file: their ids, their bodies, and what is wrong with those that cannot run."""

import contextlib
import hashlib
import json
import re
import threading
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from jaxserve.api import checks
from jaxserve.api.admission import RequestLimits
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs.errors import JobError, JobStoppedError
from jaxserve.jobs.lines import KINDS, Line, read_lines
from jaxserve.openai.requests import CHAT, COMPLETIONS, URLS, whole

_ENVELOPE = ("custom_id", "method", "url", "body")
_LEADING_ID = re.compile(rb'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,1000}"|-?\d{1,100}(?=\s*,))')
_MAX_ID_CHARS = 1000


@dataclass(slots=True)
class Row:
    position: int
    """Among the rows of the whole file, from 0."""
    line: int
    size: int
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    columns: msgspec.Raw | None = None
    """What comes back with its result."""
    problem: str | None = None


class Input:
    """Reads the file once to learn its identity and its repeated ids, and keeps a few bytes for each row."""

    def __init__(self, path: Path, limits: RequestLimits, stop: threading.Event) -> None:
        self._path, self._limits, self._stop = path, limits, stop
        self._checksums = array("Q")
        digest, ids, numbers = hashlib.sha256(), bytearray(), array("Q")
        first: Row | None = None
        for position, line in self._lines():
            digest.update(b"%d %d %b" % (line.number, line.size, line.data))
            self._checksums.append(xxhash.xxh3_64_intdigest(line.data))
            numbers.append(line.number)
            row = _parse(position, line, limits)
            key = b"line %d" % line.number if row.custom_id is None else f"id {row.custom_id}".encode()
            ids += hashlib.blake2b(key, digest_size=16).digest()
            if first is None or (first.problem and not row.problem):
                first = row
        if first is None:
            raise JobError(f"The input {path} has no rows. Check that it was written whole.")
        if first.problem:
            raise JobError(
                f"The input {path} holds no request. Line {first.line}: {first.problem} A job takes {KINDS}."
            )
        self.sha256, self.count = digest.hexdigest(), len(numbers)
        self.columns = [] if first.columns is None else list(msgspec.json.decode(first.columns))
        """The names of those that come back with the first request's result."""
        _, firsts, owners = np.unique(np.frombuffer(ids, "S16"), return_index=True, return_inverse=True)
        self._first_lines = np.array(numbers)[firsts[owners]]
        repeats = self._first_lines != np.array(numbers)
        self.row_hashes = (np.array(self._checksums) ^ np.frombuffer(ids, "<u8")[::2] ^ repeats).astype("<u8")
        """Of all that decides each row's result."""

    def of_shard(self, index: int, count: int) -> bytearray:
        """1 at each position that is in it."""
        wanted = bytearray(self.count)
        wanted[index::count] = b"\1" * len(range(index, self.count, count))
        return wanted

    def rows(self, wanted: bytearray, only_url: str | None = None) -> Iterator[Row]:
        """Those whose positions are set in `wanted`."""
        changed = JobError(f"The input {self._path} changed while the job ran. Restore it, or use a new output.")
        position = -1
        for position, line in self._lines():
            if position >= self.count or xxhash.xxh3_64_intdigest(line.data) != self._checksums[position]:
                raise changed
            if wanted[position]:
                row = _parse(position, line, self._limits)
                if row.problem is None and only_url not in (None, row.url):
                    row.problem = f"The row is for {row.url}, but the batch's endpoint is {only_url}. Split the file."
                if (first := self._first_lines[position]) != line.number:
                    row.problem = f"custom_id {row.custom_id!r} was already used on line {first}. Give it another."
                    row.custom_id = None  # So that a table keyed by id keeps the first row's result.
                yield row
        if position + 1 < self.count:
            raise changed

    def _lines(self) -> Iterator[tuple[int, Line]]:
        for entry in enumerate(read_lines(self._path, self._limits.line_bytes)):
            if self._stop.is_set():
                raise JobStoppedError
            yield entry


def _parse(position: int, line: Line, limits: RequestLimits) -> Row:
    row = Row(position, line.number, line.size)
    try:
        limits.check("line_bytes", line.size, "bytes")
        value = _decode(line.data)
    except InvalidArgumentError as error:
        row.problem, row.custom_id = str(error), _leading_id(line.data)
        return row
    try:
        given = value.pop("custom_id", None)
        row.custom_id = str(line.number) if given is None else _checked_id(whole(given))
        row.columns = _checked_columns(value.pop("columns", None))
        if line.problem is not None:
            raise InvalidArgumentError(line.problem)
        row.url, row.body = _request(value)
    except InvalidArgumentError as error:
        row.problem = str(error)
    return row


def _decode(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data.decode())
    except UnicodeError as error:
        raise InvalidArgumentError(f"The line is not UTF-8 ({error}). Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(
            f"The line is not JSON: {error.msg} (column {error.colno}). Write one whole object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError("The line is nested too deeply, or has a number that is too long.") from None
    if not isinstance(value, dict):
        raise checks.refuse("The line", value, "a JSON object")
    return value


def _checked_id(value: object) -> str | int:
    if isinstance(value, str | int) and not isinstance(value, bool):
        text = str(value)
        if 0 < len(text) <= _MAX_ID_CHARS and text.encode(errors="replace").decode() == text:
            return value
    raise checks.refuse("custom_id", value, f"an integer, or valid Unicode of 1 to {_MAX_ID_CHARS} characters")


def _checked_columns(value: object) -> msgspec.Raw | None:
    with contextlib.suppress(UnicodeError, RecursionError):
        if isinstance(value, dict | None):
            return None if value is None else msgspec.Raw(msgspec.json.encode(value))
    raise checks.refuse("columns", value, "a JSON object in valid Unicode")


def _leading_id(data: bytes) -> str | int | None:
    """The id of a line that cannot be parsed, if the line starts with it."""
    try:
        return _checked_id(json.loads(match[1])) if (match := _LEADING_ID.match(data)) else None
    except ValueError:
        return None


def _request(value: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "body" not in value and "url" not in value:
        if "messages" not in value and "prompt" not in value:
            raise InvalidArgumentError("The row needs a url and a body, or a prompt, or messages.")
        return CHAT if value.get("messages") is not None else COMPLETIONS, value
    for key in value:
        if key not in _ENVELOPE:
            raise checks.unknown("key", key, _ENVELOPE)
    if (method := value.get("method")) is not None and str(method).upper() != "POST":
        raise checks.refuse("method", method, "POST")
    url = value.get("url")
    url = checks.choice("url", f"/v1{url}" if f"/v1{url}" in URLS else url, URLS)  # Azure's files have no /v1.
    if not isinstance(body := value.get("body"), dict):
        raise checks.refuse("body", body, "a JSON object")
    return url, body
