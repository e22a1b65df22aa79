"""Bidirectional attention within sequences that lie end to end. A program takes one tile of queries and one head."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from jaxserve.kernels.paged import cut_tiles
from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.splits import NO_SCORE, accumulate


@triton.jit
def packed_attention_kernel(
    q,
    k,
    v,
    items,
    bias,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    REACH: tl.constexpr,
    OFFSETS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    # Heads vary fastest, so programs that run together read whole rows, and share a sequence's keys in L2.
    head, item = tl.program_id(0) % HEADS, items + tl.program_id(0) // HEADS * 4
    start, size, first_key, length = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    if size == 0:
        return

    dims = tl.arange(0, BLOCK_DIM)[None, :]
    rows, keys = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)
    own, own_mask = (start.to(tl.int64) * HEADS + head) * DIM, (rows < size) & (dims < DIM)
    queries = tl.load(q + own + (rows * (HEADS * DIM) + dims), own_mask, 0.0)

    top = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_DIM], tl.float32)
    within = keys[:, None] * (HEADS * DIM) + dims
    position, begin, end = start - first_key, 0, length
    if REACH >= 0:
        begin, end = tl.maximum(position - REACH, 0), tl.minimum(position + size + REACH, length)
    for key in range(begin, end, BLOCK_N):
        block = ((first_key + key).to(tl.int64) * HEADS + head) * DIM
        live = keys < end - key
        # Values are masked as well as scores: a neighbour's may be NaN, and 0 * NaN is NaN.
        mask = live[:, None] & (dims < DIM)
        scores = tl.dot(queries, tl.trans(tl.load(k + block + within, mask, 0.0)), input_precision=PRECISION)
        offsets = (key - position) + keys[None, :] - rows
        if OFFSETS > 0:
            entries = tl.minimum(tl.maximum(offsets + OFFSETS // 2, 0), OFFSETS - 1)
            scores += tl.load(bias + head * OFFSETS + entries)
        if REACH >= 0:
            scores = tl.where(tl.abs(offsets) <= REACH, scores, float("-inf"))
        scores = tl.where(live[None, :], scores, float("-inf"))
        top, total, acc = accumulate(scores, tl.load(v + block + within, mask, 0.0), top, total, acc, SCALE, PRECISION)

    acc = acc * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(out + own + (rows * (HEADS * DIM) + dims), acc.to(out.dtype.element_ty), own_mask)


def packed_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens heads dim"],
    v: Float[Array, "tokens heads dim"],
    lengths: Int[Array, " rows"],
    *,
    scale: float,
    tile: Mapping[str, int],
    reach: int | None = None,
    bias: Float[Array, "heads offsets"] | None = None,
) -> Float[Array, "tokens heads dim"]:
    """The same function as `jaxserve.kernels.attention.bidirectional.packed_attention`."""
    tokens, heads, dim = q.shape
    # One more row takes the padding tokens. It has no keys, so the kernel writes zeros for it.
    counts = jnp.append(lengths, tokens - lengths.sum())
    tiles = cut_tiles(counts, counts, tokens, tile["block_m"])
    items = jnp.stack((tiles.start, tiles.size, tiles.start - tiles.position, jnp.append(lengths, 0)[tiles.row]), 1)
    # The kernel scales the scores after it has added the bias. Without one, it does not read that argument.
    table = items if bias is None else bias.astype(jnp.float32) / scale
    return launch.launch(
        packed_attention_kernel,
        (q, k, v, items, table),
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype),),
        grid=(len(items) * heads,),
        warps=tile["warps"],
        stages=tile["stages"],
        HEADS=heads,
        DIM=dim,
        SCALE=scale * math.log2(math.e),
        REACH=-1 if reach is None else reach,
        OFFSETS=0 if bias is None else bias.shape[1],
        PRECISION=launch.precision_of(q),
        BLOCK_M=tile["block_m"],
        BLOCK_N=tile["block_n"],
        BLOCK_DIM=max(triton.next_power_of_2(dim), 16),
    )[0]
