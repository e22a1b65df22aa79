"""The image files that a job's rows name. They are as much its input as the rows are."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import xxhash

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.open import MAX_BYTES, image_path
from jaxserve.jobs.errors import JobError
from jaxserve.jobs.rows import Row
from jaxserve.text.chat import for_template


class ImageFiles:
    def __init__(self, recorded: dict[str, str]) -> None:
        self.hashes = dict(recorded)

    def scan(self, rows: Iterable[Row], wanted: bytearray) -> None:
        """Hashes each file once. It may differ from the record unless a row that is done has seen it."""
        now: dict[str, str | None] = {}
        for row in rows:
            for path in _paths(_sources(row.body)):
                if path not in now:
                    now[path] = _hash(path)
                if not wanted[row.position] and now[path] and self.hashes.get(path, now[path]) != now[path]:
                    raise _changed(path, f"since line {row.line} was run")
        self.hashes |= {path: hashed for path, hashed in now.items() if hashed}

    def check(self, sources: Iterable[Any]) -> None:
        """After a row has read them."""
        for path in _paths(sources):
            if (hashed := _hash(path)) and self.hashes.setdefault(path, hashed) != hashed:
                raise _changed(path, "while the job ran")


def _sources(body: dict[str, Any]) -> list[Any]:
    given = body.get("image_data")
    sources = list(given) if isinstance(given, list) else [given]
    with contextlib.suppress(InvalidArgumentError):  # The row will say why.
        sources += for_template(body.get("messages"))[1]
    return sources


def _paths(sources: Iterable[Any]) -> list[str]:
    return [path for source in sources if isinstance(source, str) and (path := image_path(source))]


def _hash(path: str) -> str | None:
    """None if it cannot be read, which a row that needs it reports."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path := os.path.expanduser(path)):
            with open(path, "rb") as file:
                return xxhash.xxh3_128_hexdigest(file.read(MAX_BYTES + 1))
    return None


def _changed(path: str, when: str) -> JobError:
    return JobError(f"The image {path} has changed {when}. Restore it to resume, or choose another output.")
