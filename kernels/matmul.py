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


@jax.custom_jvp
def wide_dense(x: Array, weight: Array) -> Array:
    """`dense` with a result in float32. In bfloat16 its derivatives stay in that, or they would widen the weight."""
    return dense(x, weight, jnp.float32)


def _derivative(x: Array, weight: Array) -> Array:
    return dense(x, weight, None if x.dtype == jnp.bfloat16 else jnp.float32).astype(jnp.float32)


wide_dense.defjvps(lambda dx, _, x, weight: _derivative(dx, weight), lambda dw, _, x, weight: _derivative(x, dw))


def dense_by_head(x: Float[Array, "batch tokens heads inputs"], weight: Float[Array, "heads outputs inputs"]) -> Array:
    return jax.vmap(dense, (2, 0), 2)(x, weight)


def gated(both: Float[Array, "batch tokens 2 width"], activation: Callable[[Array], Array]) -> Array:
    """The second half times the activation of the first."""
    return (activation(both[:, :, 0].astype(jnp.float32)) * both[:, :, 1].astype(jnp.float32)).astype(both.dtype)


def finished(y: Array, gate: Callable[[Array, Array], Array] | None, in_parts: bool) -> Array:
    """A product as its op returns it.

    A `gate` makes one of its two halves. `in_parts` gives it a first axis, for the caller to add up: a kernel that
    splits the inputs among its blocks then needs no second launch.
    """
    if gate is not None:
        y = gate(y[:, :, 0].astype(jnp.float32), y[:, :, 1].astype(jnp.float32)).astype(y.dtype)
    return y[None] if in_parts else y


def dense_op(x: Array, weight: Array, *, gate: Callable[..., Array] | None = None, in_parts: bool = False) -> Array:
    return finished(dense(x, weight), gate, in_parts)


def added_up(parts: Float[Array, "parts *shape"]) -> Float[Array, "*shape"]:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def narrow_dense(x: Float[Array, "batch tokens *inputs"], weight: Float[Array, "..."]) -> Array:
    """`dense`, for few outputs. With few rows too, only cutting it along the inputs can fill a GPU."""
    size, rows = math.prod(x.shape[2:]), x.shape[0] * x.shape[1]
    cuts = math.gcd(size // math.gcd(size, 128), 32) if rows <= 256 else 1
    if cuts == 1:
        return dense(x, weight)
    parts = einsum32("tci,oci->cto", x.reshape(rows, cuts, -1), weight.reshape(-1, cuts, size // cuts))
    return parts.sum(0).astype(x.dtype).reshape(*x.shape[:2], *weight.shape[: 2 - x.ndim])
