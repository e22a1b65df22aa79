"""Dense and grouped products with quantized weights. See `jaxserve.kernels.quantized` and `jaxserve.kernels.experts`.

The weights are the left operand, since only that one can reach the tensor cores from registers, and the right one may
be as narrow as the batch. A single row needs no tensor cores.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.experts import SILU, Gate, Groups
from jaxserve.kernels.quantized import Quantized
from jaxserve.kernels.triton import launch, unpack
from jaxserve.kernels.triton.experts import activated, gate_constants
from jaxserve.kernels.triton.unpack import load_weights, widened


@triton.jit
def _add_product(
    acc,
    block,
    values,
    scales,
    extra,
    outer,
    rows,
    done,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    UNPACK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`block` is `[tokens, inputs]`."""
    numbers, scale, offset = load_weights(
        values, scales, extra, outer, rows, done, K, GROUP, RUN, UNPACK, STEP, BLOCK_K
    )
    if block.shape[0] == 1:  # Only neighbours, which one thread holds, are added up here.
        RUNS: tl.constexpr = BLOCK_K // 16
        row = block.to(tl.float32)
        acc += tl.sum((numbers * row).reshape(acc.shape[0], RUNS, 16), 2) * widened(scale, RUNS)
        acc -= tl.sum(row.reshape(1, RUNS, 16), 2) * widened(offset, RUNS)
    elif NATIVE_FP8 and STEP == BLOCK_K and block.shape[0] <= 32:
        # There are fewer results to scale than weights.
        acc += tl.dot(numbers.to(block.dtype), tl.trans(block), input_precision=PRECISION) * scale
    else:
        weights = numbers * widened(scale, BLOCK_K) - widened(offset, BLOCK_K)
        acc = tl.dot(weights.to(block.dtype), tl.trans(block), acc, input_precision=PRECISION)
    return acc


@triton.jit
def quantized_matmul_kernel(
    x,
    values,
    scales,
    extra,
    outer,
    bias,
    rows,
    tile_experts,
    out,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
    UNPACK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    GROUPED: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    BIASED: tl.constexpr,
    GATHER: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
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
    if expert < 0 or expert >= EXPERTS:
        return

    live = tokens >= 0
    sources = tl.where(live, tokens if GATHER else m, 0).to(tl.int64)
    own = expert.to(tl.int64) * (N * (1 + GATED)) + n % N
    acc = tl.zeros([BLOCK_N, BLOCK_K // 16 if BLOCK_M == 1 else BLOCK_M], tl.float32)
    up = acc
    for offset in tl.range(0, SPAN, BLOCK_K, num_stages=STAGES, loop_unroll_factor=UNROLL):
        done = tl.multiple_of(tl.program_id(1) * SPAN + offset, BLOCK_K)
        k = done + tl.arange(0, BLOCK_K)[None, :]
        block = tl.load(x + sources[:, None] * K + k, live[:, None] & (k < K) if K % BLOCK_K else live[:, None], 0)
        acc = _add_product(
            acc,
            block,
            values,
            scales,
            extra,
            outer,
            own,
            done,
            K,
            GROUP,
            RUN,
            UNPACK,
            NATIVE_FP8,
            STEP,
            PRECISION,
            BLOCK_K,
        )
        if GATED:
            up = _add_product(
                up,
                block,
                values,
                scales,
                extra,
                outer,
                own + N,
                done,
                K,
                GROUP,
                RUN,
                UNPACK,
                NATIVE_FP8,
                STEP,
                PRECISION,
                BLOCK_K,
            )
    if BLOCK_M == 1:
        acc, up = tl.sum(acc, 1)[:, None], tl.sum(up, 1)[:, None]
    if GATED:
        acc = activated(acc, up, bias + own[:, None], N, GATE, BIASED)
    places = (tl.program_id(1) * M + m).to(tl.int64)[None, :] * N + n[:, None]
    tl.store(out + places, acc.to(out.dtype.element_ty), live[None, :] & (n < N)[:, None])


def quantized_dense(x: Array, weight: Quantized, *, tile: Mapping[str, Any]) -> Array:
    """`weight` is a matrix."""
    return grouped_matmul(x, weight, None, gather=False, tile=tile)


def grouped_matmul(
    x: Array,
    weights: Quantized,
    groups: Groups | None,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: Array | None = None,
    tile: Mapping[str, Any],
) -> Array:
    """The same function as `jaxserve.kernels.experts.grouped_matmul`. Without `groups`, one matrix for every row.

    A dense product that would have fewer than the tile's `programs` is also split along its inputs. The tile's
    `ungated` has what differs for a product without a gate, such as the second of an expert's.
    """
    *_, n, k = weights.shape
    gated, m = weights.ndim == 4, len(x if groups is None else groups.rows)
    tile = tile if gated else {**tile, **tile.get("ungated", {})}
    block_m = tile["block_m"] if groups is None else m // len(groups.tile_experts)
    block_n, block_k = tile["block_n"] // (1 + gated), min(tile["block_k"], max(triton.next_power_of_2(k), 32))
    native, looks_up = weights.format.native_fp8 and tile["has_fp8"], weights.format.triton_table is not None
    programs, blocks = triton.cdiv(m, block_m) * triton.cdiv(n, block_n), triton.cdiv(k, block_k)
    wanted = 1 if groups is not None else max(tile.get("programs", 1) // programs, 1)
    splits = max(count for count in range(1, min(wanted, 8) + 1) if blocks % count == 0)
    unused = weights.scales
    [parts] = launch.launch(
        quantized_matmul_kernel,
        (
            x,
            *unpack.arrays(weights),
            unused if bias is None else bias,
            *((unused, unused) if groups is None else (groups.rows, groups.tile_experts)),
        ),
        outputs=(jax.ShapeDtypeStruct((splits, m, n), x.dtype if splits == 1 else jnp.float32),),
        grid=(programs, splits),
        warps=tile["warps"],
        stages=tile["stages"],
        EXPERTS=1 if groups is None else len(weights),
        M=m if groups is None else 0,
        N=n,
        SPAN=blocks // splits * block_k,
        **unpack.constants(weights, block_k, native=native),
        NATIVE_FP8=native,
        GROUPED=groups is not None,
        GATED=int(gated),
        **gate_constants(gate, bias),
        GATHER=gather,
        PRECISION=launch.precision_of(x),
        STAGES=1 if looks_up else tile["stages"],  # A table would be copied ahead for every weight.
        UNROLL=tile.get("unroll", 1),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    # A sum of slices joins whatever reads the result, where a reduction would be a launch of its own.
    return sum(parts[1:], parts[0]).astype(x.dtype)
