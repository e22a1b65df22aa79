"""Sparse MLA: the indexer's scores, its choice, and attention over that. See `jaxserve.kernels.attention.sparse`.

Each token has its own keys, so a program takes one token, and multiplies them with all of that token's heads.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.attention.sparse import NONE, contexts
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.splits import NO_SCORE, accumulate, entry_rows
from jaxserve.kernels.triton.unpack import from_pool

_NONE, _LEAST = tl.constexpr(NONE), tl.constexpr(-(2**31))
_SCORES_AT_ONCE = 2**25


@triton.jit
def index_scores_kernel(
    q,
    weights,
    table_rows,
    seen,
    pool,
    page_table,
    ranks,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """A token's programs take its blocks of keys in turn. A score is written as an integer that sorts as it does.

    The keys are the product's rows, so that the sum over the heads stays within four threads.
    """
    token = tl.program_id(1).to(tl.int64)
    end, table = tl.load(seen + token), page_table + tl.load(table_rows + token) * TABLE_WIDTH
    heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, DIM)[None, :]
    queries = tl.trans(tl.load(q + (token * HEADS + heads[:, None]) * DIM + dims, heads[:, None] < HEADS, 0.0))
    gains = tl.load(weights + token * HEADS + heads, heads < HEADS, 0.0)[None, :]
    for key in range(tl.program_id(0) * BLOCK_N, end, tl.num_programs(0) * BLOCK_N):
        keys = key + tl.arange(0, BLOCK_N)
        live = keys < end
        entries = tl.load(pool + entry_rows(table, key, live, PAGE, BLOCK_N)[:, None] * DIM + dims, live[:, None], 0.0)
        scores = tl.sum(tl.maximum(tl.dot(entries, queries, input_precision=PRECISION), 0.0) * gains, 1)
        bits = scores.to(tl.int32, bitcast=True)
        tl.store(ranks + token * (TABLE_WIDTH * PAGE) + keys, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), live)


@triton.jit
def _edge(first, ranks, end, low, enough, TOP_K: tl.constexpr):
    """Halves a range until at most `enough` ranks reach it, but no fewer than `TOP_K`; or until it has one value.

    The ranks are the `first` block and those after it, and none is below `low`. Returns the range's least and greatest
    value, and how many ranks are above it.
    """
    BLOCK: tl.constexpr = first.shape[0]
    lanes, low, reaching, above = tl.arange(0, BLOCK), low.to(tl.int64), end, 0
    high = tl.where(end > BLOCK, 2**31 - 1, tl.max(first)).to(tl.int64)
    while (reaching > enough) & (low < high):
        middle = (low + high + 1) >> 1
        counts = (first >= middle.to(tl.int32)).to(tl.int32)
        for key in range(BLOCK, end, BLOCK):
            counts += (tl.load(ranks + key + lanes, key + lanes < end, _LEAST) >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(counts)
        if count >= TOP_K:
            low, reaching = middle, count
        else:
            high, above = middle - 1, count
    return low.to(tl.int32), high.to(tl.int32), above


@triton.jit
def _narrow_down(ranks, keys, end, TOP_K: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    """Moves the ranks that may be chosen to the front, with their `keys`. Returns how many they are, and their floor.

    Of `BLOCK` interleaved groups, `TOP_K` have a rank at or above the floor, so no lower one can be chosen.
    """
    lanes, tops = tl.arange(0, BLOCK), tl.full((BLOCK,), _LEAST, tl.int32)
    for key in tl.range(0, end, BLOCK, loop_unroll_factor=4):
        tops = tl.maximum(tops, tl.load(ranks + key + lanes, key + lanes < end, _LEAST))
    least, groups = tl.min(tops) if BLOCK >= TOP_K else tl.full((), _LEAST, tl.int32), tl.minimum(end, BLOCK)
    floor = _edge(tops, ranks, groups, least, TOP_K + TOP_K // 8, TOP_K)[0]
    wide = tl.arange(0, WIDE)
    kept, coming = 0, tl.load(ranks + wide, wide < end, _LEAST)
    for key in range(0, end, WIDE):
        own, coming = coming, tl.load(ranks + key + WIDE + wide, key + WIDE + wide < end, _LEAST)
        stays = (own >= floor) & (key + wide < end)
        places = kept + tl.cumsum(stays.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(ranks + places, own, stays)
        tl.store(keys + places, key + wide, stays)
        kept += tl.sum(stays.to(tl.int32))
    tl.debug_barrier()
    return kept, floor


@triton.jit
def select_kernel(
    table_rows,
    seen,
    page_table,
    ranks,
    keys,
    out,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Finds the lowest rank that is chosen, and then collects the addresses in one pass."""
    token = tl.program_id(0).to(tl.int64)
    table, out = page_table + tl.load(table_rows + token) * TABLE_WIDTH, out + token * TOP_K
    ranks, keys = ranks + token * (TABLE_WIDTH * PAGE), keys + token * (TABLE_WIDTH * PAGE)
    end, floor = _narrow_down(ranks, keys, tl.load(seen + token), TOP_K, BLOCK, WIDE)
    front = tl.load(ranks + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < end, _LEAST)
    low, high, above = _edge(front, ranks, end, floor, TOP_K, TOP_K)
    taken, ties = 0, TOP_K - above
    for done in range(0, end, BLOCK):
        lanes = done + tl.arange(0, BLOCK)
        own, key = tl.load(ranks + lanes, lanes < end, _LEAST), tl.load(keys + lanes, lanes < end, 0)
        tied = (own >= low) & (own <= high) & (lanes < end)
        chosen = (own > high) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        places = taken + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(out + places, tl.load(table + key // PAGE, chosen, 0) * PAGE + key % PAGE, chosen & (places < TOP_K))
        taken, ties = taken + tl.sum(chosen.to(tl.int32)), ties - tl.sum(tied.to(tl.int32))
    for first in range(taken, TOP_K, BLOCK):
        places = first + tl.arange(0, BLOCK)
        tl.store(out + places, tl.full((BLOCK,), _NONE, tl.int32), places < TOP_K)


def select_tokens(
    q: Array, weights: Array, pool: Array, batch: PagedBatch, *, top_k: int, tile: Mapping[str, int]
) -> Array:
    (tokens, heads, dim), table = q.shape, batch.page_table
    sizes: dict[str, Any] = {"PAGE": pool.shape[1], "TABLE_WIDTH": table.shape[1]}
    width = math.prod(sizes.values())

    def some_tokens(q: Array, weights: Array, *context: Array) -> Array:
        [ranks] = launch.launch(
            index_scores_kernel,
            (q, weights, *context, pool, table),
            outputs=(jax.ShapeDtypeStruct((len(q), width), jnp.int32),),
            grid=(min(triton.cdiv(tile["programs"], len(q)), triton.cdiv(width, tile["block_n"])), len(q)),
            warps=tile["warps"],
            stages=tile["stages"],
            HEADS=heads,
            DIM=dim,
            PRECISION=launch.precision_of(q),
            BLOCK_HEADS=max(triton.next_power_of_2(heads), 16),
            BLOCK_N=tile["block_n"],
            **sizes,
        )
        return launch.launch(
            select_kernel,
            (*context, table),
            updated=(ranks,),
            outputs=[jax.ShapeDtypeStruct((len(q), size), jnp.int32) for size in (width, top_k)],
            grid=(len(q),),
            warps=tile["select_warps"],
            TOP_K=top_k,
            BLOCK=min(tile["select_block"], triton.next_power_of_2(width)),
            WIDE=min(tile["select_wide"], triton.next_power_of_2(width)),
            **sizes,
        )[-1]

    arrays, at_once = (q, weights, *contexts(batch, tokens)), max(_SCORES_AT_ONCE // width, 1)
    if tokens <= at_once:
        return some_tokens(*arrays)
    # Each token's scores are as wide as the longest context, so a long step takes its tokens in turns.
    padded = (jnp.pad(each, [(0, -tokens % at_once), *[(0, 0)] * (each.ndim - 1)]) for each in arrays)
    blocks = [each.reshape(-1, at_once, *each.shape[1:]) for each in padded]
    return jax.lax.map(lambda block: some_tokens(*block), blocks).reshape(-1, top_k)[:tokens]


@triton.jit
def sparse_attention_kernel(
    q_latent,
    q_rope,
    pool,
    addresses,
    counts,
    out,
    log_sums,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """The programs along the last axis take a token's blocks of keys in turn, and each leaves a result of its own."""
    token, heads = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rows, ranks, ropes = token * HEADS + heads, tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
    queries = tl.load(q_latent + rows * RANK + ranks, heads < HEADS, 0.0)
    rope_queries = tl.load(q_rope + rows * ROPE + ropes, heads < HEADS, 0.0)
    top, total = tl.full([BLOCK_M], NO_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc, end = tl.zeros([BLOCK_M, RANK], tl.float32), tl.load(counts + token)
    for key in range(tl.program_id(2) * BLOCK_N, end, tl.num_programs(2) * BLOCK_N):
        keys = key + tl.arange(0, BLOCK_N)
        live = keys < end
        entries = pool + tl.load(addresses + token * TOP_K + keys, live, 0).to(tl.int64)[:, None] * (RANK + ROPE)
        latents = from_pool(tl.load(entries + ranks, live[:, None], 0), queries.dtype)
        rope_keys = from_pool(tl.load(entries + RANK + ropes, live[:, None], 0), queries.dtype)
        scores = tl.dot(rope_queries, tl.trans(rope_keys), input_precision=PRECISION)
        scores = tl.where(
            live[None, :], tl.dot(queries, tl.trans(latents), scores, input_precision=PRECISION), float("-inf")
        )
        top, total, acc = accumulate(scores, latents, top, total, acc, SCALE, PRECISION)
    total, rows = tl.where(total == 0, 1.0, total), rows + tl.program_id(2) * tl.num_programs(1) * HEADS
    tl.store(out + rows * RANK + ranks, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), heads < HEADS)
    tl.store(log_sums + rows, (top + tl.log2(total))[:, None], heads < HEADS)


def sparse_attention(
    q_latent: Array, q_rope: Array, pool: Array, addresses: Array, *, scale: float, tile: Mapping[str, int]
) -> Array:
    tokens, heads, rank = q_latent.shape
    block_m = min(tile["block_m"], max(triton.next_power_of_2(heads), 16))
    programs = triton.cdiv(heads, block_m), tokens
    splits = max(min(tile["programs"] // math.prod(programs), addresses.shape[1] // (2 * tile["block_n"])), 1)
    parts, log_sums = launch.launch(
        sparse_attention_kernel,
        (q_latent, q_rope, pool, addresses, (addresses != NONE).sum(1, dtype=jnp.int32)),
        outputs=(
            jax.ShapeDtypeStruct((splits, *q_latent.shape), q_latent.dtype),
            jax.ShapeDtypeStruct((splits, tokens, heads, 1), jnp.float32),
        ),
        grid=(*programs, splits),
        warps=tile["warps"],
        stages=tile["stages"],
        HEADS=heads,
        RANK=rank,
        ROPE=q_rope.shape[-1],
        TOP_K=addresses.shape[1],
        SCALE=scale * math.log2(math.e),
        PRECISION=launch.precision_of(q_latent),
        BLOCK_M=block_m,
        BLOCK_N=tile["block_n"],
    )
    if splits == 1:
        return parts[0]
    return (parts * jax.nn.softmax(log_sums * math.log(2), axis=0)).sum(0).astype(q_latent.dtype)
