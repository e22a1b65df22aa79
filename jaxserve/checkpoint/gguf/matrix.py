"""One matrix of a GGUF file: its blocks rearranged into a packed `Linear`'s arrays, or expanded to floats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import Q4_K

from jaxserve.checkpoint.gguf.header import Entry
from jaxserve.checkpoint.io.lazy import LazyRows, Tensor, read_whole
from jaxserve.checkpoint.io.stored import StoredTensor, damaged
from jaxserve.checkpoint.quant.projections import Storage
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import Q4K, Q5K, Q6K, Int8, Uint4, Uint5

FLOATS = {Type.F32: np.dtype(np.float32), Type.F16: np.dtype(np.float16), Type.BF16: np.dtype(ml_dtypes.bfloat16)}
_PACKED = {
    Type.Q8_0: Storage(Int8(), 32, np.dtype(np.float16)),
    Type.Q4_0: Storage(Uint4(), 32, np.dtype(np.float16)),
    Type.Q4_K: Storage(Q4K(), 32),
    Type.Q5_0: Storage(Uint5(), 32, np.dtype(np.float16)),
    Type.Q5_K: Storage(Q5K(), 32),
    Type.Q6_K: Storage(Q6K(), 16),
}


def _repacked(stored: np.ndarray, bits: int, width: int) -> np.ndarray:
    """In the file, `width` bytes hold `width` codes in their lowest bits, then the next `width` above those, and so on.

    In memory, a byte holds neighbours.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = stored.reshape(len(stored), -1, 1, width) >> shifts[:, None] & np.uint8(2**bits - 1)
    codes = codes.reshape(len(stored), -1, len(shifts))
    return sum((codes[..., index] << shift for index, shift in enumerate(shifts[1:], 1)), codes[..., 0])


_FIELDS: dict[Type, dict[str, Callable[[np.ndarray], np.ndarray]]] = {
    Type.Q8_0: {"weight": lambda blocks: blocks[:, 2:], "scales": lambda blocks: blocks[:, :2].view(np.float16)},
    Type.Q4_0: {
        "weight": lambda blocks: _repacked(blocks[:, 2:], 4, 16),
        "scales": lambda blocks: blocks[:, :2].view(np.float16),
        "extra": lambda blocks: np.full((len(blocks), 1), 8, np.uint8),
    },
    Type.Q4_K: {
        "weight": lambda blocks: _repacked(blocks[:, 16:], 4, 32),
        "scales": lambda blocks: Q4_K.get_scale_min(blocks[:, 4:16])[0],
        "extra": lambda blocks: Q4_K.get_scale_min(blocks[:, 4:16])[1],
        "outer": lambda blocks: blocks[:, :4].view(np.float16),
    },
    Type.Q5_0: {
        "weight": lambda blocks: _repacked(blocks[:, 6:], 4, 16),
        "extra": lambda blocks: blocks[:, 2:6],
        "scales": lambda blocks: blocks[:, :2].view(np.float16),
    },
    Type.Q5_K: {
        "weight": lambda blocks: _repacked(blocks[:, 48:], 4, 32),
        "extra": lambda blocks: _repacked(blocks[:, 16:48], 1, 32),
        "scales": lambda blocks: np.stack(Q4_K.get_scale_min(blocks[:, 4:16]), -1).view(np.uint16)[..., 0],
        "outer": lambda blocks: blocks[:, :4].view(np.float16),
    },
    Type.Q6_K: {
        "weight": lambda blocks: _repacked(blocks[:, :128], 4, 64),
        "extra": lambda blocks: _repacked(blocks[:, 128:192], 2, 32),
        "scales": lambda blocks: blocks[:, 192:208].view(np.int8),
        "outer": lambda blocks: blocks[:, 208:].view(np.float16),
    },
}
"""From `[blocks, bytes]` to each block's share of each of a `Linear`'s arrays."""


@dataclass(frozen=True)
class Matrix:
    name: str
    type: Type
    data: StoredTensor
    columns: int
    paired: int = 0
    """If not 0, the size of the heads, in each of which the file has the two rows that rope pairs side by side."""

    @classmethod
    def of(cls, entry: Entry) -> "Matrix":
        """All axes but the last are rows."""
        return cls(entry.name, entry.type, entry.data, entry.shape[-1])

    @property
    def storage(self) -> Storage:
        return _PACKED.get(self.type, Storage())

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.columns

    def cut(self, start: int, stop: int) -> "Matrix":
        width = self.data.shape[1]
        return replace(
            self, data=replace(self.data, offset=self.data.offset + start * width, shape=(stop - start, width))
        )

    def floats(self) -> Tensor:
        if self.type in FLOATS and not self.paired:
            return replace(self.data, dtype=FLOATS[self.type], shape=self.shape)
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[self.type][1], np.uint8), self.type)
        except NotImplementedError:
            raise CheckpointError(
                f"{self.name} in {self.data.path} has the type {self.type.name}, which the gguf package cannot decode. "
                "Use a file of another quantization."
            ) from None
        return self._converted(np.dtype(np.float32), self.columns, lambda rows: gguf.dequantize(rows, self.type))

    def packed(self, group: int, share: int) -> dict[str, Tensor]:
        """By the names of a `Linear`'s parameters. Where devices split a group or a block, each gets its scales."""
        block, size = gguf.GGML_QUANT_SIZES[self.type]
        runs, format = block // math.gcd(share, block), self.storage.format
        assert format is not None

        def field(leaf: str, take: Callable[[np.ndarray], np.ndarray]) -> Tensor:
            is_codes = leaf == "weight" or leaf in format.code_arrays
            copies, axis = (runs, 0) if leaf == "outer" else (1 if is_codes else self.storage.block // group, 1)
            sample = take(np.zeros((1, size), np.uint8))

            def convert(rows: np.ndarray) -> np.ndarray:
                values = take(rows.reshape(-1, size))
                return (values.repeat(copies, axis) if copies > 1 else values).reshape(len(rows), -1)

            return self._converted(sample.dtype, self.columns // block * sample.size * copies, convert)

        return {leaf: field(leaf, take) for leaf, take in _FIELDS[self.type].items()}

    def _converted(self, dtype: np.dtype, columns: int, convert: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        def rows(start: int, stop: int) -> np.ndarray:
            head = self.paired or 1
            first, last = start // head * head, -(-stop // head) * head
            stored = read_whole(self.cut(first, last).data)
            with np.errstate(invalid="ignore"):
                values = convert((unpaired(stored, head) if self.paired else stored)[start - first : stop - first])
            if dtype.kind == "f" and not np.isfinite(values).all():
                raise damaged(self.data.path, f"{self.name} holds NaN or infinity")
            return values

        return LazyRows.of(self.data.path, dtype, (self.shape[0], columns), rows)


def unpaired(rows: np.ndarray, head: int) -> np.ndarray:
    return rows.reshape(-1, head // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
