"""The device memory that steps pass on to each other, so that a steady decode step takes none that is new."""

import weakref
from collections import defaultdict, deque
from typing import Any

import jax
import numpy as np

from jaxserve.engine.step.programs.program import Recycled
from jaxserve.engine.step.programs.state import Shapes


class BufferPool:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._one_host = shapes, shapes.by_group.is_fully_addressable
        self._results: defaultdict[tuple[Recycled, int], deque[Any]] = defaultdict(deque)
        self._uploads: dict[str, tuple[np.ndarray, jax.Array | None]] = {}
        self._copies: dict[int, jax.Array] = {}

    def take(self, kind: Recycled, size: int) -> Any:
        """Memory for a result: the oldest that the host is done with, or else new."""
        earlier = self._results[kind, size]
        return earlier.popleft() if len(earlier) > kind.unread else zeros_from_host(kind.types(self._shapes, size))

    def give(self, kind: Recycled, size: int, result: Any) -> None:
        self._results[kind, size].append(kind.kept(result))

    def withhold(self, kind: Recycled, size: int) -> None:
        """Keeps the latest result from being written over."""
        if earlier := self._results[kind, size]:
            earlier.pop()

    def upload(self, array: np.ndarray, sharding: jax.sharding.Sharding | None = None) -> Any:
        """A program uploads a NumPy argument itself, and faster, unless other hosts hold a part of it."""
        if self._one_host:
            return array
        return jax.make_array_from_callback(array.shape, sharding or self._shapes.by_group, array.__getitem__)

    def upload_once(self, name: str, array: np.ndarray) -> Any:
        """A decode step's upload is the same as the last until a request ends or takes a page, so it is kept."""
        last, held = self._uploads.get(name, (np.zeros(0), None))
        if not np.array_equal(array, last):
            self._uploads[name] = array, None
            return self.upload(array)
        if held is None:
            held = jax.make_array_from_callback(array.shape, self._shapes.by_group, array.__getitem__)
            self._uploads[name] = array, held
        return held

    def brought_here(self, arrays: Any) -> Any:
        """With copies of those that lie on another replica's devices. A copy lasts as long as its original."""

        def here(array: Any) -> Any:
            if not isinstance(array, jax.Array) or array.sharding.device_set == self._shapes.everywhere.device_set:
                return array
            if id(array) not in self._copies:
                sharding: Any = array.sharding
                self._copies[id(array)] = jax.device_put(array, self._shapes.everywhere.update(spec=sharding.spec))
                weakref.finalize(array, self._copies.pop, id(array), None)
            return self._copies[id(array)]

        return jax.tree.map(here, arrays)

    def clear(self) -> None:
        """A step makes what it lacks."""
        self._results.clear()
        self._uploads.clear()
        self._copies.clear()


def zeros_from_host(types: Any) -> Any:
    """Making them on the device would be a compilation."""

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        shape = like.sharding.shard_shape(like.shape)
        shards = [jax.device_put(np.zeros(shape, like.dtype), device) for device in like.sharding.addressable_devices]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    return jax.tree.map(zeros, types)
