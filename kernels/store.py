"""What lies between a layer's products, in plain XLA: norms, rotation, and the writes to the cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import added_up
from jaxserve.kernels.paged import PagedBatch, write_pool
from jaxserve.kernels.quantized import to_fp8


class Rotation(NamedTuple):
    """Turns the first `2 * pairs` dimensions of a head, pairing each with the one half-way along."""

    cos: Float[Array, "*tokens pairs"]
    sin: Float[Array, "*tokens pairs"]

    def of(self, x: Float[Array, "... dim"], interleaved: bool) -> Float[Array, "... dim"]:
        """`interleaved` pairs neighbours instead. The result is still in halves, which queries and keys agree on."""
        *tokens, pairs = self.cos.shape
        cos, sin = (table.reshape(*tokens, *(1,) * (x.ndim - table.ndim), pairs) for table in self)
        wide = x[..., : 2 * pairs].astype(jnp.float32)
        a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else (wide[..., :pairs], wide[..., pairs:])
        rotated = ((a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype))
        return jnp.concatenate((*rotated, x[..., 2 * pairs :]), axis=-1)


def rms_norm(x: Float[Array, "*any size"], weight: Float[Array, " size"], eps: float) -> Float[Array, "*any size"]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    weight: Float[Array, "*any size"]
    eps: float = field(metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})
    """It is added to the weight, which Gemma stores less one."""

    def __call__(self, x: Float[Array, "*any size"]) -> Float[Array, "*any size"]:
        weight = self.weight.astype(jnp.float32)
        return rms_norm(x, weight + self.offset if self.offset else weight, self.eps)


def add_norm(
    stream: Float[Array, "rows hidden"], parts: Float[Array, "parts rows hidden"], norm: Norm
) -> tuple[Array, Array]:
    """The residual stream with a block's result added, and that normalised."""
    joined = stream + added_up(parts)
    return joined, norm(joined)


def store_heads(
    qkv: Float[Array, "tokens kv_heads group+2 dim"],
    rotation: Rotation,
    pool: Float[Array, "pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    *,
    scales: Float[Array, "2"] | None = None,
    norms: tuple[Norm, Norm] | None = None,
    interleaved: bool,
) -> tuple[Float[Array, "tokens kv_heads group dim"], Array]:
    """Returns the rotated queries, and the pool with the rotated keys and the values. An FP8 pool has `scales`.

    `norms` are for each query and each key, before the rotation. They differ only in their weights.
    """
    q, k = qkv[:, :, :-2], qkv[:, :, -2]
    if norms is not None:
        q, k = norms[0](q), norms[1](k)
    kv = jnp.stack((rotation.of(k, interleaved), qkv[:, :, -1]), axis=2)
    kv = kv if scales is None else to_fp8(kv / scales[:, None])
    return rotation.of(q, interleaved), write_pool(pool, kv, batch)


def latent_parts(
    q: Array, entry: Array, weight: Array, rotation: Rotation, *, eps: float, interleaved: bool
) -> tuple[Array, Array, Array]:
    """The queries' rotated ends, the normalised latent and the rotated key."""
    rank, rope_dim = len(weight), entry.shape[-1] - len(weight)
    q_rope, k_rope = rotation.of(q[..., -rope_dim:], interleaved), rotation.of(entry[..., rank:], interleaved)
    return q_rope, rms_norm(entry[..., :rank], weight, eps), k_rope


def store_latents(
    q: Float[Array, "tokens heads plain_dim+rope_dim"],
    entry: Float[Array, "tokens rank+rope_dim"],
    weight: Float[Array, " rank"],
    rotation: Rotation,
    pool: Float[Array, "pages page_size rank+rope_dim"],
    batch: PagedBatch,
    *,
    scales: Float[Array, "2"] | None = None,
    eps: float,
    interleaved: bool,
) -> tuple[Array, Array, Array, Array]:
    """Returns `latent_parts`, and the pool with the last two of them."""
    parts = latent_parts(q, entry, weight, rotation, eps=eps, interleaved=interleaved)
    entries = jnp.concatenate(parts[1:], axis=-1)
    return *parts, write_pool(pool, entries if scales is None else to_fp8(entries / scales[0]), batch)
