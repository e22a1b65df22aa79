"""Reading the Orbax folders that `jaxserve.convert` writes. docs/convert.md describes the format.

Orbax restores whole arrays. TensorStore, in which it keeps them, reads any block, and imports much faster.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from jaxserve.checkpoint.io.file_names import MANIFEST, ORBAX_FOLDER
from jaxserve.checkpoint.io.source import Source, is_inside
from jaxserve.checkpoint.io.stored import DTYPES, StoredTensor, damaged
from jaxserve.errors import CheckpointError

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class OrbaxTensor(StoredTensor):
    """`offset` counts bytes in `store` as if that were flat, so that views are made as they are of a file."""

    name: str
    store: Any

    def _read(self, target: np.ndarray, first: int, strides: list[int]) -> None:
        if not target.size:
            return
        size, width = self.dtype.itemsize, (1, *self.store.shape)[-1]
        row, column = divmod(self.offset // size + first, width)
        # With the array seen as a matrix of its last axis, each axis of the target steps over rows or along one.
        steps = [(stride // width, 0) if stride % width == 0 else (0, stride) for stride in strides]
        down, along = (
            sum((count - 1) * step[axis] for count, step in zip(target.shape, steps, strict=True)) for axis in (0, 1)
        )
        rows = range(row, row + down + (column + along) // width + 1)
        columns = range(column, column + along + 1) if column + along < width else range(width)
        block = self._rectangle(rows, columns)
        target[...] = np.ndarray(
            target.shape,
            self.dtype,
            block.reshape(-1).view(np.uint8),
            (column - columns.start) * size,
            [(over * len(columns) + within) * size for over, within in steps],
        )

    def _rectangle(self, rows: range, columns: range) -> np.ndarray:
        leading = self.store.shape[:-1]
        index: tuple[Any, ...] = (slice(rows.start, rows.stop), slice(columns.start, columns.stop))
        if len(leading) > 1:
            index = (*np.unravel_index(np.arange(rows.start, rows.stop), leading), index[1])
        try:
            return self.store[index[len(index) - self.store.rank :]].read().result()
        except ValueError as error:
            raise damaged(self.path, f"{self.name} cannot be read ({reason(error)})") from None


def open_orbax(source: Source) -> dict[str, StoredTensor]:
    """Fetches the files and checks their sizes. A chunk's checksum is checked when it is read."""
    dtypes, sizes = _read_manifest(source)
    for path, size in zip(source.fetch(sizes), sizes.values(), strict=True):
        if (found := path.stat().st_size) != size:
            raise damaged(path, f"it has {found:,} bytes, but {MANIFEST} lists {size:,}")
    folder = source.folder / ORBAX_FOLDER
    context = ts.Context({"cache_pool#index": {"total_bytes_limit": 256 << 20}})
    opening = {name: ts.open(_spec(folder, name), read=True, context=context) for name in dtypes}
    tensors: dict[str, StoredTensor] = {}
    for name, dtype in dtypes.items():
        try:
            store = opening[name].result()
        except ValueError as error:
            raise damaged(folder, f"{name} cannot be opened ({reason(error)})") from None
        if store.dtype.numpy_dtype != stored_dtype(dtype):
            raise damaged(folder, f"{name} is stored as {store.dtype.name}, but {MANIFEST} lists {dtype}")
        tensors[name] = OrbaxTensor(folder, 0, dtype, tuple(store.shape), name=name, store=store)
    return tensors


def _read_manifest(source: Source) -> tuple[dict[str, np.dtype], dict[str, int]]:
    path, manifest = source.folder / MANIFEST, source.read_json(MANIFEST)
    if type(version := manifest.get("format_version")) is not int or version < 1:
        raise damaged(path, f"its format_version is {version!r}, not a positive integer")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{source.name} has format version {version}, but this jaxserve reads up to {FORMAT_VERSION}. "
            "Upgrade jaxserve, or convert the original checkpoint again."
        )
    known = {dtype.name: dtype for dtype in DTYPES.values()}
    tensors, sizes = manifest.get("tensors"), manifest.get("files")
    if not isinstance(tensors, dict) or not all(isinstance(kind, str) and kind in known for kind in tensors.values()):
        raise damaged(path, "its tensors must map names to dtypes")
    if not isinstance(sizes, dict) or not all(is_inside(file) and type(size) is int for file, size in sizes.items()):
        raise damaged(path, "its files must map files of the checkpoint to their sizes")
    return {name: known[kind] for name, kind in tensors.items()}, sizes


def _spec(folder: Path, name: str) -> dict[str, Any]:
    files = {"driver": "file", "path": f"{folder.resolve()}/"}
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "ocdbt", "base": files, "path": f"{name}/", "cache_pool": "cache_pool#index"},
        "fill_missing_data_reads": False,  # A lost chunk would otherwise read as zeros.
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
    }


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The rarer 8-bit floats are stored as their bits, since TensorStore's support for them varies by release."""
    return np.dtype(np.uint8) if dtype.name.endswith(("fnuz", "fnu")) else dtype


def reason(error: Exception) -> str:
    """TensorStore's message, without the specs and source lines that it appends."""
    return str(error).partition(" [")[0]
