"""From the hidden states of packed sequences to one vector for each, as sentence-transformers defines it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import spread

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SCORE_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    """Their vectors are concatenated."""
    normalize: bool = False
    dimensions: int | None = None
    """Keep only this many, after normalising."""

    def __call__(self, h: Float[Array, "tokens hidden"], lengths: Int[Array, " rows"]) -> Float[Array, "rows size"]:
        """In float32. The vector of an unused row means nothing."""
        vectors = jnp.concatenate([_pool(mode, h, lengths).astype(jnp.float32) for mode in self.modes], axis=1)
        if self.normalize:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : self.dimensions]


def _pool(mode: str, h: Array, lengths: Array) -> Array:
    ends = jnp.cumsum(lengths)
    if mode in ("cls", "lasttoken"):
        return h[ends - lengths if mode == "cls" else ends - 1]
    row, position = spread(lengths, len(h))
    row = jnp.where(position < lengths[row], row, len(lengths))
    if mode == "max":
        return jax.ops.segment_max(h, row, len(lengths), indices_are_sorted=True)
    count = jnp.maximum(lengths, 1).astype(jnp.float32)[:, None]
    if mode == "weightedmean":
        return _sums(h * (position[:, None] + 1).astype(jnp.float32), row, len(lengths)) / (count * (count + 1) / 2)
    return _sums(h, row, len(lengths)) / (count if mode == "mean" else jnp.sqrt(count))


def _sums(h: Float[Array, "tokens hidden"], row: Int[Array, " tokens"], rows: int) -> Float[Array, "rows hidden"]:
    """As a product, since a scatter on a GPU adds in another order each time."""
    member, finite = row == jnp.arange(rows)[:, None], jnp.isfinite(h).all(axis=1)
    # 0 * NaN is NaN, so a sequence that overflowed is left out of the product, and marked afterwards.
    sums = einsum32("rt,th->rh", member.astype(h.dtype), jnp.where(finite[:, None], h, 0))
    return jnp.where((member & ~finite).any(axis=1, keepdims=True), jnp.nan, sums)
