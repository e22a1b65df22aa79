"""Splitting attention over the context, so that a few long requests still fill the GPU.

A *work item* is one tile of queries against one stretch of keys. A tile with several items leaves a normalised partial
result and a log-sum for each, which `triton.splits.merge_splits` combines. The plan depends only on the batch, so XLA
computes it once for all layers.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.kernels.paged import PagedBatch, Tiles, cut_tiles, first_visible, spread


class Plan(NamedTuple):
    items: Int[Array, "items 8"]
    """First token, tokens, first position, page-table row, first key, end key, the tile's splits, and its number."""
    tiles: Int[Array, "tiles 4"]
    """First token, tokens, first item, splits. It has all that are split, and may leave out others."""


def plan_work(
    batch: PagedBatch,
    tokens: int,
    tile_tokens: int,
    block: int,
    shares: int,
    window: int | None = None,
    prefix_only: bool = False,
    short_only: bool = False,
) -> Plan:
    """Cuts all keys to be read into about `shares` equal stretches of whole blocks. 0 splits nothing.

    `short_only` leaves out the rows of more than one tile. With `shares` or in a decode step, the items come in order
    of their keys, and a kernel takes the last first, so that no long one is left to run alone at the end.
    """
    # One more row takes the padding tokens. It has no keys, so the kernel writes zeros for it.
    counts = jnp.append(batch.counts, tokens - batch.counts.sum())
    tiles = cut_tiles(
        counts, jnp.append(batch.lengths, 0), tokens, tile_tokens, not short_only or counts <= tile_tokens
    )
    if short_only:
        tiles = Tiles(*(column[: len(counts)] for column in tiles))
    begin = first_visible(tiles.position, window) // block
    end = jnp.append(batch.lengths - batch.counts, 0)[tiles.row] if prefix_only else tiles.key_ends(batch.last_visible)
    end = jnp.where(tiles.size > 0, jnp.maximum(end, 0), 0)
    blocks = jnp.maximum(-(-end // block) - begin, 0)

    splits = jnp.maximum(blocks // jnp.maximum(-(-blocks.sum() // shares), 1), 1) if shares else jnp.ones_like(blocks)
    splits = jnp.where(tiles.size > 0, splits, 0)
    tile, index = spread(splits, len(splits) + shares)

    def edge(index: Array) -> Array:
        return (begin[tile] + blocks[tile] * index // jnp.maximum(splits[tile], 1)) * block

    items = (
        tiles.start[tile],
        jnp.where(index < splits[tile], tiles.size[tile], 0),
        tiles.position[tile],
        jnp.append(batch.table_rows, 0)[tiles.row[tile]],
        edge(index),
        jnp.minimum(edge(index + 1), end[tile]),
        splits[tile],
        jnp.arange(len(tile)),
    )
    table = jnp.stack(items, 1)
    if (shares or tokens <= len(batch.counts)) and len(splits) > 1:
        table = table[jnp.argsort(jnp.where(items[1] > 0, items[5] - items[4], -1))]
    merged = jnp.stack((tiles.start, tiles.size, jnp.cumsum(splits) - splits, splits), 1)
    if len(merged) > (most := shares // 2) > 0:  # A split tile has at least two shares. Even idle programs cost time.
        tile, index = spread((splits > 1).astype(jnp.int32), most)
        merged = jnp.where((index < (splits[tile] > 1))[:, None], merged[tile], 0)
    return Plan(table, merged)


def result_types(q: Array, plan: Plan, tile_tokens: int, shares: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """A kernel's outputs: the result, the partial ones, and log-sums for each item or, if none is split, each token."""
    heads, dim = math.prod(q.shape[1:-1]), q.shape[-1]
    parts = (len(plan.items) if shares else 1, tile_tokens, heads)
    return (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((*parts, dim), jnp.float32),
        jax.ShapeDtypeStruct(parts if shares else (len(q), heads), jnp.float32),
    )
