"""Readers of the 4-bit layouts. Each checks one matrix's tensors, and says how to unpack them when they are needed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import ml_dtypes
import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_scales, read_whole
from jaxserve.checkpoint.quant.schemes import Scheme
from jaxserve.errors import CheckpointError
from jaxserve.kernels.weight_formats import FourBit, Fp4, Mxfp4, Nf4, Uint4

type Deferred = Callable[[], np.ndarray]
type Groups = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""For these columns of each row, the index of the scale and the zero."""

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_FLOATS = ("float32", "float16", "bfloat16")
_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # The nibble that holds each of eight columns.
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


@dataclass(frozen=True)
class FourBitMatrix:
    """A weight is `(level of its code - zero) * scale * factor`."""

    path: Path
    format: FourBit
    shape: tuple[int, int]
    scale_dtype: np.dtype
    codes: Deferred
    groups: Groups
    scales: Deferred
    zeros: Deferred | None = None
    factor: Deferred | None = None
    order: np.ndarray | None = None
    """The columns, sorted by group, if they are not already."""
    even: bool = True
    """Whether the groups have the size that the settings give. No format in memory holds others."""
    as_held: Tensor | None = None
    """The codes, if the checkpoint packs them as memory does."""

    @property
    def columns(self) -> np.ndarray:
        """In the order in which they are packed."""
        return np.arange(self.shape[1], dtype=np.int32) if self.order is None else self.order

    def sorted_by(self, group_of: np.ndarray, size: int) -> Self:
        """With the order that makes neighbours of each group's columns."""
        plain = np.arange(len(group_of)) // size
        order = None if np.array_equal(group_of, plain) else np.argsort(group_of, kind="stable").astype(np.int32)
        return replace(self, order=order, even=np.array_equal(np.sort(group_of), plain))

    def floats(self) -> LazyTensor:
        def compute() -> np.ndarray:
            at, levels = self.groups(np.arange(self.shape[1])), np.array(self.format.levels, np.float32)[self.codes()]
            scales = self.scales()[at] * (np.float32(1) if self.factor is None else self.factor())
            return (levels if self.zeros is None else levels - self.zeros()[at]) * scales

        return LazyTensor(self.path, _FLOAT32, self.shape, compute)

    def packed(self, group: int, share: int) -> dict[str, LazyTensor]:
        """By the names of a `Linear`'s parameters."""
        (rows, columns), zeros, factor = self.shape, self.zeros, self.factor

        def two_a_byte() -> np.ndarray:
            if self.as_held is not None:
                return read_whole(self.as_held).reshape(rows, -1)
            codes = self.codes() if self.order is None else self.codes()[:, self.order]
            return codes[:, ::2] | codes[:, 1::2] << 4

        def of_each_group(values: Deferred) -> Deferred:
            return lambda: values()[self.groups(self.columns[::group])]

        grid = (rows, columns // group)
        parts = {
            "weight": LazyTensor(self.path, _BYTE, (rows, columns // 2), two_a_byte),
            "scales": LazyTensor(self.path, self.scale_dtype, grid, of_each_group(self.scales)),
        }
        if zeros is not None:
            parts["extra"] = LazyTensor(self.path, _BYTE, grid, of_each_group(zeros))
        if factor is not None:
            runs = (rows, columns // share)
            parts["outer"] = LazyTensor(self.path, _FLOAT32, runs, lambda: np.full(runs, factor()))
        return parts


class ModuleTensors:
    """One matrix's tensors, which it takes out of the checkpoint's."""

    def __init__(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.name, self._tensors = name, tensors

    def __contains__(self, leaf: str) -> bool:
        return f"{self.name}.{leaf}" in self._tensors

    def drop(self, *leaves: str) -> None:
        for leaf in leaves:
            self._tensors.pop(f"{self.name}.{leaf}", None)

    def take(self, leaf: str, dtypes: tuple[str, ...], *shape: int | None) -> Tensor:
        """A size of None may be anything. No sizes means one number."""
        if (tensor := self._tensors.pop(f"{self.name}.{leaf}", None)) is None:
            raise self.refuse(leaf, "is missing")
        sizes = tensor.shape if shape else tuple(size for size in tensor.shape if size != 1)
        fits = len(sizes) == len(shape) and all(want in (None, got) for want, got in zip(shape, sizes, strict=True))
        if not fits or tensor.dtype.name not in dtypes:
            raise self.refuse(leaf, f"is {tensor.dtype}{list(tensor.shape)}, not {' or '.join(dtypes)}{list(shape)}")
        return tensor

    def scales(self, leaf: str, dtypes: tuple[str, ...], *shape: int) -> tuple[np.dtype, Deferred]:
        tensor = self.take(leaf, dtypes, *shape)
        return tensor.dtype, lambda: read_scales(f"{self.name}.{leaf}", tensor)

    def group_of(self, leaf: str, scheme: Scheme, columns: int) -> np.ndarray:
        """Each column's group."""
        plain = np.arange(columns, dtype=np.int32) // scheme.group(columns)
        if leaf not in self and not scheme.scattered:
            return plain
        stored = read_whole(self.take(leaf, ("int32", "int64"), columns))
        if scheme.method == "compressed-tensors" and (stored == -1).all():  # Made, and never filled in.
            return plain
        if stored.min() < 0 or stored.max() > plain[-1] or not (scheme.scattered or np.array_equal(stored, plain)):
            raise self.refuse(
                leaf, f"does not name {plain[-1] + 1} groups in the order that desc_act or actorder describes"
            )
        return stored

    def refuse(self, leaf: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name}.{leaf} {problem}. Check that config.json and the weights belong together and that the "
            "download is whole."
        )


def take_four_bit(scheme: Scheme, tensors: dict[str, Tensor]) -> dict[str, FourBitMatrix]:
    """Removes every 4-bit matrix's tensors from `tensors`. Returns the matrices by the names of their modules."""
    marker, read = _READERS[scheme.method]
    names = [name.removesuffix(marker) for name in tensors if name.endswith(marker)]
    return {name: read(ModuleTensors(name, tensors), scheme) for name in names}


def _nibbles(tensor: Tensor, axis: int) -> np.ndarray:
    """Lowest first, along `axis`."""
    packed = np.ascontiguousarray(np.moveaxis(read_whole(tensor), axis, -1)).view(np.uint8)
    return np.moveaxis(np.stack((packed & 15, packed >> 4), -1).reshape(len(packed), -1), -1, axis)


def _by_row(rows: int, size: int) -> Groups:
    return lambda columns: (np.arange(rows)[:, None], columns[None] // size)


def _awq(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    values = module.take("qweight", ("int32",), None, None)
    rows, columns = 8 * values.shape[1], values.shape[0]
    count = -(-columns // (size := scheme.group(columns)))
    zeros = module.take("qzeros", ("int32",), count, rows // 8)
    dtype, scales = module.scales("scales", _FLOATS, count, rows)

    def in_order(tensor: Tensor) -> Deferred:
        return lambda: _nibbles(tensor, 1).reshape(-1, rows // 8, 8)[..., _AWQ_ORDER].reshape(-1, rows).T

    groups = _by_row(rows, size)
    return FourBitMatrix(
        values.path, Uint4(), (rows, columns), dtype, in_order(values), groups, lambda: scales().T, in_order(zeros)
    )


def _gptq(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    values = module.take("qweight", ("int32",), None, None)
    rows, columns = values.shape[1], 8 * values.shape[0]
    count = -(-columns // (size := scheme.group(columns)))
    zeros = module.take("qzeros", ("int32",), count, rows // 8)
    dtype, scales = module.scales("scales", _FLOATS, count, rows)
    group_of = module.group_of("g_idx", scheme, columns)
    stored_less = np.uint8(scheme.method == "gptq")  # The first version stores each zero less one.
    return FourBitMatrix(
        *(values.path, Uint4(), (rows, columns), dtype),
        codes=lambda: _nibbles(values, 0).T,
        groups=lambda at: (np.arange(rows)[:, None], group_of[None, at]),
        scales=lambda: scales().T,
        zeros=lambda: _nibbles(zeros, 1).T + stored_less,
    ).sorted_by(group_of, size)


def _compressed(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    rows, columns = read_whole(module.take("weight_shape", ("int32", "int64"), 2)).tolist()
    values = module.take("weight_packed", ("int32",), rows, -(-columns // 8))
    count = -(-columns // (size := scheme.group(columns)))
    dtype, scales = module.scales("weight_scale", _FLOATS, rows, count)
    stored = None if scheme.symmetric else module.take("weight_zero_point", ("int32",), -(-rows // 8), count)

    def zeros() -> np.ndarray:  # Codes and zeros are both signed numbers plus 8.
        return np.full((rows, count), 8, np.uint8) if stored is None else _nibbles(stored, 0)[:rows]

    group_of = module.group_of("weight_g_idx", scheme, columns)
    return FourBitMatrix(
        *(values.path, Uint4(), (rows, columns), dtype),
        codes=lambda: _nibbles(values, 1)[:, :columns],
        groups=lambda at: (np.arange(rows)[:, None], group_of[None, at]),
        scales=scales,
        zeros=zeros,
    ).sorted_by(group_of, size)


def _nvfp4(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    modelopt = scheme.method == "modelopt_fp4"
    values = module.take("weight" if modelopt else "weight_packed", ("uint8",), None, None)
    rows, columns = values.shape[0], 2 * values.shape[1]
    _, scales = module.scales("weight_scale", ("float8_e4m3fn",), rows, -(-columns // 16))
    _, whole = module.scales("weight_scale_2" if modelopt else "weight_global_scale", _FLOATS)
    module.drop("input_scale", "input_global_scale")
    return FourBitMatrix(
        *(values.path, Fp4(), (rows, columns), np.dtype(ml_dtypes.float8_e4m3fn)),
        codes=lambda: _nibbles(values, 1),
        groups=_by_row(rows, 16),
        scales=scales,
        factor=lambda: (whole() if modelopt else 1 / whole()).reshape(()),
        as_held=values,
    )


def _mxfp4(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    values = module.take("weight_blocks", ("uint8",), None, None, 16)
    rows, count, _ = values.shape
    _, scales = module.scales("weight_scale", ("uint8", "float8_e8m0fnu"), rows, count)
    return FourBitMatrix(
        *(values.path, Mxfp4(), (rows, 32 * count), np.dtype(ml_dtypes.float8_e8m0fnu)),
        codes=lambda: _nibbles(values, 2),
        groups=_by_row(rows, 32),
        scales=scales,
        as_held=values,
    )


def _nf4(module: ModuleTensors, scheme: Scheme) -> FourBitMatrix:
    try:
        state = json.loads(read_whole(module.take(_NF4_STATE, ("uint8",), None)).tobytes())
        (rows, columns), size = map(int, state["shape"]), int(state["blocksize"])
        nested = (
            (int(state["nested_blocksize"]), np.float32(state["nested_offset"])) if "nested_offset" in state else None
        )
    except (ValueError, KeyError, TypeError):
        raise module.refuse(_NF4_STATE, "does not hold a matrix's shape and block size") from None
    if size <= 0 or size % scheme.group(columns):
        raise module.refuse(_NF4_STATE, f"has blocks of {size}, which is no multiple of {scheme.group(columns)}")
    values, count = module.take("weight", ("uint8",), -(-rows * columns // 2), 1), -(-rows * columns // size)
    if not np.array_equal(
        read_whole(module.take("weight.quant_map", ("float32",), 16)), np.array(Nf4.levels, np.float32)
    ):
        raise module.refuse("weight.quant_map", "does not hold NF4's levels")
    if nested is None:
        _, scales = module.scales("weight.absmax", _FLOATS, count)
    else:
        codes = module.take("weight.absmax", ("uint8",), count)
        _, levels = module.scales("weight.nested_quant_map", _FLOATS, 256)
        _, outer = module.scales("weight.nested_absmax", _FLOATS, -(-count // nested[0]))

        def scales() -> np.ndarray:
            return levels()[read_whole(codes)] * outer()[np.arange(count) // nested[0]] + nested[1]

    return FourBitMatrix(
        *(values.path, Nf4(), (rows, columns), _FLOAT32),
        # The blocks run over the flattened matrix, and the high nibble comes first.
        codes=lambda: _nibbles(values, 1)[:, ::-1].ravel()[: rows * columns].reshape(rows, columns),
        groups=lambda at: (np.array(0), (np.arange(rows)[:, None] * columns + at) // size),
        scales=lambda: scales()[None],
    )


_READERS: dict[str, tuple[str, Callable[[ModuleTensors, Scheme], FourBitMatrix]]] = {
    "awq": (".qweight", _awq),
    "gptq": (".qweight", _gptq),
    "gptq_v2": (".qweight", _gptq),
    "compressed-tensors": (".weight_packed", _compressed),
    "compressed-tensors-nvfp4": (".weight_packed", _nvfp4),
    "modelopt_fp4": (".weight_scale_2", _nvfp4),
    "mxfp4": (".weight_blocks", _mxfp4),
    "bitsandbytes": (f".{_NF4_STATE}", _nf4),
}
"""For each method, how the name of one of a matrix's tensors ends, and its reader."""
