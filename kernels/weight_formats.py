"""The formats in which quantized weights are held in memory, one class for each.

To add one, subclass `WeightFormat`, and have a checkpoint's reader name it and fill its arrays. It then runs in XLA, on
every device. To tune it, also write its function in `triton/unpack.py`.

FP8 is held as uint8. On a CPU a scatter into a float8 pool copies the pool, and Triton refuses the type before Ada.
"""

import math
import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, UInt8

FP8_MAX = 448.0
FORMATS: dict[str, "WeightFormat"] = {}
"""Every format that has been defined, by its name."""

type Grouped = Float32[Array, "*outputs groups group"]


class Row(NamedTuple):
    """One output's weights, which a format is asked to hold."""

    inputs: int
    group: int
    """The neighbouring inputs that share a scale."""
    shares: int = 1
    """The devices that split the inputs. No group lies on two."""
    scale_dtype: DTypeLike | None = None
    """The checkpoint's, for a format that keeps the scales as they come."""

    @property
    def groups(self) -> int:
        return self.inputs // self.group

    def dummy_scale(self, deviation: float) -> float:
        """What gives numbers of this standard deviation the usual size of a weight."""
        return self.inputs**-0.5 / deviation


class RowArray(NamedTuple):
    """What one of a format's arrays has for each row. `mean` and `std` are those of its dummy values."""

    length: int
    dtype: DTypeLike
    mean: float
    std: float


@dataclass(frozen=True)  # Formats of one class are equal and print alike, which the keys of compiled programs need.
class WeightFormat(ABC):
    """Each row is cut into equal groups, with a scale for each. Scales by tensor, channel or block all become this.

    A format has two to four arrays, whose last axis runs along the row:

    | Array | Holds |
    |---|---|
    | `weight` | The codes, as bytes. Where a byte has several, the first is lowest. |
    | `scales` | One for each group. |
    | `extra` | If needed: more for each group or each code, such as zeros. |
    | `outer` | If needed: factors for runs that are longer than a group. |
    """

    name: ClassVar[str]
    bits: ClassVar[int]
    """Of a code in `weight`: 1, 2, 4 or 8."""
    code_arrays: ClassVar[dict[str, int]] = {}
    """The arrays besides `weight` that hold a part of every code, each with its bits."""
    factors_per_run: ClassVar[int] = 1
    """The entries of `outer` that belong to one run."""
    value_dtype: ClassVar[np.dtype] = np.dtype(np.uint8)
    """What the bytes of `weight` are. Its dummy values are drawn in this type."""
    scale_view: ClassVar[np.dtype | None] = None
    """What the scales are, if they are held as bytes too."""

    triton_unpack: ClassVar[str | None] = None
    """The name of its function in `triton/unpack.py`. Without one, the tuned kernels decline the format."""
    triton_table: ClassVar[tuple[float, ...] | None] = None
    """Constants that the function gets in place of `extra`."""
    native_fp8: ClassVar[bool] = False
    """A weight is an e4m3 number times its scale, so GPUs from Ada on can take the bytes as they are."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls()

    @property
    def group_multiple(self) -> int:
        """A group must have a multiple of this many inputs, so that it shares no byte with the next."""
        return 8 // min((self.bits, *self.code_arrays.values()))

    @abstractmethod
    def arrays(self, row: Row) -> dict[str, RowArray]:
        """By the names in the table above, which are those of a `Linear`'s parameters."""

    @abstractmethod
    def dequantize(self, weight: Array, scales: Array, extra: Any, outer: Any) -> Grouped:
        """In plain XLA. An array that the format does not have is None."""


def any_bytes(length: int) -> RowArray:
    """Packed codes, whose dummy values are spread evenly."""
    return RowArray(length, jnp.uint8, 128, 73.8)


def unpack_codes(packed: UInt8[Array, "*any bytes"], bits: int) -> UInt8[Array, "*any codes"]:
    codes = packed[..., None] >> jnp.arange(0, 8, bits, jnp.uint8) & 2**bits - 1
    return codes.reshape(*packed.shape[:-1], -1)


def in_groups(numbers: Float32[Array, "*outputs inputs"], scales: Array) -> Grouped:
    return numbers.reshape(*scales.shape, -1)


def _float_scales(row: Row, deviation: float, usual_dtype: DTypeLike = jnp.float32) -> RowArray:
    scale = row.dummy_scale(deviation)
    return RowArray(row.groups, row.scale_dtype or usual_dtype, scale, scale / 9)


