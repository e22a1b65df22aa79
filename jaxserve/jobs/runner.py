"""Runs a job: checks that the output is its own, then runs the rows that are not in it yet."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jaxserve.engine import checks
from jaxserve.jobs.errors import JobError, JobStoppedError, StorageError
from jaxserve.jobs.feeder import Feeder
from jaxserve.jobs.identity import check_record, model_identity, write_record
from jaxserve.jobs.limits import RowLimits
from jaxserve.jobs.output import Output, Summary
from jaxserve.jobs.rows import Input

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

__all__ = ["Job", "JobError", "RowLimits", "StorageError", "Summary", "run_job"]

SYNC_SECONDS = 0.5
_POLL_SECONDS = 0.05
_LIMITS = RowLimits()


def run_job(
    engine: "Engine",
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    *,
    shard: tuple[int, int] = (0, 1),
    retry_failed: bool = False,
    local: bool = True,
    limits: RowLimits = _LIMITS,
    priority: int = 0,
    stop: threading.Event | None = None,
    on_progress: Callable[[Summary], None] | None = None,
) -> Summary:
    """Runs or resumes a job, and blocks until it has finished or `stop` is set. Any thread may call it.

    Without `retry_failed` it only appends whole lines to the output, after trimming a torn last one. Unless `local`,
    no row can name a file or a URL. `on_progress` is called from another thread, at the start and after each sync.
    A stop that comes before the files have been read gives an empty `Summary`, and no call of `on_progress`.

    Raises `JobError` for a job that is refused, `StorageError` when the disk fails, and `EngineError` when the engine
    does. The rows that were not written run when the job is resumed.
    """
    try:
        with Job(input_path, output_path, shard=shard, limits=limits, stop=stop) as job:
            return job.run(engine, retry_failed=retry_failed, local=local, priority=priority, on_progress=on_progress)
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
        limits: RowLimits = _LIMITS,
        stop: threading.Event | None = None,
    ) -> None:
        count = checks.integer("The number of shards", shard[1], 1)
        index = checks.integer("The shard's index", shard[0], 0, count - 1)
        self._limits, self._stop, self._interrupted = limits, stop or threading.Event(), False
        self._input = Input(Path(input_path), limits, self._stop)
        self._identity = {"input": self._input.sha256, "rows": self._input.count, "shard": f"{index}/{count}"}
        self._wanted = bytearray(self._input.count)
        self._wanted[index::count] = b"\1" * len(range(index, self._input.count, count))
        if os.path.exists(output_path) and os.path.samefile(input_path, output_path):
            raise JobError(f"{output_path} is both the input and the output. Choose another output.")
        self._output = Output(Path(output_path))
        try:
            if not self._output.was_empty:
                check_record(self._output.path, "job", self._identity)
        except BaseException:
            self._output.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._output.close()

    def run(
        self,
        engine: "Engine",
        *,
        retry_failed: bool = False,
        local: bool = True,
        priority: int = 0,
        on_progress: Callable[[Summary], None] | None = None,
    ) -> Summary:
        output, report = self._output, on_progress or (lambda _: None)
        if output.was_empty:
            write_record(output.path, job=self._identity, engine=model_identity(engine))
        else:
            check_record(output.path, "engine", model_identity(engine))
        output.resume(self._wanted, retry_failed, self._stop)
        # The loop gets its own thread, since the caller's may be running one.
        with ThreadPoolExecutor(1, "jaxserve-job") as thread:
            try:
                thread.submit(asyncio.run, self._run(engine, local, priority, report)).result()
            finally:
                self._interrupted = True
        return output.summary

    async def _run(self, engine: "Engine", local: bool, priority: int, report: Callable[[Summary], None]) -> None:
        output = self._output
        report(output.summary)
        if output.summary.finished:
            return
        feeder = Feeder(engine, self._input.rows(self._wanted), self._limits, local, priority)
        synced = time.monotonic()
        try:
            with contextlib.suppress(JobStoppedError):
                while feeder.busy and not self._stop.is_set() and not self._interrupted:
                    await feeder.advance(_POLL_SECONDS)
                    output.append(feeder.take_lines())
                    if time.monotonic() - synced >= SYNC_SECONDS:
                        output.sync()
                        report(output.summary)
                        synced = time.monotonic()
        except StorageError:  # Nothing more is written, and a sync that has failed once cannot be trusted.
            await feeder.abort()
            report(output.summary)
            raise
        except BaseException:
            await self._wind_up(feeder, report)
            raise
        await self._wind_up(feeder, report)

    async def _wind_up(self, feeder: Feeder, report: Callable[[Summary], None]) -> None:
        await feeder.abort()
        self._output.append(feeder.take_lines())
        self._output.sync()
        report(self._output.summary)
