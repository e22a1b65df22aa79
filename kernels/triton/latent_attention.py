"""Both forms of MLA. See `jaxserve.kernels.attention.latent`.

In the absorbed form all heads read the same keys, so a tile's rows are (token, head) pairs, and a block of latents
serves as both keys and values.
"""

import math
from collections.abc import Mapping

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.attention.causal import Partial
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
def absorbed_attention_kernel(
    q_latent,
    q_rope,
    pool,
    page_table,
    items,
    out,
    partial,
    log_sums,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLIT: tl.constexpr,
    PREFIX_ONLY: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    index = tl.num_programs(1) - 1 - tl.program_id(1)
    start, size, position, table, begin, end, splits = read_item(items, index, page_table, TABLE_WIDTH, BLOCK_N, SPLIT)
    if size == 0:
        return

    token = tl.arange(0, BLOCK_M) // TILE_HEADS
    heads = tl.program_id(0) * TILE_HEADS + tl.arange(0, BLOCK_M) % TILE_HEADS
    rows = ((start + token) * HEADS + heads).to(tl.int64)
    real = (token < size) & (heads < HEADS)
    ranks, ropes = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE)[None, :]
    has_keys = ((token < tl.where(end > 0, size, 0)) & real)[:, None]
    queries = tl.load(q_latent + rows[:, None] * RANK + ranks, has_keys, 0.0)
    rope_queries = tl.load(q_rope + rows[:, None] * ROPE + ropes, has_keys, 0.0)

    top = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, RANK], tl.float32)
    for key in range(begin, end, BLOCK_N):
        keys = key + tl.arange(0, BLOCK_N)
        live = keys < end
        entries = pool + entry_rows(table, key, live, PAGE, BLOCK_N)[:, None] * (RANK + ROPE)
        latents = from_pool(tl.load(entries + ranks, live[:, None], 0), queries.dtype)
        rope_keys = from_pool(tl.load(entries + RANK + ropes, live[:, None], 0), queries.dtype)
        scores = tl.dot(rope_queries, tl.trans(rope_keys), input_precision=PRECISION)
        scores = tl.dot(queries, tl.trans(latents), scores, input_precision=PRECISION)
        scores = tl.where(live[None, :] & (keys[None, :] <= (position + token)[:, None]), scores, float("-inf"))
        top, total, acc = accumulate(scores, latents, top, total, acc, SCALE, PRECISION)

    part_rows = (item_number(items, index) * (BLOCK_M // TILE_HEADS) + token) * HEADS + heads
    if (end > 0) | (not PREFIX_ONLY):
        store_result(out, partial, log_sums, rows, part_rows, real, splits, top, total, acc, RANK)
    if not SPLIT:
        tl.store(log_sums + rows, top + tl.log2(tl.where(total == 0, 1.0, total)), real)


def absorbed_attention(
    q_latent: Array,
    q_rope: Array,
    pool: Array,
    batch: PagedBatch,
    *,
    scale: float,
    prefix_only: bool,
    tile: Mapping[str, int],
) -> Partial:
    tokens, heads, rank = q_latent.shape
    tile_heads = min(triton.next_power_of_2(heads), tile["block_m"])
    head_tiles, tile_tokens = triton.cdiv(heads, tile_heads), tile["block_m"] // tile_heads
    shares = 0 if prefix_only else triton.cdiv(tile["programs"], head_tiles)
    plan = plan_work(batch, tokens, tile_tokens, tile["block_n"], shares, prefix_only=prefix_only)
    out, partial, log_sums = launch.launch(
        absorbed_attention_kernel,
        (q_latent, q_rope, pool, batch.page_table, plan.items),
        outputs=result_types(q_latent, plan, tile_tokens, shares),
        grid=(head_tiles, len(plan.items)),
        warps=tile["warps"],
        stages=tile["stages"],
        HEADS=heads,
        RANK=rank,
        ROPE=q_rope.shape[-1],
        PAGE=pool.shape[1],
        TABLE_WIDTH=batch.page_table.shape[1],
        SCALE=scale * math.log2(math.e),
        PRECISION=launch.precision_of(q_latent),
        SPLIT=shares > 0,
        PREFIX_ONLY=prefix_only,
        TILE_HEADS=tile_heads,
        BLOCK_M=tile["block_m"],
        BLOCK_N=tile["block_n"],
    )
    return Partial(merge_splits(plan, partial, log_sums, out) if shares else out, log_sums)


@triton.jit
def expanded_attention_kernel(
    q_plain,
    q_rope,
    kv,
    k_rope,
    prefix,
    prefix_log_sums,
    items,
    out,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    REST: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    head = tl.program_id(1)  # The slower axis, so that the tiles which run together share their keys in L2.
    item = items + (tl.num_programs(0) - 1 - tl.program_id(0)) * 8
    start, size, position, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 5)
    if size == 0:
        return

    token = tl.arange(0, BLOCK_M)
    rows = ((start + token) * HEADS + head).to(tl.int64)
    real = (token < size)[:, None]
    plains = tl.arange(0, PLAIN - REST)[None, :]
    ropes, values = tl.arange(0, ROPE)[None, :], tl.arange(0, VALUE)[None, :]
    queries = tl.load(q_plain + rows[:, None] * PLAIN + plains, real, 0.0)
    if REST:  # A block's size is a power of two, so 192 is read as 128 and 64.
        rests = PLAIN - REST + tl.arange(0, REST)[None, :]
        rest_queries = tl.load(q_plain + rows[:, None] * PLAIN + rests, real, 0.0)
    rope_queries = tl.load(q_rope + rows[:, None] * ROPE + ropes, real, 0.0)
    # The running softmax starts where that of the prefix ended.
    top = tl.load(prefix_log_sums + rows, token < size, NO_SCORE)
    total = tl.full([BLOCK_M], 1.0, tl.float32)
    acc = tl.load(prefix + rows[:, None] * VALUE + values, (top > NO_SCORE / 2)[:, None], 0.0).to(tl.float32)

    unmasked = tl.maximum(position + 1, 0) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):
        for key in range(unmasked if masked else 0, end if masked else unmasked, BLOCK_N):
            keys = key + tl.arange(0, BLOCK_N)
            # Past the end, read the last real key again: the next request's values may be NaN.
            tokens = (start - position + (tl.minimum(keys, end - 1) if masked else keys)).to(tl.int64)[:, None]
            entries = kv + (tokens * HEADS + head) * (PLAIN + VALUE)
            scores = tl.dot(rope_queries, tl.trans(tl.load(k_rope + tokens * ROPE + ropes)), input_precision=PRECISION)
            scores = tl.dot(queries, tl.trans(tl.load(entries + plains)), scores, input_precision=PRECISION)
            if REST:
                scores = tl.dot(rest_queries, tl.trans(tl.load(entries + rests)), scores, input_precision=PRECISION)
            if masked:
                scores = tl.where(keys[None, :] <= (position + token)[:, None], scores, float("-inf"))
            top, total, acc = accumulate(scores, tl.load(entries + PLAIN + values), top, total, acc, SCALE, PRECISION)
    tl.store(out + rows[:, None] * VALUE + values, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), real)


def expanded_attention(
    q_plain: Array,
    q_rope: Array,
    kv: Array,
    k_rope: Array,
    prefix: Partial,
    batch: PagedBatch,
    *,
    scale: float,
    tile: Mapping[str, int],
) -> Array:
    tokens, heads, plain_dim = q_plain.shape
    plan = plan_work(batch._replace(lengths=batch.counts), tokens, tile["block_m"], tile["block_n"], 0)
    return launch.launch(
        expanded_attention_kernel,
        (q_plain, q_rope, kv, k_rope, *prefix, plan.items),
        outputs=(jax.ShapeDtypeStruct(prefix.out.shape, kv.dtype),),
        grid=(len(plan.items), heads),
        warps=tile["warps"],
        stages=tile["stages"],
        HEADS=heads,
        PLAIN=plain_dim,
        REST=plain_dim - (1 << plain_dim.bit_length() - 1),
        ROPE=q_rope.shape[-1],
        VALUE=prefix.out.shape[-1],
        SCALE=scale * math.log2(math.e),
        PRECISION=launch.precision_of(kv),
        BLOCK_M=tile["block_m"],
        BLOCK_N=tile["block_n"],
    )[0]