class EightBit(WeightFormat):
    """A weight is `number * scale`."""

    bits = 8
    largest: ClassVar[float]
    """The number that a row's largest weight becomes when floats are quantized."""

    def arrays(self, row: Row) -> dict[str, RowArray]:
        deviation = 60  # Every 8-bit type holds such numbers.
        return {"weight": RowArray(row.inputs, jnp.uint8, 0, deviation), "scales": _float_scales(row, deviation)}

    def dequantize(self, weight: Array, scales: Array, extra: None, outer: None) -> Grouped:
        numbers = in_groups(weight.view(self.value_dtype).astype(jnp.float32), scales)
        return numbers * scales.astype(jnp.float32)[..., None]


class Fp8(EightBit):
    name = "fp8"
    value_dtype = np.dtype(jnp.float8_e4m3fn)
    largest = FP8_MAX
    triton_unpack = "fp8"
    native_fp8 = True

    def arrays(self, row: Row) -> dict[str, RowArray]:
        """Dummy rows share their scales, as those of a checkpoint's block do. A product's speed depends on that."""
        arrays = super().arrays(row)
        return arrays | {"scales": arrays["scales"]._replace(std=0)}


class Fp8Fnuz(EightBit):
    """AMD's e4m3, whose exponent has another bias."""

    name = "fp8_fnuz"
    value_dtype = np.dtype(jnp.float8_e4m3fnuz)
    largest = 240.0
    triton_unpack = "fp8_fnuz"


class Int8(EightBit):
    name = "int8"
    value_dtype = np.dtype(np.int8)
    largest = 127.0
    triton_unpack = "int8"


class FourBit(WeightFormat):
    """Each code stands for one of 16 `levels`."""

    bits = 4
    levels: ClassVar[tuple[float, ...]]

    @property
    def _deviation(self) -> float:
        return statistics.pstdev(self.levels)

    def _looked_up(self, weight: Array, scales: Array) -> Grouped:
        codes = unpack_codes(weight, 4)
        return in_groups(jnp.array(self.levels, jnp.float32)[codes], scales)


class Uint4(FourBit):
    """AWQ, GPTQ and GGUF's Q4_0. A weight is `(code - zero) * scale`, with each group's zero in `extra`."""

    name = "uint4"
    levels = tuple(map(float, range(16)))
    triton_unpack = "uint4"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": _float_scales(row, self._deviation, jnp.float16),
            "extra": RowArray(row.groups, jnp.uint8, 8, 0.5),
        }

    def dequantize(self, weight: Array, scales: Array, extra: Array, outer: None) -> Grouped:
        codes, scales = in_groups(unpack_codes(weight, 4).astype(jnp.float32), scales), scales.astype(jnp.float32)
        return (codes - extra[..., None]) * scales[..., None]


