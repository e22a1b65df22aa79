"""Keeps the engine full of rows, and turns what comes back into lines of output."""

import asyncio
import dataclasses
import hashlib
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxserve.api.admission import EngineCall, RequestLimits, async_admit
from jaxserve.errors import (
    AbortedError,
    CheckpointError,
    EngineError,
    JaxserveError,
    QueueFullError,
)
from jaxserve.jobs.attempts import Attempts
from jaxserve.jobs.errors import JobStoppedError
from jaxserve.jobs.images import ImageFiles
from jaxserve.jobs.output import error_line, result_line
from jaxserve.jobs.rows import Row
from jaxserve.openai.errors import BODY_FAULTS, fault_of, raise_if_aborted
from jaxserve.openai.requests import Translated, Translator
from jaxserve.openai.spelling import Spelling

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

type Group = list[tuple[Row, Translated]]
"""Rows that share one call of the engine."""

_INTERRUPTIONS = ("shutdown", "memory_released")
"""Aborts that are no fault of the row."""
_SHARE_CALLS = ("encode", "rerank")
"""Rows of these methods are put together, since a call costs more than a short text does."""
_HELD_BYTES = 256 << 20
_ROWS_AT_ONCE = 4096
_QUEUE_RETRY_SECONDS = 0.05
_CAUTIOUS_SECONDS = 5.0
"""How long rows that were present at one death run alone. It is short, since most deaths are no row's fault."""
_FATAL = "The process died twice while this row was the only one running. It may need too much memory."


