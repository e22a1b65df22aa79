"""The two forms of multi-head latent attention (MLA), in plain XLA.

The pool is `[pages, page_size, rank + rope_dim]`: each token's latent, then the rope key that all heads share.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.kernels.attention import Keys, Partial, ragged_attention
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import from_pool


def absorbed_attention(
    q_latent: Float[Array, "tokens heads rank"],
    q_rope: Float[Array, "tokens heads rope_dim"],
    pool: Float[Array, "pages page_size rank+rope_dim"],
    batch: PagedBatch,
    *,
    scale: float,
    prefix_only: bool = False,
) -> Partial:
    """Attention straight over the cached latents, for queries that were multiplied by the key projection.

    With `prefix_only`, over what was cached before this step; only then need a version fill in `log_sum`.
    """
    rank = q_latent.shape[-1]

    def gather(row: Array, positions: Array) -> tuple[Array, Array]:
        entries = from_pool(pool[batch.locate(row, positions, pool.shape[1])])[None]
        return entries, entries[..., :rank]

    q = jnp.concatenate((q_latent, q_rope), axis=-1)[:, None]
    out, log_sum = ragged_attention(q, batch.counts, batch.lengths, Keys(gather, rank, prefix_only=prefix_only), scale)
    return Partial(out[:, 0], log_sum[:, 0])


def expanded_attention(
    q_plain: Float[Array, "tokens heads plain_dim"],
    q_rope: Float[Array, "tokens heads rope_dim"],
    kv: Float[Array, "tokens heads plain_dim+value_dim"],
    k_rope: Float[Array, "tokens rope_dim"],
    prefix: Partial,
    batch: PagedBatch,
    *,
    scale: float,
) -> Float[Array, "tokens heads value_dim"]:
    """Causal attention among this step's own tokens, with full keys and values, merged with that over their
    prefixes.
    """
    heads, plain_dim = q_plain.shape[1:]
    starts = jnp.cumsum(batch.counts) - batch.counts

    def gather(row: Array, positions: Array) -> tuple[Array, Array]:
        tokens = starts[row] + positions
        own, shared = kv[tokens, jnp.arange(heads)[:, None]], k_rope[tokens]
        return jnp.dstack((own[..., :plain_dim], jnp.broadcast_to(shared, (heads, *shared.shape)))), own[
            ..., plain_dim:
        ]

    q = jnp.concatenate((q_plain, q_rope), axis=-1)[:, :, None]
    out, log_sum = ragged_attention(q, batch.counts, batch.counts, Keys(gather, kv.shape[-1] - plain_dim), scale)
    share = 1 / (1 + jnp.exp2(prefix.log_sum[..., None] - log_sum))
    return (share * out[:, :, 0] + (1 - share) * prefix.out).astype(q.dtype)
