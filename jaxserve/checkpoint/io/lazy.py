"""Tensors that are computed from stored ones only when they are read."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.errors import CheckpointError

_VALUES_AT_ONCE = 4 << 20


@dataclass(frozen=True)
class LazyTensor:
    path: Path
    """Of the file that it comes from, for messages."""
    dtype: np.dtype
    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]

    def reads(
        self, target: np.ndarray, shape: tuple[int, ...], starts: tuple[int, ...]
    ) -> Iterator[Callable[[], None]]:
        """As `StoredTensor.reads`."""
        block = tuple(slice(start, start + size) for start, size in zip(starts, target.shape, strict=True))
        yield lambda: np.copyto(target, self.compute().reshape(shape)[block], "unsafe")


@dataclass(frozen=True)
class LazyRows(LazyTensor):
    """A matrix of which any rows can be computed alone. A device then computes only its own, a few at a time."""

    rows: Callable[[int, int], np.ndarray]

    @classmethod
    def of(cls, path: Path, dtype: DTypeLike, shape: tuple[int, int], rows: Callable[[int, int], np.ndarray]) -> Self:
        return cls(path, np.dtype(dtype), shape, lambda: rows(0, shape[0]), rows)

    def reads(
        self, target: np.ndarray, shape: tuple[int, ...], starts: tuple[int, ...]
    ) -> Iterator[Callable[[], None]]:
        while len(shape) > 1 and shape[0] == 1:
            target, shape, starts = target[0], shape[1:], starts[1:]
        each, rest = divmod(math.prod(shape[1:]), self.shape[1])
        if rest:
            yield from super().reads(target, shape, starts)
            return
        block = (slice(start, start + size) for start, size in zip(starts[1:], target.shape[1:], strict=True))
        index, step = (slice(None), *block), max(_VALUES_AT_ONCE // math.prod(shape[1:]), 1)

        def read(part: np.ndarray, first: int) -> None:
            np.copyto(
                part, self.rows(first * each, (first + len(part)) * each).reshape(-1, *shape[1:])[index], "unsafe"
            )

        for at in range(0, len(target), step):
            yield functools.partial(read, target[at : at + step], starts[0] + at)


type Tensor = StoredTensor | LazyTensor


def read_whole(tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape or (1,), tensor.dtype)
    for read in tensor.reads(array, array.shape, (0,) * array.ndim):
        read()
    return array.reshape(tensor.shape)


def read_scales(name: str, tensor: Tensor) -> np.ndarray:
    stored = read_whole(tensor)
    if stored.dtype.name in ("uint8", "float8_e8m0fnu"):  # UE8M0: the exponent alone.
        stored = np.where(stored.view(np.uint8) == 255, np.nan, 2.0 ** (stored.view(np.uint8).astype(int) - 127))
    if stored.dtype.kind in "iub" or not np.isfinite(scales := stored.astype(np.float32)).all():
        raise CheckpointError(f"{name} in {tensor.path} does not hold finite floats. Download or quantize it again.")
    return scales
