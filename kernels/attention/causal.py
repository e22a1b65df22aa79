"""Attention in plain XLA: the path for CPUs, TPUs and gradients, and the reference for the tuned kernels.

Queries are `[..., kv_heads, group, dim]`. A pool is `[pages, page_size, kv_heads, 2, dim]`, keys before values.
A head's *sink* is one more score in each of its softmaxes, which is not scaled and has no value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import PagedBatch, Tiles, cut_tiles, first_visible
from jaxserve.kernels.quantized import from_pool

_PREFILL_TILE = 64
_KEY_BLOCK = 128
NO_SCORE = -1e30  # Finite, so that a query which has seen no key yet gives zeros and not NaN.


class Partial(NamedTuple):
    """Attention over some of the keys, with what it takes to merge it with the rest."""

    out: Float[Array, "tokens *heads dim"]
    log_sum: Float[Array, "tokens *heads"]
    """log2 of the softmax's denominator. Hugely negative, but finite, where there were no keys."""


class Keys(NamedTuple):
    """Where a batch's keys come from, and which of them a query sees."""

    gather: Callable[[Array, Array], tuple[Array, Array]]
    """From a row and positions in it to the keys and the values there, each `[kv_heads, keys, dim]`."""
    value_dim: int
    window: int | None = None
    prefix_only: bool = False
    """Only the keys from before this step."""
    last_visible: Array | None = None
    sinks: Float[Array, "kv_heads group"] | None = None


def dense_attention(
    q: Float[Array, "batch tokens kv_heads group dim"],
    k: Float[Array, "batch tokens kv_heads dim"],
    v: Float[Array, "batch tokens kv_heads value_dim"],
    positions: Int[Array, "batch tokens"],
    present: Bool[Array, "batch tokens"],
    last_visible: Int[Array, "batch tokens"] | None = None,
    *,
    scale: float,
    window: int | None = None,
    sinks: Float[Array, "kv_heads group"] | None = None,
    selected: Bool[Array, "batch tokens tokens"] | None = None,
) -> tuple[Float[Array, "batch tokens kv_heads group value_dim"], Float[Array, "batch heads tokens tokens"]]:
    """Causal attention within padded sequences, with no cache, and its weights. Differentiable."""
    queries, keys = positions[:, :, None], positions[:, None, :]
    last = queries if last_visible is None else last_visible[:, :, None]
    visible = present[:, None, :] & (keys <= last) & (keys >= first_visible(queries, window))
    visible = visible if selected is None else visible & selected
    scores = jnp.where(visible[:, None, None], einsum32("bqhgd,bkhd->bhgqk", q, k) * scale, NO_SCORE)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks[:, :, None, None])
    weights = weights.astype(v.dtype)
    v = jnp.where(present[:, :, None, None], v, 0)
    return einsum32("bhgqk,bkhd->bqhgd", weights, v).astype(q.dtype), weights.reshape(len(q), -1, *visible.shape[1:])


def sequence_attention(q: Array, k: Array, v: Array, positions: Array, present: Array, **options: Any) -> Array:
    """`dense_attention` without its weights, where the positions count the tokens that are present."""
    return dense_attention(q, k, v, positions, present, **options)[0]


def paged_attention(
    q: Float[Array, "tokens kv_heads group dim"],
    pool: Float[Array, "pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None = None,
    sinks: Float[Array, "kv_heads group"] | None = None,
) -> Float[Array, "tokens kv_heads group dim"]:
    """Causal attention of each row's tokens over its pages, which already hold them. Padding tokens give zeros."""

    def gather(row: Array, positions: Array) -> tuple[Array, Array]:
        pages, offsets = batch.locate(row, positions, pool.shape[1])
        heads = jnp.arange(pool.shape[2])[:, None]  # Gathered head by head, which saves a transposition.
        return from_pool(pool[pages, offsets, heads, 0]), from_pool(pool[pages, offsets, heads, 1])

    keys = Keys(gather, q.shape[-1], window, last_visible=batch.last_visible, sinks=sinks)
    return ragged_attention(q, batch.counts, batch.lengths, keys, scale).out


def ragged_attention(q: Array, counts: Array, lengths: Array, keys: Keys, scale: float) -> Partial:
    """Causal attention for rows that lie end to end. Its loops follow the contexts, not the size of any pool."""
    tokens = len(q)
    tallest = min(tokens, _PREFILL_TILE)
    q = jnp.pad(q, ((0, tallest - 1), (0, 0), (0, 0), (0, 0)))  # Lets the last tile be sliced whole.

    def attend_rows(result: Partial, size: int, chosen: Array) -> Partial:
        tiles = cut_tiles(counts, lengths, tokens, size, chosen)
        ends = (lengths - counts)[tiles.row] if keys.prefix_only else tiles.key_ends(keys.last_visible)

        def one_tile(index: Array, result: Partial) -> Partial:
            tile = Tiles(*(column[index] for column in tiles))
            new = _attend_tile(jax.lax.dynamic_slice_in_dim(q, tile.start, size), tile, ends[index], keys, scale)
            # Tiles are written in order and decode rows last, so what lies past a tile's end replaces nothing.
            return jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, tile.start, 0), result, new
            )

        return jax.lax.fori_loop(0, jnp.count_nonzero(tiles.size), one_tile, result)

    result = Partial(jnp.zeros((*q.shape[:-1], keys.value_dim), q.dtype), jnp.full(q.shape[:-1], NO_SCORE, jnp.float32))
    if tokens > 1:
        result = attend_rows(result, tallest, counts > 1)
    return Partial(*(array[:tokens] for array in attend_rows(result, 1, counts == 1)))


def _attend_tile(q: Array, tile: Tiles, end: Array, keys: Keys, scale: float) -> Partial:
    """A running softmax over one request's keys before `end`, a block at a time. Every tile has the same blocks."""
    token = jnp.arange(len(q))[:, None, None]
    queries = tile.position + token
    last = queries if keys.last_visible is None else keys.last_visible[tile.start + token]
    begin = first_visible(tile.position, keys.window)
    q = q.swapaxes(0, 1)

    def one_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, acc = state
        at = index * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
        # Past either end, read the nearest real entry again: stale memory may hold NaN, and 0 * NaN is NaN.
        k, v = keys.gather(tile.row, jnp.clip(at, begin, end - 1))
        visible = (at <= last) & (at >= first_visible(queries, keys.window)) & (at < end)
        scores = jnp.where(visible, einsum32("hqgd,hkd->hqgk", q, k.astype(q.dtype)) * scale, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        acc = acc * decay + einsum32("hqgk,hkd->hqgd", weights.astype(q.dtype), v.astype(q.dtype))
        return new_top, total * decay + weights.sum(-1, keepdims=True), acc

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    top, total = (zeros + NO_SCORE, zeros) if keys.sinks is None else (zeros + keys.sinks[:, None, :, None], zeros + 1)
    start = (top, total, jnp.zeros((*q.shape[:-1], keys.value_dim), jnp.float32))
    top, total, acc = jax.lax.fori_loop(begin // _KEY_BLOCK, -(-end // _KEY_BLOCK), one_block, start)
    real = (token < tile.size) & (total != 0)
    out, log_sum = jnp.where(real, acc / total, 0), jnp.where(real, (top + jnp.log(total)) / math.log(2), NO_SCORE)
    return Partial(out.astype(q.dtype).swapaxes(0, 1), log_sum[..., 0].swapaxes(0, 1))
