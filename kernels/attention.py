"""Attention in plain XLA: the path for CPUs, TPUs and gradients, and the reference for the tuned kernels.

Queries are `[..., kv_heads, group, dim]`. A pool is `[pages, page_size, kv_heads, 2, dim]`, keys before values.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import PagedBatch, Tiles, cut_tiles, first_visible

_PREFILL_TILE = 64
_KEY_BLOCK = 128
_NO_SCORE = -1e30  # Finite, so that a query which has seen no key yet gives zeros and not NaN.

type Gather = Callable[[Array, Array], tuple[Array, Array]]
"""From pages and offsets to the keys and the values there, each `[kv_heads, keys, dim]`."""


def dense_attention(
    q: Float[Array, "batch tokens kv_heads group dim"],
    k: Float[Array, "batch tokens kv_heads dim"],
    v: Float[Array, "batch tokens kv_heads value_dim"],
    positions: Int[Array, "batch tokens"],
    present: Bool[Array, "batch tokens"],
    *,
    scale: float,
    window: int | None = None,
) -> Float[Array, "batch tokens kv_heads group value_dim"]:
    """Causal attention within padded sequences, with no cache. Differentiable."""
    queries, keys = positions[:, :, None], positions[:, None, :]
    visible = present[:, None, :] & (keys <= queries) & (keys >= first_visible(queries, window))
    scores = jnp.where(visible[:, None, None], einsum32("bqhgd,bkhd->bhgqk", q, k) * scale, _NO_SCORE)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    v = jnp.where(present[:, :, None, None], v, 0)
    return einsum32("bhgqk,bkhd->bqhgd", weights, v).astype(q.dtype)


def paged_attention(
    q: Float[Array, "tokens kv_heads group dim"],
    pool: Float[Array, "pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None = None,
) -> Float[Array, "tokens kv_heads group dim"]:
    """Causal attention of each row's tokens over its pages, which already hold them. Padding tokens give zeros."""

    def gather(pages: Array, offsets: Array) -> tuple[Array, Array]:
        heads = jnp.arange(pool.shape[2])[:, None]  # Gathered head by head, which saves a transposition.
        return pool[pages, offsets, heads, 0], pool[pages, offsets, heads, 1]

    return attend_pages(q, pool.shape[1], batch, gather, q.shape[-1], scale, window)


def attend_pages(
    q: Array, page_size: int, batch: PagedBatch, gather: Gather, value_dim: int, scale: float, window: int | None
) -> Array:
    """`paged_attention` for any pool layout. Its loops follow the contexts, not the sizes of the pool or table."""
    tokens = len(q)
    size = min(tokens, _PREFILL_TILE)
    q = jnp.pad(q, ((0, size - 1), (0, 0), (0, 0), (0, 0)))  # Lets the last tile be sliced whole.

    def attend_rows(out: Array, size: int, chosen: Array) -> Array:
        tiles = cut_tiles(batch.counts, batch.lengths, tokens, size, chosen)

        def one_tile(index: Array, out: Array) -> Array:
            tile = Tiles(*(column[index] for column in tiles))
            queries = jax.lax.dynamic_slice_in_dim(q, tile.start, size)
            result = _attend_tile(queries, tile, page_size, batch, gather, value_dim, scale, window)
            # Tiles are written in order and decode rows last, so the zeros past a tile's end replace nothing.
            result = jnp.where((jnp.arange(size) < tile.size)[:, None, None, None], result, 0)
            return jax.lax.dynamic_update_slice_in_dim(out, result.astype(out.dtype), tile.start, 0)

        return jax.lax.fori_loop(0, jnp.count_nonzero(tiles.size), one_tile, out)

    out = jnp.zeros((*q.shape[:-1], value_dim), q.dtype)
    if tokens > 1:
        out = attend_rows(out, size, batch.counts > 1)
    return attend_rows(out, 1, batch.counts == 1)[:tokens]


def _attend_tile(
    q: Array,
    tile: Tiles,
    page_size: int,
    batch: PagedBatch,
    gather: Gather,
    value_dim: int,
    scale: float,
    window: int | None,
) -> Array:
    """A running softmax over one request's keys, a block at a time."""
    queries = (tile.position + jnp.arange(len(q)))[:, None, None]
    begin, end = first_visible(tile.position, window), tile.position + tile.size
    table_row = batch.table_rows[tile.row]
    q = q.swapaxes(0, 1)

    def one_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, acc = state
        keys = begin + index * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
        # Past the end, read the last real entry again: stale memory may hold NaN, and 0 * NaN is NaN.
        read = jnp.minimum(keys, end - 1)
        k, v = gather(batch.page_table[table_row, read // page_size], read % page_size)
        visible = (keys <= queries) & (keys >= first_visible(queries, window))
        scores = jnp.where(visible, einsum32("hqgd,hkd->hqgk", q, k.astype(q.dtype)) * scale, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        acc = acc * decay + einsum32("hqgk,hkd->hqgd", weights.astype(q.dtype), v.astype(q.dtype))
        return new_top, total * decay + weights.sum(-1, keepdims=True), acc

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (zeros + _NO_SCORE, zeros, jnp.zeros((*q.shape[:-1], value_dim), jnp.float32))
    _, total, acc = jax.lax.fori_loop(0, -(-(end - begin) // _KEY_BLOCK), one_block, start)
    return (acc / total).swapaxes(0, 1)
