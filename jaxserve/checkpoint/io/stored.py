"""A tensor that lies in a file, of which any block can be read alone. Each format's reader returns these."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxserve.errors import CheckpointError

_READ_BYTES = 32 << 20
_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
DTYPES: dict[str, np.dtype] = {code: np.dtype(kind) for code, kind in _TYPES.items()}
"""By their codes in a safetensors header."""


class Runs(NamedTuple):
    """Values that lie in the file in runs of `length`, one beginning every `stride` values."""

    length: int
    stride: int


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    runs: Runs | None = None
    """For a tensor that is interleaved with others."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reads(
        self, target: np.ndarray, shape: tuple[int, ...], starts: tuple[int, ...]
    ) -> Iterator[Callable[[], None]]:
        """Small reads that fill `target`, of any strides and dtype, with a block of the tensor seen as `shape`."""
        if self.runs is not None:
            yield from self._reads_by_run(self.runs, target, shape, starts)
            return
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        first = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        for part in _parts(target, first, strides, _READ_BYTES // self.dtype.itemsize):
            yield functools.partial(self._read, *part, strides)

    def _reads_by_run(
        self, runs: Runs, target: np.ndarray, shape: tuple[int, ...], starts: tuple[int, ...]
    ) -> Iterator[Callable[[], None]]:
        rows, rest = divmod(runs.length, math.prod(shape[1:]))
        assert not rest, "A run must hold whole entries of the first axis."
        begin, end = starts[0], starts[0] + len(target)
        for index in range(begin // rows, -(-end // rows)):
            run = replace(self, offset=self.offset + index * runs.stride * self.dtype.itemsize, runs=None)
            low, high = max(begin, index * rows), min(end, (index + 1) * rows)
            yield from run.reads(target[low - begin : high - begin], shape, (low % rows, *starts[1:]))

    def _read(self, target: np.ndarray, first: int, strides: list[int]) -> None:
        size, span = self.dtype.itemsize, _span(target, strides)
        begin = self.offset + first * size
        try:
            if self.path.stat().st_size < begin + span * size:
                raise damaged(self.path, "it became shorter while it was read")
            if span > target.size:  # Columns. A map reads only the pages that they lie in, with no call for each row.
                mapped = np.memmap(self.path, np.uint8, "r", begin, span * size)
                target[...] = np.ndarray(target.shape, self.dtype, mapped, strides=[s * size for s in strides])
                return
            direct = target.dtype == self.dtype and target.flags.c_contiguous
            buffer = target if direct else np.empty(target.shape, self.dtype)
            with self.path.open("rb") as file:
                file.seek(begin)
                if file.readinto(buffer.reshape(-1).view(np.uint8).data) != buffer.nbytes:
                    raise damaged(self.path, "it became shorter while it was read")
        except OSError as error:
            raise damaged(self.path, str(error)) from None
        if not direct:
            target[...] = buffer


def _span(target: np.ndarray, strides: list[int]) -> int:
    """The number of stored values from a block's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(target.shape, strides, strict=True))


def _parts(target: np.ndarray, first: int, strides: list[int], limit: int) -> Iterator[tuple[np.ndarray, int]]:
    """Cuts a view into views that span at most `limit` stored values, each with the number of values before it."""
    if _span(target, strides) <= limit:
        yield target, first
        return
    axis = next(axis for axis, size in enumerate(target.shape) if size > 1)
    front, back = np.split(target, [target.shape[axis] // 2], axis)
    yield from _parts(front, first, strides, limit)
    yield from _parts(back, first + front.shape[axis] * strides[axis], strides, limit)


def is_shape(sizes: Sequence[Any]) -> bool:
    """Whether NumPy could make such an array. The file's size says nothing about the other axes of an empty one."""
    whole = len(sizes) <= 32 and all(type(size) is int and size >= 0 for size in sizes)
    return whole and math.prod(filter(None, sizes)) < 2**56


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Delete it and download or copy it again.")
