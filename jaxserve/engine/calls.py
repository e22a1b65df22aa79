"""Where the worker's thread meets a caller's: the progress of one call's requests, and ways to wait for it."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Self

from jaxserve.api.results import GenerateResult
from jaxserve.engine.requests.collector import Collector, Progress
from jaxserve.engine.requests.reader import Reader
from jaxserve.errors import EngineError
from jaxserve.progress import progress_bar

type News = list[tuple[int, Progress]]
"""Each request that has moved on, by its place in the call."""


class Mailbox:
    """Holds only the latest progress of each request, so a stream that nobody reads does not grow."""

    def __init__(self, count: int, eager: bool) -> None:
        self._lock = threading.Lock()
        self._latest: dict[int, Progress] = {}
        self.unfinished = count
        self._eager = eager
        """Wake the reader for each chunk, and not only at the end."""
        self._error: EngineError | None = None
        self._wakers: list[Callable[[], object]] = []

    def put(self, index: int, progress: Progress) -> None:
        with self._lock:
            self._latest[index] = progress
            self.unfinished -= progress.finish_reason is not None
            if self._eager or not self.unfinished:
                self._wake()

    def fail(self, error: EngineError) -> None:
        with self._lock:
            self._error = error
            self._wake()

    def take(self, waker: Callable[[], object]) -> News | None:
        """The news, which is empty once all is read.

        None if there is none yet; `waker` is then called when there is.
        """
        with self._lock:
            if not self.unfinished or (self._eager and self._latest):
                news, self._latest = sorted(self._latest.items()), {}
                return news
            if self._error is not None:
                raise EngineError(*self._error.args) from self._error.__cause__
            self._wakers.append(waker)
            return None

    def _wake(self) -> None:
        while self._wakers:
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                self._wakers.pop()()


class _Wakeups:
    """Wakes an event loop once for all the streams that a step has moved on, since each waking is a system call."""

    def __init__(self) -> None:
        self._lock, self._events = threading.Lock(), list[asyncio.Event]()

    def add(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        with self._lock:
            if not self._events:
                loop.call_soon_threadsafe(self._set)
            self._events.append(event)

    def _set(self) -> None:
        with self._lock:
            events, self._events = self._events, []
        for event in events:
            event.set()


_wakeups: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakeups]" = weakref.WeakKeyDictionary()


class Call:
    """The requests of one `generate` or `chat`. Interrupting, cancelling or dropping it aborts those still running."""

    def __init__(self, collectors: list[Collector], *, single: bool, streams: bool) -> None:
        self.collectors, self.streams = collectors, streams
        self.readers = list(map(Reader, collectors))
        self.mailbox = Mailbox(len(collectors), eager=streams)
        self._single = single
        self._abort: Callable[[], object] = lambda: None

    def belong_to(self, engine: object, abort: Callable[[list[Collector]], None]) -> None:
        self._engine = engine  # A stream keeps its engine alive.
        self._abort = weakref.finalize(self, abort, self.collectors)

    def close(self) -> None:
        self._abort()

    def wait(self) -> News:
        count = len(self.collectors)
        bar = None if self._single or self.streams else progress_bar(count, "Generating", unit=" requests")
        try:
            while (news := self.mailbox.take((ready := threading.Event()).set)) is None:
                while not ready.wait(0.25):  # A timed wait can be interrupted in a notebook, on every platform.
                    if bar is not None:
                        bar.update(count - self.mailbox.unfinished - bar.n)
        except BaseException:
            self.close()
            raise
        finally:
            if bar is not None:
                bar.close()
        return news

    async def async_wait(self) -> News:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        wake = functools.partial(_wakeups.setdefault(loop, _Wakeups()).add, loop, ready)
        try:
            while (news := self.mailbox.take(wake)) is None:
                await ready.wait()
                ready.clear()
        except BaseException:
            self.close()
            raise
        return news

    def results(self, news: News) -> GenerateResult | list[GenerateResult]:
        results = [self.readers[index].so_far(progress) for index, progress in news]
        return results[0] if self._single else results

    def chunk(self, index: int, progress: Progress, *, only_new: bool) -> GenerateResult:
        reader = self.readers[index]
        result = reader.new(progress) if only_new else reader.so_far(progress)
        if not self._single:
            result["index"] = index
        return result


class Stream:
    """Cumulative results, for `for` and `async for`. With several requests, `index` says whose each one is."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._unread: News = []
        self._only_new = False

    @property
    def caught_up(self) -> bool:
        """Whether the next chunk has to come from the engine."""
        return not self._unread

    @property
    def ended(self) -> bool:
        """Whether every request has, even if its last chunk is unread."""
        return not self._call.mailbox.unfinished

    def deltas(self) -> Self:
        """The same stream, with only what is new in each text and list from here on. Counts stay cumulative."""
        self._only_new = True
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GenerateResult:
        self._unread = self._unread or self._call.wait()[::-1]
        if not self._unread:
            raise StopIteration
        return self._call.chunk(*self._unread.pop(), only_new=self._only_new)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GenerateResult:
        self._unread = self._unread or (await self._call.async_wait())[::-1]
        if not self._unread:
            raise StopAsyncIteration
        return self._call.chunk(*self._unread.pop(), only_new=self._only_new)

    def close(self) -> None:
        """Aborts the requests that are still running. Their last chunks can still be read."""
        self._call.close()

    async def aclose(self) -> None:
        self.close()
