"""The grouped matmul, with the gradients of its rows and its weights. See `jaxserve.kernels.experts`.

The rows' gradient is the same product with each matrix transposed. That of an expert's weights adds up its own tiles.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.experts import SILU, Gate, Groups
from jaxserve.kernels.quantized import Weight, as_floats
from jaxserve.kernels.triton import experts, launch

type _Tile = tuple[tuple[str, int], ...]


@triton.jit
def weight_gradient_kernel(
    x, d_out, edges, d_weights, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, BLOCK_M: tl.constexpr
):
    """An expert's rows lie between two `edges`. Both operands are 0 in padding."""
    expert = tl.program_id(2)
    k, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for row in range(tl.load(edges + expert), tl.load(edges + expert + 1), BLOCK_M):
        m = (row + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        given = tl.load(d_out + m * N + n[None, :], (n < N)[None, :], 0.0)
        acc = tl.dot(tl.trans(given), tl.load(x + m * K + k[None, :], (k < K)[None, :], 0.0), acc)
    cells = d_weights + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(cells, acc, (n < N)[:, None] & (k < K)[None, :])


def _without_padding(rows: Array, groups: Groups) -> Array:
    return jnp.where(groups.rows[:, None] >= 0, rows, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(tile: _Tile, rows: Array, weights: Array, groups: Groups) -> Array:
    return _without_padding(experts.grouped_matmul(rows, weights, groups, gather=False, tile=dict(tile)), groups)


def _backward(tile: _Tile, saved: Any, d_out: Array) -> tuple[Array, Array, None]:
    (rows, weights, groups), settings = saved, dict(tile)
    (count, n, k), owners = weights.shape, groups.tile_experts
    tiles_before = ((owners >= 0) & (owners < jnp.arange(count + 1)[:, None])).sum(1, dtype=jnp.int32)
    [d_weights] = launch.launch(
        weight_gradient_kernel,
        (_without_padding(rows, groups), _without_padding(d_out, groups), tiles_before * settings["block_m"]),
        outputs=(jax.ShapeDtypeStruct(weights.shape, weights.dtype),),
        grid=(*(triton.cdiv(size, settings["block_weights"]) for size in (k, n)), count),
        warps=settings["warps"],
        stages=settings["stages"],
        N=n,
        K=k,
        BLOCK=settings["block_weights"],
        BLOCK_M=min(settings["block_m"], 64),
    )
    return _product(tile, d_out, weights.mT, groups), d_weights, None


_product.defvjp(lambda tile, *inputs: (_product(tile, *inputs), inputs), _backward)


def grouped_matmul(
    x: Array,
    weights: Weight,
    groups: Groups,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: Array | None = None,
    tile: Mapping[str, int],
) -> Array:
    """The same function as `jaxserve.kernels.experts.grouped_matmul`. Every row that is not used must be -1."""
    rows = x.at[groups.rows].get(mode="fill", fill_value=0, wrap_negative_indices=False) if gather else x
    matrices = as_floats(weights, x.dtype).astype(x.dtype).reshape(len(weights), -1, x.shape[1])
    y = _product(tuple(tile.items()), rows, matrices, groups)
    if weights.ndim < 4:
        return y
    halves = y.reshape(len(groups.tile_experts), -1, 2, weights.shape[2]).astype(jnp.float32)
    halves = halves if bias is None else halves + bias[groups.tile_experts][:, None]
    return gate(halves[:, :, 0], halves[:, :, 1]).astype(x.dtype).reshape(len(y), -1)
