"""Reading safetensors files, single or sharded, into NumPy arrays.

The `safetensors` package is not used for this: its NumPy side has no FP8, and it either maps the whole file into
memory or reads a whole tensor for each slice.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxserve.checkpoint.source import Source, is_inside
from jaxserve.errors import CheckpointError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MANIFEST, ORBAX_FOLDER = "jaxserve.json", "orbax"
_MAX_HEADER = 100_000_000  # The format's own limit.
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
        """Small reads that fill `target`, a view of any strides and dtype, with a block of the tensor seen as
        `shape`.
        """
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


def open_tensors(source: Source) -> dict[str, StoredTensor]:
    """Fetches the weight files and checks their headers. Where there is an index, it alone says what is read."""
    if source.is_gguf:
        raise CheckpointError(
            f"{source.name} is GGUF, which loads only as the main model. Use its safetensors release."
        )
    if source.has(MANIFEST):
        from jaxserve.checkpoint.orbax import open_orbax

        return open_orbax(source)
    if not source.has(INDEX):
        if not source.has(SINGLE):
            if source.files(ORBAX_FOLDER):
                raise CheckpointError(
                    f"{source.name} has Orbax weights but no {MANIFEST}. Restore or download the whole checkpoint."
                )
            raise CheckpointError(
                f"{source.name} has neither {SINGLE} nor {INDEX}. Download the weights, save them as "
                "safetensors (transformers' save_pretrained does), or pass load_format='dummy' for random ones."
            )
        return read_header(source.fetch([SINGLE])[0])
    return read_shards(source, INDEX, read_header)


def read_shards(source: Source, index: str, read: Callable[[Path], dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    files = source.read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(map(is_inside, files.values())):
        raise damaged(source.folder / index, "its weight_map must map tensor names to files of the checkpoint")
    shards = sorted(set(files.values()))
    headers = dict(zip(shards, map(read, source.fetch(shards)), strict=True))
    for name, shard in files.items():
        if name not in headers[shard]:
            raise damaged(source.folder / shard, f"the index lists {name} in it, but it has no such tensor")
    return {name: headers[shard][name] for name, shard in files.items()}


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
                )
            length = int.from_bytes(start, "little")
            if length > min(_MAX_HEADER, size - 8):
                raise damaged(path, f"its {size:,} bytes do not start with a whole safetensors header")
            text = file.read(length)
    except OSError as error:
        raise damaged(path, str(error)) from None
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)

    tensors = {name: _parse_entry(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise damaged(path, f"{name} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end != size:
        raise damaged(path, f"it has {size:,} bytes, but its header describes {end:,}")
    return tensors


def _parse_entry(path: Path, name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise CheckpointError(f"{name} in {path} has the unsupported dtype {dtype}. Use a float checkpoint.")
            if is_shape(shape):
                tensor = StoredTensor(path, data_start + begin, DTYPES[dtype], tuple(shape))
                if tensor.nbytes == end - begin:
                    return tensor
    raise damaged(path, f"its header entry for {name} is malformed")


def is_shape(sizes: Sequence[Any]) -> bool:
    """Whether NumPy could make such an array. The file's size says nothing about the other axes of an empty one."""
    whole = len(sizes) <= 32 and all(type(size) is int and size >= 0 for size in sizes)
    return whole and math.prod(filter(None, sizes)) < 2**56


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Delete it and download or copy it again.")
