"""The two forms of multi-head latent attention (MLA), in plain XLA.

The pool is `[pages, page_size, rank + rope_dim]`: each token's latent, then the rope key that all heads share.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxserve.kernels.attention.causal import NO_SCORE, Keys, Partial, ragged_attention
from jaxserve.kernels.matmul import precision_of
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.quantized import from_pool


def by_head(
    x: Float[Array, "tokens heads width"],
    weight: Float[Array, "heads height rank"],
    needed: Bool[Array, " tokens"] | None,
    *,
    rows: range,
    backwards: bool,
) -> Float[Array, "tokens heads outputs"]:
    """From a latent to those `rows` of each head's matrix; or `backwards`, from the first values of `x` to a latent.

    A version may leave anything for the tokens that are not `needed`.
    """
    own, precision = weight[:, rows.start : rows.stop], precision_of(x.dtype)
    if backwards:
        return jnp.einsum("thd,hdr->thr", x[..., : len(rows)], own, precision=precision)
    return jnp.einsum("thr,hdr->thd", x, own, precision=precision)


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

    With `prefix_only`, over what was cached before this step. Only then need a version fill in `log_sum`; and a token
    without a prefix may then have anything as its query and as its `out`.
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
    earlier = jnp.where(prefix.log_sum[..., None] > NO_SCORE / 2, prefix.out, 0)
    return (share * out[:, :, 0] + (1 - share) * earlier).astype(q.dtype)
