"""The files beside an output that say whose it is: the record, and the hash of each row."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxserve.disk import sync
from jaxserve.jobs.errors import JobError, writing

FORMAT = 2
_REMEDY = "or choose another output"


class Record(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    job: dict[str, Any]
    engine: dict[str, Any]
    images: dict[str, str] = {}
    """The hash of each file that a row names."""


def read_record(output: Path) -> Record:
    path = _path(output)
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format"]) in (1, FORMAT):
            return msgspec.convert(stored, Record)
    except FileNotFoundError:
        raise JobError(
            f"{output} is not empty, and no {path.name} lies beside it to say whose it is. Copy that too, {_REMEDY}."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise JobError(f"{path} is damaged ({error!r}). Restore it, {_REMEDY}.") from None
    raise JobError(f"{path} has format {version!r}, and this version reads {FORMAT}. Upgrade jaxserve, {_REMEDY}.")


def check_same(output: Path, stored: dict[str, Any], identity: dict[str, Any]) -> None:
    """Refuses an output whose record differs. A key that either side lacks counts as None."""
    changes = [
        f"{name} was {json.dumps(stored.get(name))} and is now {json.dumps(identity.get(name))}"
        for name in {**identity, **stored}
        if stored.get(name) != identity.get(name)
    ]
    if changes:
        listed = "; ".join(changes[:10])
        corrected = " If you corrected rows that failed, pass --retry-failed." * (
            len(changes) == 1 and listed.startswith("input ")
        )
        raise JobError(f"{output} belongs to another job: {listed}. Undo the change to resume, {_REMEDY}.{corrected}")


def write_record(output: Path, record: Record) -> None:
    _replace(_path(output), json.dumps(msgspec.structs.asdict(record), indent=2).encode() + b"\n")


def read_row_hashes(output: Path, input_sha256: str) -> np.ndarray | None:
    """None unless they were written for a record with this input."""
    with contextlib.suppress(OSError, ValueError):
        owners, _, hashes = _path(output, "rows").read_bytes().partition(b"\n")
        return np.frombuffer(hashes, "<u8") if input_sha256.encode() in owners.split() else None
    return None


def write_row_hashes(output: Path, inputs: Iterable[str], hashes: np.ndarray) -> None:
    """`inputs` are those of the record as it is and as it will be, so that a kill between the two does no harm."""
    _replace(_path(output, "rows"), " ".join(inputs).encode() + b"\n" + hashes.tobytes())


def _replace(path: Path, data: bytes) -> None:
    """A kill leaves the old file or the new one."""
    with writing(path):
        with (draft := path.with_suffix(".draft")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync(path.parent)


def _path(output: Path, suffix: str = "json") -> Path:
    return output.with_name(f"{output.name}.job.{suffix}")
