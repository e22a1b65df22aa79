"""Attention in which a token sees its whole sequence, with no cache: the XLA references for encoders."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import Tiles, cut_tiles

_MOST_SCORES = 2**26  # Held at once: 256 MB in float32.
_NO_SCORE = -1e30  # Finite, so that a sequence of nothing but padding gives no NaN.
_QUERY_TILE = 64
_KEY_BLOCK = 128


def by_offset(scores: Array, offsets: Int[Array, "queries keys"], reach: int | None, bias: Array | None) -> Array:
    """`scores` `[..., queries, keys]`, changed by how far each key lies after its query.

    A query sees no key that is more than `reach` away. `bias` `[..., 2 * n + 1]` is added for the offsets from -n to n,
    and its first and last entries hold for all beyond.
    """
    if bias is not None:
        farthest = bias.shape[-1] // 2
        scores += jnp.asarray(bias)[..., jnp.clip(offsets, -farthest, farthest) + farthest]
    return scores if reach is None else jnp.where(jnp.abs(offsets) <= reach, scores, _NO_SCORE)


def all_offsets(tokens: int) -> Int[Array, "tokens tokens"]:
    return jnp.arange(tokens) - jnp.arange(tokens)[:, None]


def full_attention(
    q: Float[Array, "batch tokens heads dim"],
    k: Float[Array, "batch tokens heads dim"],
    v: Float[Array, "batch tokens heads dim"],
    *,
    scale: float,
    present: Bool[Array, "batch tokens"] | None = None,
    reach: int | None = None,
    bias: Float[Array, "heads offsets"] | None = None,
    segments: Int[Array, "batch tokens"] | None = None,
) -> Float[Array, "batch tokens heads dim"]:
    """Differentiable. Only this version of the op takes the last four arguments.

    `present` is False at padding, and a token sees only those of its own segment. The other two are `by_offset`'s.
    """
    batch, tokens, heads, dim = q.shape

    def one_head(arrays: tuple[Array, Array, Array, Array | None, Array | None, Array | None]) -> Array:
        q, k, v, visible, segment, own_bias = arrays
        scores = by_offset(einsum32("qd,kd->qk", q, k) * scale, all_offsets(tokens), reach, own_bias)
        if segment is not None:
            scores = jnp.where(segment[:, None] == segment, scores, _NO_SCORE)
        if visible is not None:
            scores, v = jnp.where(visible, scores, _NO_SCORE), jnp.where(visible[:, None], v, 0)
        return einsum32("qk,kd->qd", jax.nn.softmax(scores).astype(v.dtype), v).astype(q.dtype)

    q, k, v = (array.swapaxes(1, 2).reshape(-1, tokens, dim) for array in (q, k, v))
    visible, segments = (None if each is None else jnp.repeat(each, heads, axis=0) for each in (present, segments))
    by_head = (q, k, v, visible, segments, None if bias is None else jnp.tile(bias, (batch, 1)))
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
    reach: int | None = None,
    bias: Float[Array, "heads offsets"] | None = None,
) -> Float[Array, "tokens heads dim"]:
    """Sequences of `lengths` lie end to end from token 0. The tokens past the last are padding, and give zeros.

    `reach` and `bias` are those of `by_offset`. Keys that are out of reach of a whole tile of queries are not read.
    """
    tokens, heads, dim = q.shape
    height, margin = min(tokens, _QUERY_TILE), tokens if reach is None else min(reach, tokens)
    tiles, rows = cut_tiles(lengths, lengths, tokens, height), jnp.arange(height)[:, None]
    q = jnp.pad(q, ((0, height - 1), (0, 0), (0, 0)))  # Lets the last tile be sliced whole.

    def one_tile(index: Array, out: Array) -> Array:
        tile = Tiles(*(column[index] for column in tiles))
        queries = jax.lax.dynamic_slice_in_dim(q, tile.start, height).swapaxes(0, 1)
        # Keys are counted from the tile's first query.
        begin = -jnp.minimum(tile.position, margin)
        end = jnp.minimum(lengths[tile.row] - tile.position, tile.size + margin)

        def one_block(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, acc = state
            at = begin + block * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
            # Past the end, the last key is read again: a neighbour's value may be NaN, and 0 * NaN is NaN.
            place = tile.start + jnp.minimum(at, end - 1), jnp.arange(heads)[:, None]
            scores = by_offset(einsum32("hqd,hkd->hqk", queries, k[place]) * scale, at - rows, reach, bias)
            scores = jnp.where(at < end, scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            acc = acc * decay + einsum32("hqk,hkd->hqd", weights.astype(v.dtype), v[place])
            return new_top, total * decay + weights.sum(-1, keepdims=True), acc

        zeros = jnp.zeros((heads, height, 1), jnp.float32)
        start = (zeros + _NO_SCORE, zeros, jnp.zeros((heads, height, dim), jnp.float32))
        _, total, acc = jax.lax.fori_loop(0, -(-(end - begin) // _KEY_BLOCK), one_block, start)
        # Tiles are written in order, so the zeros past one's end replace nothing.
        own = jnp.where(rows < tile.size, acc / total, 0).astype(out.dtype).swapaxes(0, 1)
        return jax.lax.dynamic_update_slice_in_dim(out, own, tile.start, 0)

    return jax.lax.fori_loop(0, jnp.count_nonzero(tiles.size), one_tile, jnp.zeros_like(q))[:tokens]
