"""Moves blocks of cached pages between the devices and pinned host memory, while steps run.

A block is first gathered into arrays of its own, so its pages are free at once. A transfer starts only after all that
the device had queued when it was asked for, so each is asked for before the step, and as early as it can be.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.scheduling.host_cache import Copy
from jaxserve.engine.step.programs import offload
from jaxserve.engine.step.programs.state import Shapes
from jaxserve.errors import InvalidArgumentError, gigabytes

_MOST_LEAVING, _MOST_ARRIVING = 12, 4
"""Blocks on their way, which take the device's memory. A step of a long prompt evicts several."""


class Transfers:
    def __init__(self, shapes: Shapes) -> None:
        self._types = functools.cache(functools.partial(offload.block_types, shapes))
        self._leaving = deque[Any]()

    def reserve(self, room: float) -> None:
        """Has JAX pin so many bytes, which it then keeps. Pinning takes seconds, and stops the device meanwhile."""
        block = [jnp.zeros(like.shape, like.dtype, device=like.sharding) for like in self._types(0)]
        count = int(room // sum(array.nbytes for array in block)) + 2 * _MOST_LEAVING
        try:
            jax.block_until_ready([self._to_host(0, block) for _ in range(count)])
        except jax.errors.JaxRuntimeError as error:
            raise InvalidArgumentError(
                f"hicache_size needs {gigabytes(room)} of pinned memory, which JAX cannot get ({error}). Lower it, or "
                "raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB from its default of 64."
            ) from None

    def make(self, copies: Sequence[Copy], queue: Callable[..., Any]) -> None:
        """Both directions are busy at once. `queue` runs a program on the device state."""
        leaving, arriving = deque(copy for copy in copies if not copy.restores), deque[tuple[Copy, Any]]()
        unsaved = {(block.pool, page) for block, pages, _ in leaving for page in pages}

        def scatter(copy: Copy, arrays: Any) -> None:
            queue(offload.SCATTER_PAGES, copy.block.pool, self._padded(copy), arrays)

        for copy in (copy for copy in copies if copy.restores):
            block = copy.block
            while block.arrays is None or any((block.pool, page) in unsaved for page in copy.pages):
                self._send(first := leaving.popleft(), queue)
                unsaved -= {(first.block.pool, page) for page in first.pages}
            arriving.append((copy, jax.device_put(block.arrays, [like.sharding for like in self._types(block.pool)])))
            if len(arriving) >= _MOST_ARRIVING:
                copy, arrays = arriving.popleft()
                scatter(copy, jax.block_until_ready(arrays))
        for copy in leaving:
            self._send(copy, queue)
        for pair in arriving:
            scatter(*pair)

    def clear(self) -> None:
        self._leaving.clear()

    def _send(self, copy: Copy, queue: Callable[..., Any]) -> None:
        if len(self._leaving) >= _MOST_LEAVING:
            jax.block_until_ready(self._leaving.popleft())
        pool = copy.block.pool
        copy.block.arrays = self._to_host(pool, queue(offload.GATHER_PAGES, pool, self._padded(copy)))
        self._leaving.append(copy.block.arrays)

    def _to_host(self, pool: int, arrays: Any) -> Any:
        return jax.device_put(arrays, [like.sharding.with_memory_kind("pinned_host") for like in self._types(pool)])

    def _padded(self, copy: Copy) -> np.ndarray:
        size = self._types(copy.block.pool)[0].shape[1]
        return np.pad(np.array(copy.pages, np.int32), (0, size - len(copy.pages)))
