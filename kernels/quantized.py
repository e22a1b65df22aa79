"""Quantized weights and caches, and their products in plain XLA. `weight_formats.py` has the formats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped, UInt8

from jaxserve.kernels.matmul import dense, finished
from jaxserve.kernels.weight_formats import FP8_MAX, Fp8, WeightFormat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """The arrays of a weight, which its `format` gives a meaning. `values` is the one that it calls `weight`."""

    values: UInt8[Array, "*outputs inputs"]
    scales: Shaped[Array, "*outputs groups"]
    format: WeightFormat = field(metadata={"static": True})
    extra: UInt8[Array, "*outputs extra"] | None = None
    outer: Float[Array, "*outputs factors"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * 8 // self.format.bits)

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def group(self) -> int:
        """The inputs that share a scale."""
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def run(self) -> int:
        """The inputs that share the factors in `outer`."""
        return self.shape[-1] // (1 if self.outer is None else self.outer.shape[-1] // self.format.factors_per_run)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Array | int | None) -> "Quantized":
        return jax.tree.map(lambda array: array[index], self)

    def as_matrix(self) -> "Quantized":
        return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), self)

    def expand(self, dtype: DTypeLike) -> Float[Array, "*outputs inputs"]:
        floats = self.format.dequantize(self.values, self.scales, self.extra, self.outer)
        return floats.reshape(self.shape).astype(dtype)


type Weight = Array | Quantized


def as_floats(weight: Weight, dtype: DTypeLike) -> Array:
    return weight.expand(dtype) if isinstance(weight, Quantized) else weight


def when_needed(x: Array, weight: Quantized) -> tuple[Array, Quantized]:
    """Keeps work on the weight from starting before `x` is there. XLA would do it for many layers at once."""
    return jax.lax.optimization_barrier((x, weight))


def quantized_dense(
    x: Float[Array, "batch tokens *inputs"],
    weight: Quantized,
    *,
    gate: Callable[..., Array] | None = None,
    in_parts: bool = False,
) -> Array:
    """Differentiable in `x`."""
    x, weight = when_needed(x, weight)
    return finished(dense(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), weight.expand(x.dtype)), gate, in_parts)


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
    return Quantized(to_fp8(wide / scales[..., None]).reshape(x.shape), scales, Fp8())


def fp8_dense(x: Float[Array, "batch tokens *inputs"], weight: Quantized) -> Float[Array, "batch tokens *outputs"]:
    """For FP8 weights with one scale a row. With one for each token too, cuBLAS runs this on the FP8 tensor cores."""
    inputs = quantize_rows(x.reshape(-1, weight.shape[-1]), weight.shape[-1])
    unscaled = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32  # It would overflow float16.
    y = dense(from_pool(inputs.values)[None], from_pool(weight.values), unscaled).reshape(len(inputs), -1)
    return (y * inputs.scales * weight.scales.ravel()).astype(x.dtype).reshape(*x.shape[:2], *weight.shape[:-1])
