"""A block's result joins the residual stream, which is then normalised. See `jaxserve.kernels.store.add_norm`.

It lets the next kernel start at once, so that a product can fetch its weights while this one, and the one before, run.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.store import Norm

_WIDEST = 8192
"""A warpgroup holds a row in its registers."""


def declines(architecture: str, stream: Array) -> str | None:
    if (size := stream.shape[1]) % 128 or size > _WIDEST:
        return f"its rows of {size} are not a multiple of 128, up to {_WIDEST}"
    return hopper.declines(architecture, stream.dtype)


def add_norm(
    stream: Float[Array, "rows hidden"], parts: Float[Array, "parts rows hidden"], norm: Norm, *, waits_first: bool
) -> tuple[Array, Array]:
    """`waits_first` is for a weight that an earlier kernel may have written, as in a training step."""
    size, eps, offset = stream.shape[1], norm.eps, norm.offset
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=min(size // 128 & -(size // 128), 8))

    def wide(row: Any) -> Array:
        return plgpu.load(row, layout=layout, optimized=False).astype(jnp.float32)

    def body(stream: Any, parts: Any, weight: Any, joined: Any, normed: Any) -> None:
        row = jax.lax.axis_index("row")
        hopper.start_next_kernel()
        if waits_first:
            hopper.wait_for_earlier_kernels()
        gain = wide(weight) + offset
        if not waits_first:
            hopper.wait_for_earlier_kernels()
        rows = [stream.at[row], *(parts.at[part, row] for part in range(parts.shape[0]))]
        total = functools.reduce(operator.add, map(wide, rows)).astype(stream.dtype)
        joined[row] = total
        total = total.astype(jnp.float32)
        normed[row] = (total * jax.lax.rsqrt(jnp.sum(total * total) / size + eps) * gain).astype(stream.dtype)

    like = jax.ShapeDtypeStruct(stream.shape, stream.dtype)
    return hopper.kernel(body, (like, like), (), {"row": len(stream)}, warpgroups=1)(stream, parts, norm.weight)
