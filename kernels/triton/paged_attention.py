"""Paged grouped-query attention for decode, prefill and batches that mix them.

A program takes one work item (`work_plan.py`) and one KV head. The rows of its query tile are (token, head of the
group) pairs, so a key is read once for the whole group. Steps that are mostly decode use a short tile and split long
contexts; steps that are mostly prefill use a tall one.
"""

import math
from collections.abc import Callable, Mapping

import triton
import triton.language as tl
from jaxtyping import Array, Float

from jaxserve.kernels.attention.work_plan import plan_work, result_types
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.splits import (
    NO_SCORE,
    accumulate,
    entry_rows,
    item_number,
    merge_splits,
    read_item,
    store_result,
)
from jaxserve.kernels.triton.unpack import from_pool


@triton.jit
def paged_attention_kernel(
    q,
    pool,
    page_table,
    items,
    last_visible,
    sinks,
    out,
    partial,
    log_sums,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLIT: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    head = tl.program_id(0)
    index = tl.num_programs(1) - 1 - tl.program_id(1)  # The last items have the most keys: start them first.
    start, size, position, table, begin, end, splits = read_item(items, index, page_table, TABLE_WIDTH, BLOCK_N, SPLIT)
    if size == 0:
        return

    token = tl.arange(0, BLOCK_M) // GROUP
    heads = head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    rows = (start + token) * (KV_HEADS * GROUP) + heads
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    queries = tl.load(q + rows.to(tl.int64)[:, None] * DIM + dims, (token < size)[:, None] & (dims < DIM), 0.0)
    last = tl.load(last_visible + start + token, token < size, 0) if LOOKS_AHEAD else position + token
    columns = pool + head * 2 * DIM + dims

    top = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_DIM], tl.float32)
    if HAS_SINKS:  # Each of a tile's items takes an equal share of the sink, so that it counts once when they merge.
        top = tl.load(sinks + heads).to(tl.float32) * 1.4426950408889634
        total += 1.0 / splits

    if not SPLIT and not ONE_LOOP and WINDOW == 0 and DIM == BLOCK_DIM:
        # Every query of the tile sees these blocks whole, so they need no mask. This loop may round in another way.
        unmasked = tl.maximum(position + 1, 0) // BLOCK_N * BLOCK_N
        for key in range(0, unmasked, BLOCK_N):
            entries = columns + entry_rows(table, key, True, PAGE, BLOCK_N)[:, None] * (KV_HEADS * 2 * DIM)
            scores = tl.dot(queries, tl.trans(from_pool(tl.load(entries), queries.dtype)), input_precision=PRECISION)
            top, total, acc = accumulate(
                scores, from_pool(tl.load(entries + DIM), queries.dtype), top, total, acc, SCALE, PRECISION
            )
        begin = unmasked

    for key in range(begin, end, BLOCK_N):
        keys = key + tl.arange(0, BLOCK_N)
        live = keys < end
        visible = keys[None, :] <= last[:, None]
        if WINDOW > 0:
            live &= keys > position - WINDOW
            visible &= keys[None, :] > (position + token)[:, None] - WINDOW
        # Values are masked as well as scores: stale memory may hold NaN, and 0 * NaN is NaN.
        mask = live[:, None] & (dims < DIM)
        entries = columns + entry_rows(table, key, live, PAGE, BLOCK_N)[:, None] * (KV_HEADS * 2 * DIM)
        scores = tl.dot(
            queries, tl.trans(from_pool(tl.load(entries, mask, 0), queries.dtype)), input_precision=PRECISION
        )
        scores = tl.where(visible, scores, float("-inf"))
        top, total, acc = accumulate(
            scores, from_pool(tl.load(entries + DIM, mask, 0), queries.dtype), top, total, acc, SCALE, PRECISION
        )

    part_rows = (item_number(items, index) * (BLOCK_M // GROUP) + token) * (KV_HEADS * GROUP) + heads
    store_result(out, partial, log_sums, rows, part_rows, token < size, splits, top, total, acc, DIM)


def paged_attention(
    q: Float[Array, "tokens kv_heads group dim"],
    pool: Float[Array, "pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None = None,
    sinks: Float[Array, "kv_heads group"] | None = None,
    tile: Mapping[str, int],
    long_rows: Callable[[Array], Array] | None = None,
) -> Float[Array, "tokens kv_heads group dim"]:
    """The same function as `jaxserve.kernels.attention.causal.paged_attention`.

    `long_rows(chosen)` is another kernel, for the rows of more than one tile. This one fills in the rest of its result.
    """
    tokens, kv_heads, group, dim = q.shape
    block_dim = max(triton.next_power_of_2(dim), 16)
    block_m = max(tile["block_m"], triton.next_power_of_2(group))
    tile_tokens = block_m // group
    shares = triton.cdiv(tile.get("programs", 0), kv_heads)
    plan = plan_work(batch, tokens, tile_tokens, tile["block_n"], shares, window, short_only=long_rows is not None)
    types = result_types(q, plan, tile_tokens, shares)
    begun = () if long_rows is None else (long_rows(batch.counts > tile_tokens),)
    optional = (batch.counts if array is None else array for array in (batch.last_visible, sinks))

    out, partial, log_sums = launch.launch(
        paged_attention_kernel,
        (q, pool, batch.page_table, plan.items, *optional),
        updated=begun,
        outputs=types[len(begun) :],
        grid=(kv_heads, len(plan.items)),
        warps=tile["warps"],
        stages=tile["stages"],
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PAGE=pool.shape[1],
        TABLE_WIDTH=batch.page_table.shape[1],
        WINDOW=window or 0,
        LOOKS_AHEAD=batch.last_visible is not None,
        HAS_SINKS=sinks is not None,
        SCALE=scale * math.log2(math.e),
        PRECISION=launch.precision_of(q),
        SPLIT=shares > 0,
        ONE_LOOP=bool(tile.get("one_loop")),
        BLOCK_M=block_m,
        BLOCK_N=tile["block_n"],
        BLOCK_DIM=block_dim,
    )
    return merge_splits(plan, partial, log_sums, out, starts_next=bool(tile.get("starts_next"))) if shares else out
