"""Reading a tensor that may be larger than memory, a block of rows at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxserve.checkpoint.io.lazy import Tensor

BLOCK_BYTES = 64 << 20

type Progress = Callable[[int], object]
"""Is told of each number of bytes written."""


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
