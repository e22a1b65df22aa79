"""Runs a job: checks that the output is its own, then runs the rows that are not in it yet."""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxserve.api import checks
from jaxserve.api.admission import RequestLimits
from jaxserve.errors import EngineError
from jaxserve.jobs.attempts import Attempts
from jaxserve.jobs.causes import Causes
from jaxserve.jobs.errors import JobError, JobStoppedError, StorageError
from jaxserve.jobs.feeder import Feeder
from jaxserve.jobs.format_1 import as_format_1
from jaxserve.jobs.identity import check_unchanged, digest, model_identity
from jaxserve.jobs.images import ImageFiles
from jaxserve.jobs.output import Output, Summary
from jaxserve.jobs.record import Record, check_same, read_record, read_row_hashes, write_record, write_row_hashes
from jaxserve.jobs.rows import Input, Row

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

__all__ = ["Job", "JobError", "RequestLimits", "StorageError", "Summary", "run_job"]

SYNC_SECONDS = 0.5
_POLL_SECONDS = 0.05
_LIMITS = RequestLimits()


def run_job(
    engine: "Engine",
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    *,
    shard: tuple[int, int] = (0, 1),
    retry_failed: bool = False,
    local: bool = True,
    limits: RequestLimits = _LIMITS,
    priority: int = 0,
    only_url: str | None = None,
    stop: threading.Event | None = None,
    wind_down: threading.Event | None = None,
    on_progress: Callable[[Summary], None] | None = None,
) -> Summary:
    """Runs or resumes a job, and blocks until it has finished or `stop` is set. Any thread may call it.

    Without `retry_failed` it only appends whole lines to the output, after trimming a torn last one. Unless `local`,
    no row can name a file or a URL. With `only_url`, a row for any other fails. Once `wind_down` is set, it
    starts no more rows, and returns when those that run have ended.

    `on_progress` is called at the start, and from another thread after each sync.
    A stop that comes before the files have been read gives an empty `Summary`, and no call of `on_progress`.

    Raises `JobError` for a job that is refused, `StorageError` when the disk fails, and `EngineError` when the engine
    does. The rows that were not written run when the job is resumed.
    """
    try:
        with Job(input_path, output_path, shard=shard, retry_failed=retry_failed, limits=limits, stop=stop) as job:
            return job.run(
                engine, local=local, priority=priority, only_url=only_url, wind_down=wind_down, on_progress=on_progress
            )
    except JobStoppedError:
        return Summary()


