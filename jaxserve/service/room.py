"""Bounds the requests that a server holds."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

STALL_SECONDS = 2.0
"""How long a client may leave its response unread while others find no room."""
_BLOCKED_SECONDS = 0.05


class Room:
    """Counts what tasks hold. Whoever finds any room may take any amount, so nothing is too big to ever get in."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._freed = asyncio.Event()
        self._sending: dict[asyncio.Task[Any], float] = {}
        """Since when each has been, oldest first."""

    def hold(self, task: asyncio.Task[Any], amount: int) -> None:
        self.used += amount
        task.add_done_callback(functools.partial(self._release, amount))

    @contextlib.contextmanager
    def sending(self, task: asyncio.Task[Any]) -> Iterator[None]:
        """Around a write to a client. Cancelling `task` must free what its call holds."""
        self._sending[task] = time.monotonic()
        try:
            yield
        finally:
            self._sending.pop(task, None)

    async def has_room(self) -> bool:
        """If there is none, it first ends the calls of clients that have stopped reading."""
        while self.used >= self.size and self._sending:
            task, since = next(iter(self._sending.items()))
            if (blocked := time.monotonic() - since) < _BLOCKED_SECONDS:
                break
            if blocked < STALL_SECONDS:
                await self._until_freed(STALL_SECONDS - blocked)
            else:
                del self._sending[task]
                task.cancel()
                await asyncio.wait([task])
        return self.used < self.size

    async def wait(self) -> None:
        while not await self.has_room():
            await self._until_freed(STALL_SECONDS)

    async def _until_freed(self, seconds: float) -> None:
        self._freed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._freed.wait(), seconds)

    def _release(self, amount: int, _: object) -> None:
        self.used -= amount
        self._freed.set()


def this_call() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
