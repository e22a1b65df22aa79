"""Sorting (token, expert) pairs into tiles, and the grouped matmul over them. See `jaxserve.kernels.experts`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.experts import SILU, Gate, Groups, count_tiles
from jaxserve.kernels.triton import launch

_COPIED_BYTES = 2**14


@triton.jit
def sort_pairs_kernel(
    chosen,
    rows,
    tile_experts,
    places,
    PAIRS: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program for each expert, and one more for the pairs of no expert. Each counts all pairs, so none waits."""
    expert = tl.program_id(0)
    lane, bins = tl.arange(0, BLOCK), tl.arange(0, BINS)
    sizes = tl.zeros([BINS], tl.int32)
    for done in range(0, PAIRS, BLOCK):
        ids = tl.load(chosen + done + lane, done + lane < PAIRS, -1)
        sizes += tl.histogram(tl.where((ids >= 0) & (ids < EXPERTS), ids, EXPERTS), BINS)
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(sizes, TILE_ROWS), 0))
    size = tl.sum(tl.where(bins == expert, sizes, 0))
    routed = expert < EXPERTS

    end_tile = tl.where(routed, first_tile + tl.cdiv(size, TILE_ROWS), TILES)
    for done in range(first_tile, end_tile, BLOCK):
        tl.store(tile_experts + done + lane, tl.where(routed, expert, -1) + 0 * lane, done + lane < end_tile)
    if size > 0:
        place = first_tile * TILE_ROWS
        padding = place + size + tl.arange(0, TILE_ROWS)
        tl.store(rows + padding, -1, padding < tl.where(routed, end_tile * TILE_ROWS, 0))
        for done in range(0, PAIRS, BLOCK):
            pair = done + lane
            ids = tl.load(chosen + pair, pair < PAIRS, -1)
            mine = (tl.where((ids >= 0) & (ids < EXPERTS), ids, EXPERTS) == expert) & (pair < PAIRS)
            row = place + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(places + pair, tl.where(routed, row, -1), mine)
            tl.store(rows + row, pair // CHOICES, mine & (ids >= 0) & (ids < EXPERTS))
            place += tl.sum(mine.to(tl.int32))


def sort_pairs(chosen: Array, experts: int, tile_rows: int) -> Groups:
    tiles = count_tiles(chosen.size, experts, tile_rows)
    block = min(max(triton.next_power_of_2(chosen.size), 32), 2048)
    results = launch.launch(
        sort_pairs_kernel,
        (chosen,),
        outputs=[jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((tiles * tile_rows,), (tiles,), chosen.shape)],
        grid=(experts + 1,),
        warps=min(max(block // 128, 1), 16),
        PAIRS=chosen.size,
        CHOICES=chosen.shape[1],
        EXPERTS=experts,
        TILES=tiles,
        TILE_ROWS=tile_rows,
        BINS=max(triton.next_power_of_2(experts + 1), 32),
        BLOCK=block,
    )
    return Groups(*results)


@triton.jit
def sorted_rows_kernel(
    x,
    rows,
    tile_experts,
    out,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens, k = tl.maximum(tl.load(rows + m), 0).to(tl.int64), tl.arange(0, BLOCK_K)[None, :]
    if tl.load(tile_experts + tl.program_id(0) * BLOCK_M // TILE_ROWS) >= 0:
        tl.store(out + m.to(tl.int64) * WIDTH + k, tl.load(x + tokens * WIDTH + k, k < WIDTH), k < WIDTH)


def sorted_rows(x: Array, groups: Groups) -> Array:
    """`x[groups.rows]`, but only in the tiles that are used."""
    count, width, block_k = len(groups.rows), x.shape[1], triton.next_power_of_2(x.shape[1])
    tile_rows = count // len(groups.tile_experts)
    block_m = math.gcd(max(_COPIED_BYTES // (block_k * x.dtype.itemsize), 1), tile_rows)
    return launch.launch(
        sorted_rows_kernel,
        (x, groups.rows, groups.tile_experts),
        outputs=(jax.ShapeDtypeStruct((count, width), x.dtype),),
        grid=(count // block_m,),
        warps=8,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
    )[0]


@triton.jit
def activated(gate, up, bias, N: tl.constexpr, GATE: tl.constexpr, BIASED: tl.constexpr):
    """`jaxserve.kernels.experts.Gate`, from `gate_constants`. `bias` points to the gate's, and `N` later lie up's."""
    if BIASED:
        gate, up = gate + tl.load(bias).to(tl.float32), up + tl.load(bias + N).to(tl.float32)
    if GATE[3] > 0:
        gate, up = tl.minimum(gate, GATE[3]), tl.maximum(tl.minimum(up, GATE[3]), -GATE[3])
    logit = gate * GATE[0]
    if GATE[1] != 0:
        logit += GATE[1] * gate * gate * gate
    if GATE[2] != 0:
        up += GATE[2]
    return gate / (1 + tl.exp(-logit)) * up


def gate_constants(gate: Gate, bias: Array | None) -> dict[str, Any]:
    return {"GATE": (gate.slope, gate.cubic, gate.shift, gate.limit or 0.0), "BIASED": bias is not None}


@triton.jit
def grouped_matmul_kernel(
    x,
    weights,
    bias,
    rows,
    tile_experts,
    out,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    BIASED: tl.constexpr,
    GATHER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Neighbouring programs share a tile and then an expert, so both stay in L2.
    tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    expert = tl.load(tile_experts + tile)
    tokens = tl.load(rows + m)
    if expert < 0 or expert >= EXPERTS:
        return

    live = (tokens >= 0)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    a = x + (tokens if GATHER else m).to(tl.int64)[:, None] * K + k
    b = weights + expert.to(tl.int64) * (N * K * (1 + GATED)) + (n % N)[:, None] * K + k
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    values = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, K, BLOCK_K):
        inside = k < (K - done if K % BLOCK_K else BLOCK_K)
        block = tl.load(a + done, live & inside, 0.0)
        acc = tl.dot(block, tl.trans(tl.load(b + done, inside, 0.0)), acc, input_precision=PRECISION)
        if GATED:
            values = tl.dot(block, tl.trans(tl.load(b + N * K + done, inside, 0.0)), values, input_precision=PRECISION)
    if GATED:
        acc = activated(acc, values, bias + expert * (2 * N) + (n % N)[None, :], N, GATE, BIASED)
    tl.store(out + m.to(tl.int64)[:, None] * N + n[None, :], acc.to(out.dtype.element_ty), live & (n < N)[None, :])


def grouped_matmul(
    x: Array,
    weights: Array,
    groups: Groups,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: Array | None = None,
    tile: Mapping[str, int],
) -> Array:
    """The same function as `jaxserve.kernels.experts.grouped_matmul`.

    `block_n` counts a gate's rows and its values'.
    """
    *_, n, k = weights.shape
    gated = weights.ndim == 4
    block_n = tile["block_n"] // (1 + gated)
    return launch.launch(
        grouped_matmul_kernel,
        (x, weights, x if bias is None else bias, groups.rows, groups.tile_experts),
        outputs=(jax.ShapeDtypeStruct((len(groups.rows), n), x.dtype),),
        grid=(len(groups.tile_experts) * triton.cdiv(n, block_n),),
        warps=tile["warps"],
        stages=tile["stages"],
        EXPERTS=len(weights),
        N=n,
        K=k,
        GATED=int(gated),
        **gate_constants(gate, bias),
        GATHER=gather,
        PRECISION=launch.precision_of(x),
        BLOCK_M=len(groups.rows) // len(groups.tile_experts),
        BLOCK_N=block_n,
        BLOCK_K=tile["block_k"],
    )[0]
