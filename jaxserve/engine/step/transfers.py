"""Moves blocks of cached pages between the devices and pinned host memory, while steps run.

A block is first gathered into arrays of its own, so its pages are free at once. Each direction then has a thread, since
a transfer holds up whoever asks for it, and the link carries both at the same time.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxserve.engine.scheduling.host_cache import Copy
from jaxserve.engine.step.programs import offload
from jaxserve.engine.step.programs.state import Shapes

_MOST_LEAVING, _MOST_ARRIVING = 12, 3
"""Blocks on their way, which take the device's memory. A step of a long prompt evicts several."""


class Transfers:
    def __init__(self, shapes: Shapes) -> None:
        self._types = functools.cache(functools.partial(offload.block_types, shapes))
        self._outward, self._inward = (ThreadPoolExecutor(1, "jaxserve-copy") for _ in range(2))
        self._leaving = deque[Future[Any]]()

    def make(self, copies: Sequence[Copy], queue: Callable[..., Any]) -> None:
        """Once this returns, a step may be queued. `queue` runs a program on the device state."""
        leaving, arriving = deque(copy for copy in copies if not copy.restores), deque[tuple[Copy, Future[Any]]]()
        unsaved = {(block.pool, page) for block, pages, _ in leaving for page in pages}

        def scatter(copy: Copy, arrays: Future[Any]) -> None:
            queue(offload.SCATTER_PAGES, copy.block.pool, self._padded(copy), arrays.result())

        for copy in (copy for copy in copies if copy.restores):
            block = copy.block
            while block.arrays is None or any((block.pool, page) in unsaved for page in copy.pages):
                self._send(first := leaving.popleft(), queue)
                unsaved -= {(first.block.pool, page) for page in first.pages}
            places = [like.sharding for like in self._types(block.pool)]
            arriving.append((copy, self._inward.submit(_brought_back, block.arrays, places)))
            if len(arriving) >= _MOST_ARRIVING:
                scatter(*arriving.popleft())
        for copy in leaving:
            self._send(copy, queue)
        for pair in arriving:
            scatter(*pair)

    def close(self) -> None:
        for thread in (self._outward, self._inward):
            thread.shutdown()
        self._leaving.clear()

    def _send(self, copy: Copy, queue: Callable[..., Any]) -> None:
        while self._leaving and (self._leaving[0].done() or len(self._leaving) >= _MOST_LEAVING):
            self._leaving.popleft().result()
        places = [like.sharding.with_memory_kind("pinned_host") for like in self._types(copy.block.pool)]
        gathered = queue(offload.GATHER_PAGES, copy.block.pool, self._padded(copy))
        copy.block.arrays = self._outward.submit(_moved, gathered, places)
        self._leaving.append(copy.block.arrays)

    def _padded(self, copy: Copy) -> np.ndarray:
        size = self._types(copy.block.pool)[0].shape[1]
        return np.pad(np.array(copy.pages, np.int32), (0, size - len(copy.pages)))


def _moved(arrays: list[jax.Array], places: list[Any]) -> list[jax.Array]:
    return jax.block_until_ready(jax.device_put(arrays, places))


def _brought_back(arrays: Future[list[jax.Array]], places: list[Any]) -> list[jax.Array]:
    return _moved(arrays.result(), places)
