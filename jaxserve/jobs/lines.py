"""From an input file, however it was saved, to its numbered lines."""

import functools
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxserve.jobs import tables
from jaxserve.jobs.errors import JobError

MAX_ARRAY_CHARS = 256 << 20
_STARTS_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_PIECE = 1 << 16
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF-": "a PDF",
    b"SQLite format": "a database",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}
KINDS = "JSON lines of requests, or a CSV, Parquet or Arrow file with a column named prompt or messages"


class Line(NamedTuple):
    number: int
    """From 1. In a JSON array, the item's position; in a table, the row's."""
    data: bytes
    """UTF-8 if the file's bytes were valid. Of a line that is too long, only the start."""
    size: int
    problem: str | None = None


def read_lines(path: Path, line_bytes: int) -> Iterator[Line]:
    """The lines that are not blank, or a table's rows. A line far over `line_bytes` is never held whole."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise JobError(f"The input {path} is a folder or a pipe, but a job reads its input twice. Pass a file.")
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb", _PIECE))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            start = stream.peek(16)[:16]
            for magic, kind in _OTHER_KINDS.items():
                if start.startswith(magic):
                    raise JobError(f"The input {path} is {kind}. Save it as {KINDS}.")
            if start.startswith(tables.ARROW_STARTS):
                yield from map(_of_table, tables.arrow_rows(path, start))
                return
            text = stack.enter_context(io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape"))
            head = text.read(_PIECE)
            text.seek(0)
            if _STARTS_ARRAY.match(head):
                yield from _items(text, path)
            elif header := tables.find_header(head):
                lines = iter(functools.partial(text.readline, line_bytes + 2), "")
                yield from map(_of_table, tables.csv_rows(lines, header, path, line_bytes))
            else:
                yield from _lines(text, line_bytes)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise JobError(f"The input {path} cannot be read: {reason}. Check the path, and that it is whole.") from None


def _lines(text: io.TextIOWrapper, line_bytes: int) -> Iterator[Line]:
    number, most = 0, line_bytes + 2
    while piece := text.readline(most):
        number += 1
        if len(piece) < most or piece.endswith("\n"):
            # Files that were joined end to end keep their byte-order marks.
            if data := _bytes(piece.strip("\ufeff \t\n")):
                yield Line(number, data, len(data))
            continue
        start, size = _bytes(piece), 0
        while not piece.endswith("\n") and (piece := text.readline(_PIECE)):
            size += len(_bytes(piece))
        yield Line(number, start, len(start) + size)


def _of_table(row: tables.TableRow) -> Line:
    problem = row.problem
    try:
        data = msgspec.json.encode(row.request, enc_hook=str)
    except (UnicodeError, TypeError):
        data = json.dumps({"custom_id": str(row.request["custom_id"])}).encode()
        problem = "The row is not UTF-8. In a spreadsheet, save the file as CSV UTF-8."
    return Line(row.number, data, len(data), problem)


def _items(text: io.TextIOWrapper, path: Path) -> Iterator[Line]:
    whole = text.read(MAX_ARRAY_CHARS + 1)
    if len(whole) > MAX_ARRAY_CHARS:
        raise JobError(f"{path} is a JSON array of over {MAX_ARRAY_CHARS:,} characters. Save it as one object a line.")
    try:
        items = msgspec.json.decode(_bytes(whole), type=list[msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise JobError(
            f"{path} starts as a JSON array, but is not one: {error}. Correct it, or save it as one object a line."
        ) from None
    del whole
    for number, item in enumerate(items, 1):
        yield Line(number, bytes(item), len(item))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
