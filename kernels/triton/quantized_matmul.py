"""Dense and grouped products with quantized weights. See `jaxserve.kernels.quantized` and `jaxserve.kernels.experts`.

A block of the inputs never crosses a group, so its product is scaled once, in float32. With few rows the weights are
widened, and the activations stay as they are. With many, FP8 weights meet activations that were quantized for the step.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.experts import Groups
from jaxserve.kernels.quantized import LEVELS, Quantized, quantize_rows
from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.eight_bit import from_pool, widen


@triton.jit
def _product(
    block,
    weights,
    scales,
    extra,
    rows,
    done,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`block` times the same inputs of `rows` of the weights, scaled."""
    group = rows * (K // GROUP) + done // GROUP
    scale = from_pool(tl.load(scales + group), tl.float32).to(tl.float32)
    EACH: tl.constexpr = 2 if KIND == "uint4" or KIND == "fp4" or KIND == "nf4" else 1
    k = tl.arange(0, BLOCK_K // EACH)[None, :]
    inside = k < ((K - done) // EACH if K % BLOCK_K else BLOCK_K)
    bits = tl.load(weights + rows[:, None] * (K // EACH) + done // EACH + k, inside, 0)
    if block.dtype == tl.uint8:
        product = tl.dot(block.to(tl.float8e4nv, bitcast=True), tl.trans(bits.to(tl.float8e4nv, bitcast=True)))
    else:
        if EACH == 1:
            numbers = widen(bits, block.dtype, KIND)
        else:
            codes = tl.interleave(bits & 15, bits >> 4)
            if KIND == "uint4":
                numbers = codes.to(tl.float32) - tl.load(extra + group).to(tl.float32)[:, None]
            elif KIND == "nf4":
                numbers = tl.load(extra + codes.to(tl.int32))
            else:  # As an FP8 byte, the code is 64 times too small.
                numbers = widen(((codes & 8) << 4) | ((codes & 7) << 2), tl.float32, "fp8") * 64
                scale *= tl.load(extra + rows)
        product = tl.dot(block, tl.trans(numbers.to(block.dtype)), input_precision=PRECISION)
    return product * scale[None, :]


@triton.jit
def quantized_matmul_kernel(
    x,
    x_scales,
    weights,
    scales,
    extra,
    rows,
    tile_experts,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    FP8_INPUTS: tl.constexpr,
    GROUPED: tl.constexpr,
    GATED: tl.constexpr,
    GATHER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    if GROUPED:  # Neighbouring programs share a tile, and then an expert.
        tile, column = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    else:  # They share a few tiles and a few columns, so that both operands stay in L2.
        band = tl.program_id(0) // (8 * tl.cdiv(N, BLOCK_N)) * 8
        height, place = tl.minimum(tl.cdiv(M, BLOCK_M) - band, 8), tl.program_id(0) % (8 * tl.cdiv(N, BLOCK_N))
        tile, column = band + place % height, place // height
    m, n = tile * BLOCK_M + tl.arange(0, BLOCK_M), column * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.load(tile_experts + tile) if GROUPED else tile * 0
    tokens = tl.load(rows + m) if GROUPED else tl.where(m < M, m, -1)
    if expert < 0:
        return

    live = (tokens >= 0)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    sources = (tokens if GATHER else m).to(tl.int64)[:, None]
    matrix_rows = expert.to(tl.int64) * (N * (1 + GATED)) + n % N
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    values = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, K, BLOCK_K):
        inside = k < (K - done if K % BLOCK_K else BLOCK_K)
        block = tl.load(x + sources * K + k + done, live & inside, 0)
        own = tl.load(x_scales + sources * (K // BLOCK_K) + done // BLOCK_K, live, 0.0) if FP8_INPUTS else 1.0
        acc += _product(block, weights, scales, extra, matrix_rows, done, K, GROUP, KIND, PRECISION, BLOCK_K) * own
        if GATED:
            values += (
                _product(block, weights, scales, extra, matrix_rows + N, done, K, GROUP, KIND, PRECISION, BLOCK_K) * own
            )
    if GATED:
        acc = acc / (1 + tl.exp(-acc)) * values
    tl.store(out + m.to(tl.int64)[:, None] * N + n[None, :], acc.to(out.dtype.element_ty), live & (n < N)[None, :])


def quantized_dense(x: Array, weight: Quantized, *, tile: Mapping[str, Any]) -> Array:
    """The same function as `jaxserve.kernels.quantized.quantized_dense`."""
    matrix = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), weight)
    y = grouped_matmul(x.reshape(-1, weight.shape[-1]), matrix, None, gather=False, tile=tile)
    return y.reshape(*x.shape[:2], *weight.shape[:-1])


def grouped_matmul(
    x: Array, weights: Quantized, groups: Groups | None, *, gather: bool, tile: Mapping[str, Any]
) -> Array:
    """The same function as `jaxserve.kernels.experts.grouped_matmul`. Without `groups`, one matrix for every row."""
    *_, n, k = weights.shape
    gated, m = weights.ndim == 4, len(x if groups is None else groups.rows)
    block_n = tile["block_n"] // (1 + gated)
    block_k = tile["block_k"] if weights.group == k else math.gcd(tile["block_k"], weights.group)
    native = weights.kind == "fp8" and tile.get("native_fp8", False)
    fp8_inputs = native and tile.get("fp8_inputs", False) and k % block_k == 0 and block_k >= 32
    inputs = quantize_rows(x, block_k) if fp8_inputs else None
    unused = weights.scales
    extra = jnp.array(LEVELS["nf4"], jnp.float32) if weights.extra is None else weights.extra
    extra = extra if weights.outer is None else weights.outer
    return launch.launch(
        quantized_matmul_kernel,
        (
            *((x, unused) if inputs is None else (inputs.values, inputs.scales)),
            *(weights.values, weights.scales, extra),
            *((unused, unused) if groups is None else (groups.rows, groups.tile_experts)),
        ),
        outputs=(jax.ShapeDtypeStruct((m, n), x.dtype),),
        grid=(triton.cdiv(m, tile["block_m"]) * triton.cdiv(n, block_n),),
        warps=tile["warps"],
        stages=tile["stages"],
        M=m if groups is None else 0,
        N=n,
        K=k,
        GROUP=weights.group,
        KIND="native" if native else weights.kind,
        FP8_INPUTS=fp8_inputs,
        GROUPED=groups is not None,
        GATED=int(gated),
        GATHER=gather,
        PRECISION=launch.precision_of(x),
        BLOCK_M=tile["block_m"],
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )[0]
