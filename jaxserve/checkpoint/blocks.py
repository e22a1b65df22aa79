"""What a writer needs of a tensor, and how it reads one that may be larger than memory."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

BLOCK_BYTES = 64 << 20

type Progress = Callable[[int], object]
"""Is told of each number of bytes written."""


class Tensor(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def reads(
        self, target: np.ndarray, shape: tuple[int, ...], starts: tuple[int, ...]
    ) -> Iterator[Callable[[], None]]: ...


def bytes_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def blocks_of(tensor: Tensor, multiple: int = 1) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """The values in order, each block with its place. The first axis is cut, and only at multiples of `multiple`."""
    if not bytes_of(tensor):
        return
    if not tensor.shape:
        yield (), _block(tensor, (), ())
        return
    rows, *rest = tensor.shape
    step = max(1, BLOCK_BYTES // (bytes_of(tensor) // rows * multiple)) * multiple
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield (slice(start, stop),), _block(tensor, (stop - start, *rest), (start, *[0] * len(rest)))


def _block(tensor: Tensor, shape: tuple[int, ...], starts: tuple[int, ...]) -> np.ndarray:
    block = np.empty(shape, tensor.dtype)
    for read in tensor.reads(block, tensor.shape, starts):
        read()
    return block
