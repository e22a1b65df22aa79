"""Each head's inputs times a part of its own matrix. See `jaxserve.kernels.attention.latent.by_head`.

cuBLAS would need that part as an array of its own, and gives the result with the heads first. Both cost a copy.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.triton import launch


@triton.jit
def by_head_kernel(
    x,
    weight,
    needed,
    out,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    X_WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    BACKWARDS: tl.constexpr,
    SKIPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    head, m = tl.program_id(1), tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    if SKIPS:  # noqa: SIM102
        if tl.max(tl.load(needed + m, m < TOKENS, 0)) == 0:
            return
    n, rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], (m * HEADS + head).to(tl.int64)[:, None]
    own, live = weight + head * HEAD_SIZE + FIRST, (m < TOKENS)[:, None]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, K, BLOCK_K):
        k = done + tl.arange(0, BLOCK_K)
        block = tl.load(x + rows * X_WIDTH + k[None, :], live & (k < K)[None, :], 0.0)
        cells = own + (k[:, None] * N + n if BACKWARDS else n * K + k[:, None])
        acc = tl.dot(block, tl.load(cells, (k < K)[:, None] & (n < N), 0.0), acc, input_precision=PRECISION)
    tl.store(out + rows * N + n, acc.to(out.dtype.element_ty), live & (n < N))


def by_head(
    x: Array, weight: Array, needed: Array | None, *, rows: range, backwards: bool, tile: Mapping[str, int]
) -> Array:
    (tokens, heads, width), (_, height, rank) = x.shape, weight.shape
    n, k = (rank, len(rows)) if backwards else (len(rows), rank)
    block_n, block_k = (
        min(tile[name], max(triton.next_power_of_2(size), 16)) for name, size in (("block_n", n), ("block_k", k))
    )
    return launch.launch(
        by_head_kernel,
        (x, weight, x if needed is None else needed.astype(jnp.int32)),
        outputs=(jax.ShapeDtypeStruct((tokens, heads, n), x.dtype),),
        grid=(triton.cdiv(n, block_n), heads, triton.cdiv(tokens, tile["block_m"])),
        warps=tile["warps"],
        stages=tile["stages"],
        TOKENS=tokens,
        HEADS=heads,
        N=n,
        K=k,
        X_WIDTH=width,
        HEAD_SIZE=height * rank,
        FIRST=rows.start * rank,
        BACKWARDS=backwards,
        SKIPS=needed is not None,
        PRECISION=launch.precision_of(x),
        BLOCK_M=tile["block_m"],
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )[0]
