"""The product and the sum of `jaxserve.kernels.fixed_order`. One program adds up all of an element, in order.

The number of rows is read from memory, so that it cannot change how a kernel is compiled.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.kernels.triton import launch

_SUM_BLOCK = 4096
_BAND = 8


@triton.jit
def fixed_product_kernel(
    x,
    matrices,
    count,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Programs go down a band of tiles before they go across, so that both operands stay in L2.
    rows, entry = tl.load(count), tl.program_id(1).to(tl.int64)
    first = tl.program_id(0) // (BAND * tl.cdiv(N, BLOCK_N)) * BAND
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, BAND)
    within = tl.program_id(0) % (BAND * tl.cdiv(N, BLOCK_N))
    m = ((first + within % height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = within // height * BLOCK_N + tl.arange(0, BLOCK_N)

    k = tl.arange(0, BLOCK_K)[None, :]
    a, b = x + (entry * rows + m) * K + k, matrices + (entry * N + n % N)[:, None] * K + k
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, K, BLOCK_K):
        inside = k < (K - done if K % BLOCK_K else BLOCK_K)
        block = tl.load(a + done, (m < rows) & inside, 0.0)
        acc = tl.dot(block, tl.trans(tl.load(b + done, inside, 0.0)), acc, input_precision=PRECISION)
    tl.store(out + (entry * rows + m) * N + n[None, :], acc.to(out.dtype.element_ty), (m < rows) & (n < N)[None, :])


def fixed_product(rows: Array, matrices: Array, dtype: DTypeLike, *, tile: Mapping[str, int]) -> Array:
    (batch, count, k), n = rows.shape, matrices.shape[1]
    return launch.launch(
        fixed_product_kernel,
        (rows, matrices, jnp.full(1, count, jnp.int32)),
        outputs=(jax.ShapeDtypeStruct((batch, count, n), dtype),),
        grid=(triton.cdiv(count, tile["block_m"]) * triton.cdiv(n, tile["block_n"]), batch),
        warps=tile["warps"],
        stages=tile["stages"],
        N=n,
        K=k,
        PRECISION=launch.precision_of(rows),
        BAND=_BAND,
        BLOCK_M=tile["block_m"],
        BLOCK_N=tile["block_n"],
        BLOCK_K=tile["block_k"],
    )[0]


@triton.jit
def fixed_sum_kernel(x, count, out, SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    m, n = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    live = m < tl.load(count)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, SIZE, BLOCK_N):
        acc += tl.load(x + m.to(tl.int64)[:, None] * SIZE + done + n, live[:, None] & (done + n < SIZE), 0.0)
    tl.store(out + m, tl.sum(acc, 1), live)


def fixed_sum(rows: Array) -> Array:
    count, size = rows.shape
    block_n = min(triton.next_power_of_2(size), _SUM_BLOCK)
    return launch.launch(
        fixed_sum_kernel,
        (rows, jnp.full(1, count, jnp.int32)),
        outputs=(jax.ShapeDtypeStruct((count,), jnp.float32),),
        grid=(triton.cdiv(count, _SUM_BLOCK // block_n),),
        warps=8,
        SIZE=size,
        BLOCK_M=_SUM_BLOCK // block_n,
        BLOCK_N=block_n,
    )[0]
