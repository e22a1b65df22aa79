"""Sparse MLA in plain XLA: an indexer scores every earlier token cheaply, and attention reads only the best ones.

A score is the sum over the indexer's heads of a weight times relu(query . key). In a tie, the earlier token wins.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import PagedBatch, spread
from jaxserve.kernels.quantized import from_pool

NONE = -1
"""Fills up the addresses of a token that has fewer than `top_k` to choose from. It comes after all real ones."""
_VALUES_AT_ONCE = 2**24
_KEY_BLOCK = 512


def _scores(q: Float[Array, "*any heads dim"], weights: Float[Array, "*any heads"], keys: Array) -> Array:
    scores = (jax.nn.relu(einsum32("...hd,kd->...hk", q, keys)) * weights[..., None]).sum(-2)
    return jnp.where(scores == 0, 0, scores)  # A sort would tell the two zeros apart.


def dense_selection(
    q: Float[Array, "batch tokens heads dim"],
    weights: Float[Array, "batch tokens heads"],
    keys: Float[Array, "batch tokens dim"],
    present: Bool[Array, "batch tokens"],
    top_k: int,
) -> Bool[Array, "batch tokens tokens"]:
    """Over whole sequences. It may also be true of keys that a query cannot see, if it has too few others."""
    tokens = jnp.arange(q.shape[1])
    scores = jax.lax.stop_gradient(jax.vmap(_scores)(q, weights, keys))
    scores = jnp.where(present[:, None] & (tokens <= tokens[:, None]), scores, -jnp.inf)
    best = jax.lax.top_k(scores, min(top_k, len(tokens)))[1]
    return jnp.put_along_axis(jnp.zeros(scores.shape, bool), best, True, 2, inplace=False)


def contexts(batch: PagedBatch, tokens: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's row of the page table, and how many tokens it sees, its own included. Padding sees none."""
    row, index = spread(batch.counts, tokens)
    seen = jnp.where(index < batch.counts[row], (batch.lengths - batch.counts)[row] + index + 1, 0)
    return batch.table_rows[row], seen


def select_tokens(
    q: Float[Array, "tokens heads dim"],
    weights: Float[Array, "tokens heads"],
    pool: Float[Array, "pages page_size dim"],
    batch: PagedBatch,
    *,
    top_k: int,
) -> Int[Array, "tokens top_k"]:
    """The addresses of each token's best keys, in any order. Its loop follows the contexts, not the page table."""
    page_size, block = pool.shape[1], max(top_k, min(_KEY_BLOCK, batch.page_table.shape[1] * pool.shape[1]))

    def one_token(token: tuple[Array, ...]) -> Array:
        q, weights, table_row, seen = token

        def one_block(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            at = number * block + jnp.arange(block)
            pages, offsets = batch.page_table[table_row, at // page_size], at % page_size
            scores = jnp.where(at < seen, _scores(q, weights, pool[pages, offsets]), -jnp.inf)
            scores, index = jax.lax.top_k(jnp.concatenate((best[0], scores)), top_k)
            return scores, jnp.concatenate((best[1], pages * page_size + offsets))[index]

        empty = jnp.full(top_k, -jnp.inf), jnp.full(top_k, NONE, jnp.int32)
        return jax.lax.fori_loop(0, -(-seen // block), one_block, empty)[1]

    at_once = max(_VALUES_AT_ONCE // (block * sum(q.shape[1:])), 1)
    return jax.lax.map(one_token, (q, weights, *contexts(batch, len(q))), batch_size=at_once)


def sparse_attention(
    q_latent: Float[Array, "tokens heads rank"],
    q_rope: Float[Array, "tokens heads rope_dim"],
    pool: Float[Array, "pages page_size rank+rope_dim"],
    addresses: Int[Array, "tokens top_k"],
    *,
    scale: float,
) -> Float[Array, "tokens heads rank"]:
    """`absorbed_attention` over each token's own addresses. A token with none gives zeros."""

    def one_token(token: tuple[Array, Array]) -> Array:
        q, addresses = token
        real = addresses != NONE
        entries = jnp.where(real[:, None], from_pool(pool[jnp.divmod(addresses, pool.shape[1])]), 0).astype(q.dtype)
        weights = jax.nn.softmax(einsum32("hd,kd->hk", q, entries) * scale, where=real)
        return einsum32("hk,kd->hd", weights.astype(q.dtype), entries[:, : q_latent.shape[2]]).astype(q.dtype)

    at_once = max(_VALUES_AT_ONCE // (addresses.shape[1] * pool.shape[2]), 1)
    return jax.lax.map(one_token, (jnp.concatenate((q_latent, q_rope), 2), addresses), batch_size=at_once)