class Job:
    """`run_job` in two halves, so that a command can refuse a job before it loads a model. It runs once."""

    def __init__(
        self,
        input_path: str | os.PathLike[str],
        output_path: str | os.PathLike[str],
        *,
        shard: tuple[int, int] = (0, 1),
        retry_failed: bool = False,
        limits: RequestLimits = _LIMITS,
        stop: threading.Event | None = None,
    ) -> None:
        count = checks.integer("The number of shards", shard[1], 1)
        index = checks.integer("The shard's index", shard[0], 0, count - 1)
        self._limits, self._stop, self._interrupted = limits, stop or threading.Event(), False
        if all(map(os.path.exists, (input_path, output_path))) and os.path.samefile(input_path, output_path):
            raise JobError(f"{output_path} is both the input and the output. Choose another output.")
        self._input = Input(Path(input_path), limits, self._stop)
        self._identity = {"input": self._input.sha256, "rows": self._input.count, "shard": f"{index}/{count}"}
        self._wanted, self._retry_failed = self._input.of_shard(index, count), retry_failed
        self._row_hashes, self._shards = self._input.row_hashes[index::count], count
        self.columns = self._input.columns
        self._is_new = not os.path.exists(output_path)
        self._output = Output(Path(output_path))
        try:
            self._record = None if self._output.was_empty else read_record(self._output.path)
            if self._record is not None:
                self._check_input(self._record.job)
        except BaseException:
            self._output.close()
            raise

    @property
    def causes(self) -> Causes:
        """Of the failed rows in the output."""
        return self._output.causes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._output.close()

    def run(
        self,
        engine: "Engine",
        *,
        local: bool = True,
        priority: int = 0,
        only_url: str | None = None,
        wind_down: threading.Event | None = None,
        on_progress: Callable[[Summary], None] | None = None,
    ) -> Summary:
        output, report = self._output, on_progress or (lambda _: None)
        self._info = engine.get_server_info()
        if failure := self._info.get("failure"):
            raise EngineError(failure)
        record, images = self._take_up(engine, local)
        report(output.summary)
        attempts = Attempts(output.path, digest([record.job, record.engine]), self._wanted, self._is_new)
        rows: Iterator[Row]
        rows = (row for wanted in attempts.in_order(self._wanted) for row in self._input.rows(wanted, only_url))
        rows = itertools.takewhile(lambda _: not (wind_down and wind_down.is_set()), rows)
        feeder = Feeder(engine, rows, self._limits, local, priority, attempts, images)
        # The loop gets its own thread, since the caller's may be running one.
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: attempts.close(feeder.died))
            thread = stack.enter_context(ThreadPoolExecutor(1, "jaxserve-job"))
            try:
                if not output.summary.finished:
                    running = thread.submit(asyncio.run, self._run(engine, feeder, report))
                    # A signal that lands on another thread is handled only when this one wakes.
                    while not wait([running], _POLL_SECONDS).done:
                        pass
                    running.result()
            finally:
                self._interrupted = True
        return output.summary

    def _check_input(self, stored: dict[str, Any]) -> None:
        """With `retry_failed`, the rows that have no result may have been corrected."""
        path, before = self._output.path, str(stored.get("input"))
        if not self._retry_failed or before == self._input.sha256:
            check_same(path, stored, self._identity)
            return
        if stored.get("rows") != self._input.count:
            raise JobError(
                f"The input had {stored.get('rows')} rows and now has {self._input.count}, but a corrected one must "
                "keep each row in its place. Restore the rows, or choose another output."
            )
        check_same(path, stored | {"input": self._input.sha256}, self._identity)
        if (hashes := read_row_hashes(path, before)) is None or len(hashes) != len(self._row_hashes):
            raise JobError(
                f"The input has changed, and no {path.name}.job.rows says in which rows. Run the job once with the "
                "earlier input, which writes that file, or choose another output."
            )
        changed = hashes != self._row_hashes
        for position in self._output.succeeded(self._wanted, self._stop):
            if changed[position // self._shards]:
                row = next(self._input.rows(self._input.of_shard(position, self._input.count)))
                raise JobError(
                    f"Line {row.line} of the input has changed, but already has its result in {path}. Only rows that "
                    "failed or have not run may be corrected. Restore it, or choose another output."
                )

    def _take_up(self, engine: "Engine", local: bool) -> tuple[Record, ImageFiles | None]:
        """Checks the record against the engine and the images, reads what is done, and brings the record up to date."""
        output, stored, identity = self._output, self._record, model_identity(engine)
        if stored is not None:
            now = as_format_1(engine, identity, stored.engine) if stored.format == 1 else identity
            check_same(output.path, stored.engine, now)
        shard, images = bytearray(self._wanted), None
        output.resume(self._wanted, self._retry_failed, self._stop)
        record = Record(job=self._identity, engine=identity, images=stored.images if stored else {})
        if local and engine.capabilities.reads_images:
            (images := ImageFiles(record.images)).scan(self._input.rows(shard), self._wanted)
            record.images = images.hashes
        inputs = dict.fromkeys(each.job["input"] for each in (stored, record) if each)
        if record != stored or read_row_hashes(output.path, self._input.sha256) is None:
            write_row_hashes(output.path, inputs, self._row_hashes)
        if record != stored:
            write_record(output.path, record)
        return record, images

    async def _run(self, engine: "Engine", feeder: Feeder, report: Callable[[Summary], None]) -> None:
        output, synced = self._output, time.monotonic()
        try:
            with contextlib.suppress(JobStoppedError):
                while feeder.busy and not self._stop.is_set() and not self._interrupted:
                    await feeder.advance(_POLL_SECONDS)
                    self._write(engine, feeder)
                    if time.monotonic() - synced >= SYNC_SECONDS:
                        output.sync()
                        report(output.summary)
                        synced = time.monotonic()
        except StorageError:  # Nothing more is written, and a sync that has failed once cannot be trusted.
            await feeder.abort()
            report(output.summary)
            raise
        except BaseException:
            await self._wind_up(engine, feeder, report)
            raise
        await self._wind_up(engine, feeder, report)

    def _write(self, engine: "Engine", feeder: Feeder) -> None:
        if lines := feeder.take_lines():
            check_unchanged(self._info, engine.get_server_info())
            self._output.append(lines)

    async def _wind_up(self, engine: "Engine", feeder: Feeder, report: Callable[[Summary], None]) -> None:
        await feeder.abort()
        self._write(engine, feeder)
        self._output.sync()
        report(self._output.summary)
