"""Attention in which a token sees its whole sequence, with no cache: the XLA references for encoders."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.attention import Keys, ragged_attention
from jaxserve.kernels.matmul import einsum32

_MOST_SCORES = 2**26  # Held at once: 256 MB in float32.
_NO_SCORE = -1e30  # Finite, so that a sequence of nothing but padding gives no NaN.


def full_attention(
    q: Float[Array, "batch tokens heads dim"],
    k: Float[Array, "batch tokens heads dim"],
    v: Float[Array, "batch tokens heads dim"],
    *,
    scale: float,
    present: Bool[Array, "batch tokens"] | None = None,
) -> Float[Array, "batch tokens heads dim"]:
    """Differentiable. `present` is False at padding, and only this version of the op takes it."""
    batch, tokens, heads, dim = q.shape

    def one_head(arrays: tuple[Array, Array, Array, Array | None]) -> Array:
        q, k, v, visible = arrays
        scores = einsum32("qd,kd->qk", q, k) * scale
        if visible is not None:
            scores, v = jnp.where(visible, scores, _NO_SCORE), jnp.where(visible[:, None], v, 0)
        return einsum32("qk,kd->qd", jax.nn.softmax(scores).astype(v.dtype), v).astype(q.dtype)

    q, k, v = (array.swapaxes(1, 2).reshape(-1, tokens, dim) for array in (q, k, v))
    by_head = (q, k, v, None if present is None else jnp.repeat(present, heads, axis=0))
    if (at_once := max(_MOST_SCORES // tokens**2, 1)) >= len(q):
        out = jax.vmap(one_head)(by_head)
    else:  # Rematerialized, or a gradient would keep every head's scores after all.
        out = jax.lax.map(jax.checkpoint(one_head), by_head, batch_size=at_once)
    return out.reshape(batch, heads, tokens, dim).swapaxes(1, 2)


def cudnn_accepts(head_dim: int, value_bytes: int) -> bool:
    """Whether cuDNN's fused attention runs these heads on every GPU from Ampere on."""
    return value_bytes == 2 and head_dim <= 128 and head_dim % 8 == 0


def packed_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens heads dim"],
    v: Float[Array, "tokens heads dim"],
    lengths: Int[Array, " rows"],
    *,
    scale: float,
) -> Float[Array, "tokens heads dim"]:
    """Sequences of `lengths` lie end to end from token 0. The tokens past the last are padding, and give zeros."""
    starts, heads = jnp.cumsum(lengths) - lengths, jnp.arange(q.shape[1])[:, None]

    def gather(row: Array, positions: Array) -> tuple[Array, Array]:
        return k[starts[row] + positions, heads], v[starts[row] + positions, heads]

    # Queries that follow a prefix see all of it, so each sequence poses as the prefix of its own queries.
    keys = Keys(gather, v.shape[-1], prefix_only=True)
    return ragged_attention(q[:, :, None], lengths, 2 * lengths, keys, scale).out[:, :, 0]