class Feeder:
    """Lives on one event loop."""

    def __init__(
        self,
        engine: "Engine",
        rows: Iterator[Row],
        limits: RequestLimits,
        local: bool,
        priority: int,
        attempts: Attempts,
        images: ImageFiles | None,
    ) -> None:
        info = engine.get_server_info()
        self._engine, self._rows, self._local, self._priority = engine, rows, local, priority
        spelling = None if engine.tokenizer is None else Spelling(engine.tokenizer)
        self._translator = Translator(info["served_model_name"], info.get("lora_adapters", ()), spelling, limits)
        self._caller = f"job {uuid.uuid4().hex}"
        self._limits, self._seed = limits, info["random_seed"]
        self._step, self._max_queued = info["max_running_requests"], info["max_queued_requests"]
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests = self._bytes = 0
        self._exhausted = False
        self._news = asyncio.Event()
        self._failure: BaseException | None = None
        self._lines: dict[int, bytes] = {}
        self._attempts, self._images = attempts, images
        self._next: Row | None = None
        self._alone = False
        self._cautious_until: float | None = None
        self.died = False
        """Whether it ended by a failure that one of the running rows may have caused."""

    @property
    def busy(self) -> bool:
        return bool(self._tasks or self._failure) or not self._exhausted

    async def advance(self, timeout: float) -> None:
        """Starts rows while there is room, then waits until one ends."""
        try:
            if self._failure is not None:
                raise self._failure
            self._fill()
        except Exception as error:
            self.died = not isinstance(error, JaxserveError | JobStoppedError) or bool(
                self._engine.get_server_info().get("failure")
            )
            raise
        if self._lines or not self.busy:
            self._news.set()
        timer = asyncio.get_running_loop().call_later(timeout, self._news.set)
        await asyncio.sleep(0)
        await self._news.wait()
        self._news.clear()
        timer.cancel()

    def take_lines(self) -> list[bytes]:
        lines, self._lines = self._lines, {}
        for position in lines:
            self._attempts.end(position)
        return list(lines.values())

    async def abort(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _room(self) -> int:
        """For a step's worth of requests to wait behind those that run. Half of a bounded queue is left to others."""
        room = 2 * self._step - self._requests
        if self._max_queued is not None:
            info = self._engine.get_server_info()
            waiting = max(info["queued_requests"], self._requests - info["running_requests"])
            room = min(room, max(self._max_queued // 2, 1) - waiting)
        return room if self._tasks else max(room, 1)

    def _fill(self) -> None:
        most = self._requests + self._room()
        groups: dict[str, tuple[Group, int]] = {}
        while self._requests < most and self._bytes < _HELD_BYTES and len(self._lines) < _ROWS_AT_ONCE:
            if (row := self._take_row()) is None:
                break
            if (work := self._translate(row)) is None:
                continue
            call = work.call
            self._requests += call.requests
            self._bytes += row.size
            if call.method not in _SHARE_CALLS:
                self._start([(row, work)])
                continue
            kind = repr([call.method, *(name if _is_input(name) else (name, v) for name, v in call.arguments.items())])
            group, count = groups.pop(kind, ([], 0))
            group.append((row, work))
            if count + call.requests < self._step:
                groups[kind] = group, count + call.requests
            else:
                self._start(group)
        for group, _ in groups.values():
            self._start(group)

    def _take_row(self) -> Row | None:
        """The next, unless it must wait. A row that was running when the process died runs with no other."""
        if self._alone:
            if self._requests or self._lines:
                return None
            self._alone = False
            self._cautious_until = self._cautious_until or time.monotonic() + _CAUTIOUS_SECONDS
        if (row := self._next or next(self._rows, None)) is None:
            self._exhausted = True
            return None
        cautious = self._cautious_until is None or time.monotonic() < self._cautious_until
        alone = self._attempts.deaths(row.position) >= (1 if cautious else 2)
        if alone and (self._requests or self._lines):
            self._next = row
            return None
        self._next, self._alone = None, alone
        self._attempts.begin(row.position, alone)
        return row

    def _translate(self, row: Row) -> Translated | None:
        if self._attempts.is_fatal(row.position):
            self._lines[row.position] = error_line(row, _FATAL, 500)
            return None
        if row.problem is not None:
            self._lines[row.position] = error_line(row, row.problem)
            return None
        try:
            return self._translator.translate(row.url, row.body, self._seed_of(row))
        except BODY_FAULTS as error:
            self._refuse(row, error)
            return None

    def _start(self, group: Group) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self._requests -= sum(work.call.requests for _, work in group)
            self._bytes -= sum(row.size for row, _ in group)
            if not task.cancelled():
                error = task.exception()
                self._failure = self._failure or error
            self._news.set()

        self._tasks.add(task := asyncio.create_task(self._admit_and_run(group)))
        task.add_done_callback(ended)

    async def _admit_and_run(self, group: Group) -> None:
        admitted: Group = []
        for row, work in group:
            try:
                call = await async_admit(work.call, self._limits, trusted=self._local)
                admitted.append((row, dataclasses.replace(work, call=call)))
            except BODY_FAULTS as error:
                self._refuse(row, error)
        if admitted:
            await self._run(admitted)

    async def _run(self, group: Group) -> None:
        try:
            results = await self._call([work.call for _, work in group])
        except BODY_FAULTS as error:
            if len(group) == 1:
                self._refuse(group[0][0], error)
            else:  # The engine refuses a list whole, so halve it until the bad rows stand alone.
                await self._run(group[: len(group) // 2])
                await self._run(group[len(group) // 2 :])
            return
        except AbortedError as error:
            self._aborted(group[0][0], error.code, str(error))
            return
        if self._images is not None and (sources := group[0][1].call.images):
            await asyncio.to_thread(self._images.check, sources)
        rest = iter(results)
        for row, work in group:
            self._finish(row, work, list(itertools.islice(rest, work.call.requests)))

    async def _call(self, calls: list[EngineCall]) -> list[Any]:
        method, arguments = calls[0].method, dict(calls[0].arguments)
        if method in _SHARE_CALLS:
            for name in filter(_is_input, arguments):
                arguments[name] = [item for call in calls for item in call.arguments[name]]
        if self._engine.capabilities.schedules:
            arguments |= {"priority": self._priority, "caller": self._caller}
        while True:
            try:
                results = await getattr(self._engine, f"async_{method}")(**arguments)
                return results if isinstance(results, list) else [results]
            except QueueFullError:
                await asyncio.sleep(_QUEUE_RETRY_SECONDS)

    def _finish(self, row: Row, work: Translated, results: list[Any]) -> None:
        try:
            raise_if_aborted(results)
            self._lines[row.position] = result_line(row, work.respond(results) | work.labels)
        except AbortedError as error:
            self._aborted(row, error.code, str(error))
        except BODY_FAULTS as error:
            self._refuse(row, error)

    def _aborted(self, row: Row, code: str, message: str) -> None:
        if code in _INTERRUPTIONS:
            raise EngineError(f"{message} Run the job again to resume.")
        self._lines[row.position] = error_line(row, message, 500)

    def _refuse(self, row: Row, error: Exception) -> None:
        self._lines[row.position] = error_line(row, fault_of(error), 500 if isinstance(error, CheckpointError) else 400)

    def _seed_of(self, row: Row) -> int:
        """From its id, so that a row draws the same samples whenever and wherever it runs."""
        key = json.dumps([self._seed, str(row.custom_id)]).encode()
        return int.from_bytes(hashlib.sha256(key).digest()[:8])


def _is_input(name: str) -> bool:
    return name in ("prompt", "input_ids")
