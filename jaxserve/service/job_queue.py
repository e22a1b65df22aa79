"""The states of the jobs, and the thread that runs them one at a time."""

import collections
import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from jaxserve.errors import EngineError, JaxserveError
from jaxserve.jobs.runner import Summary, run_job
from jaxserve.service.errors import NotFoundError
from jaxserve.service.job_store import Batch, JobStore, Record, State

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

logger = logging.getLogger(__name__)

TURN_SECONDS = 10.0
"""The least that a job runs before it gives way to another."""
_PRIORITY = -1
_MAX_ERROR_CHARS = 500  # So that a page of 1,000 jobs fits a response.


class JobQueue:
    """Any thread may call it. The methods that change a job wait for the disk; those that read one never wait."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self._changed = threading.Condition()
        self._records = {
            record.job_id: msgspec.structs.replace(record, state="queued", error="")
            if record.state in ("running", "failed")
            else record
            for record in store.load()
        }
        self._current: str | None = None
        self._seconds_run: dict[str, float] = collections.defaultdict(float)
        self._stop, self._closing = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._closed: Future[None] = Future()

    def get(self, job_id: str) -> Record:
        if (record := self._records.get(job_id)) is None:
            raise NotFoundError(f"There is no job {job_id[:100]!r}. The list of jobs gives the ids.")
        return record

    def all(self) -> list[Record]:
        return list(self._records.values())

    def counts(self) -> dict[str, int]:
        counts = collections.Counter(record.state for record in self.all())
        return {state: counts[state] for state in get_args(State.__value__)}

    def may_grow(self, job_id: str) -> bool:
        return self.get(job_id).state in ("queued", "running") or self._current == job_id

    def find_or_create(self, key: str, sha256: str) -> Record:
        with self._changed:
            known = next((record for record in self.all() if record.idempotency_key == key), None)
            return known or self._create(idempotency_key=key, sha256=sha256)

    def submit(self, batch: Batch) -> Record:
        """A job for a file that the store has."""
        with self._changed:
            sha256 = self.store.file(batch.input_file_id).sha256
            return self._create(
                idempotency_key=uuid.uuid4().hex, sha256=sha256, batch=batch, uploaded=True, state="queued"
            )

    def enqueue(self, job_id: str, sha256: str) -> Record:
        """Its file is whole. If it was cancelled meanwhile, it stays so."""
        with self._changed:
            state = self.get(job_id).state
            return self._update(job_id, uploaded=True, sha256=sha256, state="queued" if state == "uploading" else state)

    def cancel(self, job_id: str) -> Record:
        with self._changed:
            if self.get(job_id).state != "succeeded":
                self._update(job_id, state="cancelled", ended_at=time.time())
                self._interrupt(job_id)
            return self.get(job_id)

    def resume(self, job_id: str) -> Record:
        with self._changed:
            if (record := self.get(job_id)).state not in ("failed", "cancelled"):
                return record
            return self._update(job_id, state="queued" if record.uploaded else "uploading", error="")

    def delete(self, job_id: str) -> None:
        """Writes nothing, so that it can make room on a full disk."""
        with self._changed:
            while True:  # Another caller may resume it while this one waits.
                self._records[job_id] = msgspec.structs.replace(self.get(job_id), state="cancelled")
                if self._current != job_id:
                    break
                self._interrupt(job_id)
            self.store.delete(job_id)
            del self._records[job_id]
            self._seconds_run.pop(job_id, None)

    def start(self, engine: "Engine", on_failure: Callable[[EngineError], object]) -> None:
        self._thread = threading.Thread(target=self._work, args=(engine, on_failure), name="jaxserve-jobs", daemon=True)
        self._thread.start()

    def close(self) -> Future[None]:
        """Stops the running job, which the next start resumes. The future ends once its rows are on disk."""
        with self._changed:
            self._closing = True
            self._stop.set()
            self._changed.notify_all()
        if self._thread is None:
            self._closed.set_result(None)
        return self._closed

    def _create(self, **fields: Any) -> Record:
        now = max(time.time(), records[-1].created_at + 1e-6 if (records := self.all()) else 0)
        self.store.create(record := Record(job_id=f"job_{uuid.uuid4().hex}", created_at=now, **fields))
        self._records[record.job_id] = record
        self._changed.notify_all()
        return record

    def _interrupt(self, job_id: str) -> None:
        if self._current == job_id:
            (stop := self._stop).set()
            self._changed.wait_for(lambda: self._current is None or self._stop is not stop)

    def _update(self, job_id: str, **changes: Any) -> Record:
        """What a client has been told is on disk."""
        with self._changed:
            if (record := msgspec.structs.replace(self.get(job_id), **changes)) != self._records[job_id]:
                self.store.save(record)
                self._records[job_id] = record
                self._changed.notify_all()
            return record

    def _note(self, job_id: str, **changes: Any) -> None:
        """For what the next start works out again, and so may stay in memory while the disk is full."""
        with self._changed, contextlib.suppress(OSError):
            self._records[job_id] = msgspec.structs.replace(self.get(job_id), **changes)
            self.store.save(self._records[job_id])

    def _work(self, engine: "Engine", on_failure: Callable[[EngineError], object]) -> None:
        try:
            while job_id := self._next():
                self._run(engine, job_id)
        except EngineError as error:
            on_failure(error)
        finally:
            self._closed.set_result(None)

    def _next(self) -> str | None:
        with self._changed:
            while not self._closing:
                if job_id := self._least_run():
                    self._current, self._stop = job_id, threading.Event()
                    self._note(job_id, state="running")
                    return job_id
                self._changed.wait()
        return None

    def _least_run(self) -> str | None:
        """Of the queued jobs. Among those that have not run, it is the oldest."""
        queued = (record.job_id for record in self.all() if record.state == "queued")
        return min(queued, key=lambda job_id: self._seconds_run.get(job_id, 0), default=None)

    def _run(self, engine: "Engine", job_id: str) -> None:
        started, before, turn_over = time.monotonic(), self._seconds_run[job_id], threading.Event()
        reading: list[float] = []

        def report(summary: Summary) -> None:
            """A job gives way to one that has had under half of its time, so two long ones seldom change places."""
            counts = {"total_rows": summary.total, "finished_rows": summary.done, "failed_rows": summary.failed}
            self._update(job_id, output_bytes=summary.synced_bytes, truncated_rows=summary.cut, **counts)
            reading[:] = reading or [time.monotonic() - started]  # Each turn starts by reading its files again.
            self._seconds_run[job_id] = before + (turn := time.monotonic() - started)
            other = self._least_run() if turn > TURN_SECONDS + 4 * reading[0] else None
            if other is not None and 2 * self._seconds_run.get(other, 0) < before + turn:
                turn_over.set()

        outcome: dict[str, Any] = {"state": "queued"}
        files, batch = (self.store.input(job_id), self.store.output(job_id)), self.get(job_id).batch
        options: dict[str, Any] = {"local": False, "priority": _PRIORITY, "only_url": batch and batch.endpoint}
        try:
            if run_job(engine, *files, **options, stop=self._stop, wind_down=turn_over, on_progress=report).finished:
                outcome = {"state": "succeeded", "ended_at": time.time()}
        except EngineError:
            raise
        except Exception as error:
            logger.error("%s failed: %s", job_id, error, exc_info=not isinstance(error, JaxserveError | OSError))
            message = str(error).replace(f"{files[0].parent}/", "").encode(errors="replace").decode()
            outcome = {"state": "failed", "error": message[:_MAX_ERROR_CHARS] or type(error).__name__}
            outcome["ended_at"] = time.time()
        finally:
            with self._changed:
                if self.get(job_id).state == "running":
                    self._note(job_id, **outcome)
                self._current = None
                self._changed.notify_all()
