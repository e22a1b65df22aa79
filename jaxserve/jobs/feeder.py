"""Keeps the engine full of rows, and turns what comes back into lines of output."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxserve.engine.image_files import open_image
from jaxserve.engine.worker import INTERRUPTIONS, NOT_FINITE_LOGITS
from jaxserve.errors import EngineError, InvalidArgumentError, QueueFullError
from jaxserve.jobs.bodies import Translator, Work
from jaxserve.jobs.limits import RowLimits
from jaxserve.jobs.output import error_line, result_line
from jaxserve.jobs.rows import Row

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

logger = logging.getLogger(__name__)

type Group = list[tuple[Row, Work]]
"""Rows that share one call of the engine."""

_ROW_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What the content of a row can cause. Anything else is a failure of the engine, and leaves the row unwritten."""
_HELD_BYTES = 256 << 20
_ROWS_AT_ONCE = 4096
_QUEUE_RETRY_SECONDS = 0.05


class Feeder:
    """Lives on one event loop."""

    def __init__(self, engine: "Engine", rows: Iterator[Row], limits: RowLimits, local: bool, priority: int) -> None:
        info = engine.get_server_info()
        self._engine, self._rows, self._local, self._priority = engine, rows, local, priority
        self._translator = Translator(info, engine.tokenizer, limits, local)
        self._step, self._max_queued = info["max_running_requests"], info["max_queued_requests"]
        self._decodes = "pages_total" in info
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests = self._bytes = 0
        self._exhausted = False
        self._news = asyncio.Event()
        self._failure: BaseException | None = None
        self._lines: list[bytes] = []

    @property
    def busy(self) -> bool:
        return bool(self._tasks or self._failure) or not self._exhausted

    async def advance(self, timeout: float) -> None:
        """Starts rows while there is room, then waits until one ends."""
        if self._failure is not None:
            raise self._failure
        self._fill()
        if self._lines or not self.busy:
            self._news.set()
        timer = asyncio.get_running_loop().call_later(timeout, self._news.set)
        await asyncio.sleep(0)
        await self._news.wait()
        self._news.clear()
        timer.cancel()

    def take_lines(self) -> list[bytes]:
        lines, self._lines = self._lines, []
        return lines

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
            if (row := next(self._rows, None)) is None:
                self._exhausted = True
                break
            if (work := self._translate(row)) is None:
                continue
            self._requests += work.requests
            self._bytes += row.size
            if work.method not in ("encode", "rerank"):
                self._start([(row, work)])
                continue
            # An encoder shares no step between two calls.
            kind = repr([work.method, *(name if _is_input(name) else (name, v) for name, v in work.arguments.items())])
            group, count = groups.pop(kind, ([], 0))
            group.append((row, work))
            if count + work.requests < self._step:
                groups[kind] = group, count + work.requests
            else:
                self._start(group)
        for group, _ in groups.values():
            self._start(group)

    def _translate(self, row: Row) -> Work | None:
        if row.problem is not None:
            self._lines.append(error_line(row, row.problem))
            return None
        try:
            return self._translator.work(row)
        except _ROW_FAULTS as error:
            self._refuse(row, error)
            return None

    def _start(self, group: Group) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self._requests -= sum(work.requests for _, work in group)
            self._bytes -= sum(row.size for row, _ in group)
            if not task.cancelled():
                error = task.exception()
                self._failure = self._failure or error
            self._news.set()

        self._tasks.add(task := asyncio.create_task(self._run(group)))
        task.add_done_callback(ended)

    async def _run(self, group: Group) -> None:
        try:
            results = await self._call([work for _, work in group])
        except _ROW_FAULTS as error:
            if len(group) == 1:
                self._refuse(group[0][0], error)
            else:  # The engine refuses a list whole, so halve it until the bad rows stand alone.
                await self._run(group[: len(group) // 2])
                await self._run(group[len(group) // 2 :])
            return
        except EngineError as error:
            # A score has no `abort` to return.
            if group[0][1].method != "score" or NOT_FINITE_LOGITS not in str(error):
                raise
            self._lines.append(error_line(group[0][0], str(error), 500))
            return
        rest = iter(results)
        for row, work in group:
            self._finish(row, work, list(itertools.islice(rest, work.requests)))

    async def _call(self, works: list[Work]) -> list[Any]:
        method, arguments = works[0].method, dict(works[0].arguments)
        if method in ("encode", "rerank"):
            for name in filter(_is_input, arguments):
                arguments[name] = [item for work in works for item in work.arguments[name]]
        if self._priority and self._decodes:  # An encoder has no queue.
            arguments["priority"] = self._priority
        if not self._local and (sources := arguments.get("image_data")):
            arguments["image_data"] = await asyncio.to_thread(lambda: [open_image(s, local=False) for s in sources])
        while True:
            try:
                results = await getattr(self._engine, f"async_{method}")(**arguments)
                return results if isinstance(results, list) else [results]
            except QueueFullError:
                await asyncio.sleep(_QUEUE_RETRY_SECONDS)

    def _finish(self, row: Row, work: Work, results: list[Any]) -> None:
        for result in results:
            if isinstance(result, dict) and (reason := result["meta_info"]["finish_reason"])["type"] == "abort":
                if reason["message"] in INTERRUPTIONS:
                    raise EngineError(f"{reason['message']} Run the job again to resume.")
                self._lines.append(error_line(row, reason["message"], 500))
                return
        try:
            self._lines.append(result_line(row, work.reply(results) | work.labels))
        except _ROW_FAULTS as error:
            self._refuse(row, error)

    def _refuse(self, row: Row, error: Exception) -> None:
        if isinstance(error, InvalidArgumentError):
            self._lines.append(error_line(row, str(error)))
        elif isinstance(error, RecursionError | UnicodeError):
            fault = "is nested too deeply" if isinstance(error, RecursionError) else "has a lone surrogate"
            self._lines.append(error_line(row, f"The body {fault}. Correct it."))
        else:
            logger.debug("Line %d failed.", row.line, exc_info=error)
            self._lines.append(error_line(row, f"The row could not be run: {type(error).__name__}: {error}", 500))


def _is_input(name: str) -> bool:
    return name in ("prompt", "input_ids")
