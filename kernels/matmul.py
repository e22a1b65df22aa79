"""Dense products in plain XLA, which hands most to cuBLAS."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def precision_of(dtype: DTypeLike) -> jax.lax.Precision | None:
    """float32 means float32: without this a GPU would round the operands to TF32."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def einsum32(subscripts: str, a: Array, b: Array) -> Array:
    """A product of two arrays, accumulated and returned in float32."""
    return jnp.einsum(subscripts, a, b, precision=precision_of(a.dtype), preferred_element_type=jnp.float32)


def dense(
    x: Float[Array, "batch tokens *inputs"], weight: Float[Array, "..."], out_dtype: DTypeLike | None = None
) -> Float[Array, "batch tokens *outputs"]:
    """Contracts all of `x`'s feature axes with the trailing axes of `weight`, which is `[*outputs, *inputs]`."""
    # As two matrices: given more axes, XLA on a CPU copies the weight into another order in every step.
    size = math.prod(x.shape[2:])
    rows, matrix, dtype = x.reshape(-1, size), weight.reshape(-1, size), out_dtype or jnp.result_type(x, weight)

    def product() -> Array:
        return jnp.einsum("ti,oi->to", rows, matrix, precision=precision_of(x.dtype), preferred_element_type=out_dtype)

    def reduction() -> Array:
        """One row needs no tensor cores, and XLA can then join the product with what comes before and after it."""
        return (matrix.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1).astype(dtype)[None]

    y = jax.lax.platform_dependent(cuda=reduction, default=product) if len(rows) == 1 else product()
    return y.reshape(*x.shape[:2], *weight.shape[: 2 - x.ndim])


def dense_by_head(x: Float[Array, "batch tokens heads inputs"], weight: Float[Array, "heads outputs inputs"]) -> Array:
    return jax.vmap(dense, (2, 0), 2)(x, weight)


def gated(both: Float[Array, "batch tokens 2 width"], activation: Callable[[Array], Array]) -> Array:
    """The second half times the activation of the first."""
    return (activation(both[:, :, 0].astype(jnp.float32)) * both[:, :, 1].astype(jnp.float32)).astype(both.dtype)


def gated_dense(
    x: Float[Array, "batch tokens inputs"], weight: Float[Array, "2 width inputs"]
) -> Float[Array, "batch tokens width"]:
    return gated(dense(x, weight), jax.nn.silu)


def narrow_dense(x: Float[Array, "batch tokens *inputs"], weight: Float[Array, "..."]) -> Array:
    """`dense`, for few outputs. With few rows too, only cutting it along the inputs can fill a GPU."""
    size, rows = math.prod(x.shape[2:]), x.shape[0] * x.shape[1]
    cuts = math.gcd(size // math.gcd(size, 128), 32) if rows <= 256 else 1
    if cuts == 1:
        return dense(x, weight)
    parts = einsum32("tci,oci->cto", x.reshape(rows, cuts, -1), weight.reshape(-1, cuts, size // cuts))
    return parts.sum(0).astype(x.dtype).reshape(*x.shape[:2], *weight.shape[: 2 - x.ndim])
