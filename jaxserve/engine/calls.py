"""Where the worker's thread meets a caller's: the progress of one call's requests, and ways to wait for it."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from jaxserve.engine.request import Progress, Request
from jaxserve.errors import EngineError
from jaxserve.progress import progress_bar

type Result = dict[str, Any]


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

    def take(self, waker: Callable[[], object]) -> list[tuple[int, Progress]] | None:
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


class Call:
    """The requests of one `generate` or `chat`. Interrupting, cancelling or dropping it aborts those still running."""

    def __init__(self, requests: list[Request], *, single: bool, streams: bool, owner: object) -> None:
        self.requests, self.streams = requests, streams
        self.mailbox = Mailbox(len(requests), eager=streams)
        self._single = single
        self._owner = owner  # A stream keeps its engine alive.
        self._abort: Callable[[], object] = lambda: None
        for index, request in enumerate(requests):
            request.publish = functools.partial(self.mailbox.put, index)

    def on_drop(self, abort: Callable[[list[Request]], None]) -> None:
        self._abort = weakref.finalize(self, abort, self.requests)

    def close(self) -> None:
        self._abort()

    def wait(self) -> list[tuple[int, Progress]]:
        bar = None if self._single or self.streams else progress_bar(len(self.requests), "Generating", unit=" requests")
        try:
            while (news := self.mailbox.take((ready := threading.Event()).set)) is None:
                while not ready.wait(0.25):  # A timed wait can be interrupted in a notebook, on every platform.
                    if bar is not None:
                        bar.update(len(self.requests) - self.mailbox.unfinished - bar.n)
        except BaseException:
            self.close()
            raise
        finally:
            if bar is not None:
                bar.close()
        return news

    async def async_wait(self) -> list[tuple[int, Progress]]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        try:
            while (news := self.mailbox.take(functools.partial(loop.call_soon_threadsafe, ready.set))) is None:
                await ready.wait()
                ready.clear()
        except BaseException:
            self.close()
            raise
        return news

    def results(self, news: list[tuple[int, Progress]]) -> Result | list[Result]:
        results = [self.requests[index].result(progress) for index, progress in news]
        return results[0] if self._single else results

    def chunk(self, index: int, progress: Progress) -> Result:
        result = self.requests[index].result(progress)
        if not self._single:
            result["index"] = index
        return result


class Stream:
    """Cumulative results, for `for` and `async for`. With several requests, `index` says whose each one is."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._unread: list[tuple[int, Progress]] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        self._unread = self._unread or self._call.wait()[::-1]
        if not self._unread:
            raise StopIteration
        return self._call.chunk(*self._unread.pop())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        self._unread = self._unread or (await self._call.async_wait())[::-1]
        if not self._unread:
            raise StopAsyncIteration
        return self._call.chunk(*self._unread.pop())

    def close(self) -> None:
        """Aborts the requests that are still running. Their last chunks can still be read."""
        self._call.close()

    async def aclose(self) -> None:
        self.close()
