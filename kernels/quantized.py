"""8-bit weights and caches, and their products in plain XLA.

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Each row is cut into equal groups, with a scale for each. Scales by tensor, channel or block all become this."""

    values: UInt8[Array, "*outputs inputs"]
    scales: Float[Array, "*outputs groups"]
    kind: str = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def group(self) -> int:
        return self.values.shape[-1] // self.scales.shape[-1]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Array | int) -> "Quantized":
        return Quantized(self.values[index], self.scales[index], self.kind)

    def expand(self, dtype: DTypeLike) -> Float[Array, "*outputs inputs"]:
        numbers = self.values.view(KINDS[self.kind]).astype(jnp.float32).reshape(*self.scales.shape, -1)
        return (numbers * self.scales[..., None]).reshape(self.shape).astype(dtype)


type Weight = Array | Quantized


def as_floats(weight: Weight, dtype: DTypeLike) -> Array:
    return weight.expand(dtype) if isinstance(weight, Quantized) else weight


def quantized_dense(
    x: Float[Array, "batch tokens *inputs"], weight: Quantized
) -> Float[Array, "batch tokens *outputs"]:
    """Differentiable in `x`."""
    return dense(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), weight.expand(x.dtype))


def to_fp8(x: Float[Array, "*any"]) -> UInt8[Array, "*any"]:
    """Clipped first, since the cast would turn an overflow into NaN."""
    return jnp.clip(x, -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn).view(jnp.uint8)


def from_pool(entries: Shaped[Array, "*any"]) -> Float[Array, "*any"]:
    return entries.view(jnp.float8_e4m3fn) if entries.dtype == jnp.uint8 else entries


def quantize_rows(x: Float[Array, "rows inputs"], group: int) -> Quantized:
    """Activations for the FP8 tensor cores."""
    wide = x.astype(jnp.float32).reshape(len(x), -1, group)
    scales = jnp.maximum(jnp.abs(wide).max(-1), 1e-30) / FP8_MAX
    return Quantized(to_fp8(wide / scales[..., None]).reshape(x.shape), scales, "fp8")
