"""Quantized weights and caches, and their products in plain XLA.

FP8 is held as uint8. On a CPU a scatter into a float8 pool copies the pool, and Triton refuses the type before Ada.
"""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped, UInt8

from jaxserve.kernels.matmul import dense

KINDS: dict[str, DTypeLike] = {"fp8": jnp.float8_e4m3fn, "fp8_fnuz": jnp.float8_e4m3fnuz, "int8": jnp.int8}
FP8_MAX = 448.0
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LEVELS: dict[str, tuple[float, ...]] = {
    "uint4": tuple(map(float, range(16))),
    "fp4": (*_FP4, *(-level for level in _FP4)),
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}
"""What each code of a 4-bit kind stands for."""
NIBBLES = (*LEVELS, "q4_k", "q6_k")
"""The kinds whose `values` hold two codes a byte, the first in its low half."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Each row is cut into equal groups, with a scale for each. Scales by tensor, channel or block all become this.

    Some kinds also cut the row into longer runs, with factors for each in `outer`.

    | Kind | A weight | `extra` |
    |---|---|---|
    | fp8, fp8_fnuz, int8, nf4 | number * scale | |
    | uint4 | (code - zero) * scale | Each group's zero |
    | fp4 | number * scale * factor, and the scale is the byte of an FP8 number | |
    | q4_k | code * scale * first factor - offset * second factor | Each group's offset |
    | q6_k | (code - 32) * scale * factor | Each code's top two bits: four a byte, the first lowest |
    """

    values: UInt8[Array, "*outputs inputs"]
    scales: Shaped[Array, "*outputs groups"]
    kind: str = field(metadata={"static": True})
    extra: UInt8[Array, "*outputs extra"] | None = None
    outer: Float[Array, "*outputs factors"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * (2 if self.kind in NIBBLES else 1))

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def run(self) -> int:
        return self.shape[-1] // (1 if self.outer is None else self.outer.shape[-1] // (1 + (self.kind == "q4_k")))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Array | int | None) -> "Quantized":
        return jax.tree.map(lambda array: array[index], self)

    def as_matrix(self) -> "Quantized":
        return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), self)

    def expand(self, dtype: DTypeLike) -> Float[Array, "*outputs inputs"]:
        numbers = self._numbers().reshape(*self.scales.shape, -1)
        scales = (from_pool(self.scales) if self.kind == "fp4" else self.scales).astype(jnp.float32)
        if self.outer is not None:
            factors = self.outer.astype(jnp.float32).reshape(*self.shape[:-1], self.shape[-1] // self.run, -1)
            factors = factors.repeat(self.run // self.group, -2)
            scales *= factors[..., 0]
        if self.extra is not None and self.kind == "uint4":
            numbers -= self.extra[..., None]
        numbers *= scales[..., None]
        if self.extra is not None and self.kind == "q4_k":
            numbers -= (self.extra * factors[..., 1])[..., None]
        return numbers.reshape(self.shape).astype(dtype)

    def _numbers(self) -> Array:
        if self.kind in KINDS:
            return self.values.view(KINDS[self.kind]).astype(jnp.float32)
        codes = _fields(self.values, 4)
        if self.extra is not None and self.kind == "q6_k":
            return (codes | _fields(self.extra, 2) << 4).astype(jnp.float32) - 32
        if self.kind in ("fp4", "nf4"):
            return jnp.array(LEVELS[self.kind], jnp.float32)[codes]
        return codes.astype(jnp.float32)


def _fields(packed: UInt8[Array, "*any bytes"], bits: int) -> UInt8[Array, "*any fields"]:
    fields = packed[..., None] >> jnp.arange(0, 8, bits, jnp.uint8) & 2**bits - 1
    return fields.reshape(*packed.shape[:-1], -1)


type Weight = Array | Quantized


def as_floats(weight: Weight, dtype: DTypeLike) -> Array:
    return weight.expand(dtype) if isinstance(weight, Quantized) else weight


def when_needed(x: Array, weight: Quantized) -> tuple[Array, Quantized]:
    """Keeps work on the weight from starting before `x` is there. XLA would do it for many layers at once."""
    return jax.lax.optimization_barrier((x, weight))


def quantized_dense(
    x: Float[Array, "batch tokens *inputs"], weight: Quantized
) -> Float[Array, "batch tokens *outputs"]:
    """Differentiable in `x`."""
    x, weight = when_needed(x, weight)
    return dense(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), weight.expand(x.dtype))


def to_fp8(x: Float[Array, "*any"]) -> UInt8[Array, "*any"]:
    """Clipped first, since the cast would turn an overflow into NaN."""
    return jnp.clip(x, -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn).view(jnp.uint8)


def from_pool(entries: Shaped[Array, "*any"]) -> Float[Array, "*any"]:
    return entries.view(jnp.float8_e4m3fn) if entries.dtype == jnp.uint8 else entries


def as_cached(x: Float[Array, "*any"], scale: Array) -> Float[Array, "*any"]:
    """What an FP8 cache would give back. The gradient passes straight through the rounding."""
    fixed = jax.lax.stop_gradient(x)
    return (from_pool(to_fp8(fixed / scale)).astype(jnp.float32) * scale).astype(x.dtype) + (x - fixed)


def quantize_rows(x: Float[Array, "rows inputs"], group: int) -> Quantized:
    """Activations for the FP8 tensor cores."""
    wide = x.astype(jnp.float32).reshape(len(x), -1, group)
    scales = jnp.maximum(jnp.abs(wide).max(-1), 1e-30) / FP8_MAX
    return Quantized(to_fp8(wide / scales[..., None]).reshape(x.shape), scales, "fp8")


def fp8_dense(x: Float[Array, "batch tokens *inputs"], weight: Quantized) -> Float[Array, "batch tokens *outputs"]:
    """For FP8 weights with one scale a row. With one for each token too, cuBLAS runs this on the FP8 tensor cores."""
    inputs = quantize_rows(x.reshape(-1, weight.shape[-1]), weight.shape[-1])
    unscaled = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32  # It would overflow float16.
    y = dense(from_pool(inputs.values)[None], from_pool(weight.values), unscaled).reshape(len(inputs), -1)
    return (y * inputs.scales * weight.scales.ravel()).astype(x.dtype).reshape(*x.shape[:2], *weight.shape[:-1])
