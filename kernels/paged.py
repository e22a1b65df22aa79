"""A ragged batch over a paged cache, as every attention kernel sees it.

A pool is `[pages, page_size, ...]`. A *row* is one request's run of new tokens in this step: a prefill chunk and a
single decode token differ only in length.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

SPARE_PAGE = 0
"""Never given to a request. Padding tokens are written here."""


class PagedBatch(NamedTuple):
    """Rows lie end to end from token 0. Unused rows have no tokens; tokens past the last row are padding."""

    counts: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    """Each row's context, its new tokens included."""
    table_rows: Int[Array, " rows"]
    page_table: Int[Array, "table_rows max_pages"]
    addresses: Int[Array, " tokens"]
    """Where each token is stored: page * page_size + offset."""
    last_visible: Int[Array, " tokens"] | None = None
    """The last position that each token sees, if not always its own. It never falls along a row, nor passes its end."""

    def locate(self, row: Array, positions: Array, page_size: int) -> tuple[Array, Array]:
        """The pages and the offsets of positions in a row's request."""
        return self.page_table[self.table_rows[row], positions // page_size], positions % page_size


class Tiles(NamedTuple):
    """Rows cut into runs of a few tokens. Entries past the last tile have a count of 0."""

    row: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    """Index of the first token in the flat batch."""
    size: Int[Array, " tiles"]
    position: Int[Array, " tiles"]
    """Position of the first token in its request."""

    def key_ends(self, last_visible: Array | None) -> Int[Array, " tiles"]:
        """One past the last key that any of a tile's tokens sees."""
        own = self.position + self.size
        # Padding, which has negative positions here, sees nothing.
        return own if last_visible is None else jnp.where(own > 0, last_visible[self.start + self.size - 1] + 1, own)


def spread(counts: Int[Array, " owners"], total: int) -> tuple[Int[Array, " total"], Int[Array, " total"]]:
    """Lays `counts[i]` entries of each owner end to end; returns every entry's owner and its index there.

    Entries past the end belong to the last owner, with an index of at least its count.
    """
    ends = jnp.cumsum(counts)
    entries = jnp.arange(total, dtype=jnp.int32)
    # A comparison of all pairs is one fused kernel, where a binary search would be a loop of them.
    owner = jnp.sum(entries[:, None] >= ends[None, :-1], axis=1, dtype=jnp.int32)
    return owner, entries - (ends - counts)[owner]


def cut_tiles(counts: Array, lengths: Array, tokens: int, size: int, chosen: Array | bool = True) -> Tiles:
    """Cuts the `chosen` rows of a batch of `tokens` into tiles of at most `size` tokens."""
    taken = jnp.where(chosen, counts, 0)
    row, index = spread(-(-taken // size), min(tokens, tokens // size + len(counts)))
    skipped = index * size
    return Tiles(
        row=row,
        start=(jnp.cumsum(counts) - counts)[row] + skipped,
        size=jnp.clip(taken[row] - skipped, 0, size),
        position=(lengths - counts)[row] + skipped,
    )


def first_visible(position: Array, window: int | None) -> Array:
    """The earliest key that a query at `position` attends to. A window includes the query's own token."""
    return jnp.zeros_like(position) if window is None else jnp.maximum(position - window + 1, 0)


def write_pool(
    pool: Shaped[Array, "pages page_size *entry"], entries: Shaped[Array, "tokens *entry"], batch: PagedBatch
) -> Shaped[Array, "pages page_size *entry"]:
    """Stores each token's entry at its address; in place when the pool is donated."""
    # Never reshape a pool, here or around this call: XLA may then repeat the write, and copy the pool to do so.
    pages, offsets = jnp.divmod(batch.addresses, pool.shape[1])
    return pool.at[pages, offsets].set(entries.astype(pool.dtype), mode="promise_in_bounds")