class Nf4(FourBit):
    """bitsandbytes' normal floats. A weight is `level * scale`."""

    name = "nf4"
    levels = (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )
    triton_unpack = "nf4"
    triton_table = levels

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {"weight": any_bytes(row.inputs // 2), "scales": _float_scales(row, self._deviation)}

    def dequantize(self, weight: Array, scales: Array, extra: None, outer: None) -> Grouped:
        return self._looked_up(weight, scales) * scales.astype(jnp.float32)[..., None]


class Fp4(FourBit):
    """NVFP4. A weight is `level * scale * factor`, with an FP8 scale, and in `outer` a factor for each device."""

    name = "fp4"
    levels = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
    scale_view = np.dtype(jnp.float8_e4m3fn)
    triton_unpack = "fp4"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": RowArray(row.groups, jnp.uint8, 56, 1),  # 56 is the byte of an FP8 1.
            "outer": RowArray(row.shares, jnp.float32, row.dummy_scale(self._deviation), 0),
        }

    def dequantize(self, weight: Array, scales: Array, extra: None, outer: Array) -> Grouped:
        levels = self._looked_up(weight, scales)
        scales = scales.view(self.scale_view).astype(jnp.float32)
        return levels * (scales * _factors_of_groups(self, outer, scales)[..., 0])[..., None]


class Mxfp4(FourBit):
    """A weight is `level * 2**(scale - 127)`."""

    name = "mxfp4"
    levels = Fp4.levels
    scale_view = np.dtype(jnp.float8_e8m0fnu)
    triton_unpack = "mxfp4"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        exponent = 127.5 + round(math.log2(row.dummy_scale(self._deviation)))
        return {"weight": any_bytes(row.inputs // 2), "scales": RowArray(row.groups, jnp.uint8, exponent, 0)}

    def dequantize(self, weight: Array, scales: Array, extra: None, outer: None) -> Grouped:
        return self._looked_up(weight, scales) * (scales.astype(jnp.uint32) << 23).view(jnp.float32)[..., None]


class Q4K(WeightFormat):
    """GGUF's Q4_K. A weight is `code * scale * first factor - offset * second factor`.

    `extra` has each group's offset, and `outer` the two factors of each super-block.
    """

    name = "q4_k"
    bits = 4
    factors_per_run = 2
    triton_unpack = "q4_k"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": RowArray(row.groups, jnp.uint8, 8.5, 0),
            "extra": RowArray(row.groups, jnp.uint8, 60.5, 1),
            "outer": _super_block_factors(self, row, codes=16),
        }

    def dequantize(self, weight: Array, scales: Array, extra: Array, outer: Array) -> Grouped:
        codes, scales = in_groups(unpack_codes(weight, 4).astype(jnp.float32), scales), scales.astype(jnp.float32)
        factors = _factors_of_groups(self, outer, scales)
        return codes * (scales * factors[..., 0])[..., None] - (extra * factors[..., 1])[..., None]


class Uint5(WeightFormat):
    """GGUF's Q5_0. A weight is `(code - 16) * scale`, with each code's top bit in `extra`."""

    name = "uint5"
    bits = 4
    code_arrays = {"extra": 1}
    triton_unpack = "uint5"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": _float_scales(row, statistics.pstdev(range(32)), jnp.float16),
            "extra": any_bytes(row.inputs // 8),
        }

    def dequantize(self, weight: Array, scales: Array, extra: Array, outer: None) -> Grouped:
        return (_wide_codes(self, weight, scales, extra) - 16) * scales.astype(jnp.float32)[..., None]


class Q5K(WeightFormat):
    """GGUF's Q5_K, which is Q4_K with each code's top bit in `extra`. A scale has its offset as its high byte."""

    name = "q5_k"
    bits = 4
    code_arrays = {"extra": 1}
    factors_per_run = 2
    triton_unpack = "q5_k"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": RowArray(row.groups, jnp.uint16, 8.5 + (124 << 8), 0),
            "extra": any_bytes(row.inputs // 8),
            "outer": _super_block_factors(self, row, codes=32),
        }

    def dequantize(self, weight: Array, scales: Array, extra: Array, outer: Array) -> Grouped:
        both = jnp.stack((scales & 255, scales >> 8), -1) * _factors_of_groups(self, outer, scales)
        return _wide_codes(self, weight, scales, extra) * both[..., :1] - both[..., 1:]


class Q6K(WeightFormat):
    """GGUF's Q6_K. A weight is `(code - 32) * scale * factor`.

    `extra` has each code's top two bits, and `outer` the factor of each super-block.
    """

    name = "q6_k"
    bits = 4
    code_arrays = {"extra": 2}
    triton_unpack = "q6_k"

    def arrays(self, row: Row) -> dict[str, RowArray]:
        return {
            "weight": any_bytes(row.inputs // 2),
            "scales": RowArray(row.groups, jnp.int8, 0, 8),
            "extra": any_bytes(row.inputs // 4),
            "outer": _super_block_factors(self, row, codes=64),
        }

    def dequantize(self, weight: Array, scales: Array, extra: Array, outer: Array) -> Grouped:
        numbers, scales = _wide_codes(self, weight, scales, extra) - 32, scales.astype(jnp.float32)
        return numbers * (scales * _factors_of_groups(self, outer, scales)[..., 0])[..., None]


def _wide_codes(format: WeightFormat, weight: Array, scales: Array, extra: Array) -> Grouped:
    """Those of more than four bits, whose top ones are in `extra`."""
    codes = unpack_codes(weight, 4) | unpack_codes(extra, format.code_arrays["extra"]) << 4
    return in_groups(codes.astype(jnp.float32), scales)


def _super_block_factors(format: WeightFormat, row: Row, *, codes: int) -> RowArray:
    """A run is one of GGUF's super-blocks of 256 inputs, or a part of one where devices split them."""
    runs = row.inputs // math.gcd(row.inputs // row.shares, 256)
    factor = row.dummy_scale(statistics.pstdev(range(codes))) / 8  # The dummy scales are about 8.
    return RowArray(format.factors_per_run * runs, jnp.float16, factor, 0)


def _factors_of_groups(format: WeightFormat, outer: Array, scales: Array) -> Float32[Array, "*outputs groups factors"]:
    factors = outer.astype(jnp.float32).reshape(*outer.shape[:-1], -1, format.factors_per_run)
    return factors.repeat(scales.shape[-1] // factors.shape[-2], -2)
