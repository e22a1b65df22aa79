"""Tensors that are computed from stored ones when they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxserve.checkpoint.safetensors import StoredTensor
from jaxserve.errors import CheckpointError


@dataclass(frozen=True)
class Derived:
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


type Tensor = StoredTensor | Derived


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
