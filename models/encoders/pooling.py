"""From the hidden states of packed sequences to one vector for each, as sentence-transformers defines it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import spread

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SCORE_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(np.minimum(logits, 0)) / (1 + np.exp(-np.abs(logits))),  # Exact for tiny scores.
    "Tanh": np.tanh,
}
DENSE_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Dense:
    activation: str
    adds_input: bool
    digest: str
    """Of the arrays, which are compared by it."""
    weight: np.ndarray = field(compare=False, repr=False)
    bias: np.ndarray | None = field(compare=False, repr=False)
    residual: np.ndarray | None = field(compare=False, repr=False)
    """Brings the input that is added to the size of the output, if the two differ."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = DENSE_ACTIVATIONS[self.activation](x @ self.weight.T + (0 if self.bias is None else self.bias))
        if not self.adds_input:
            return y
        return y + (x if self.residual is None else x @ self.residual.T)


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """Their vectors are concatenated."""
    size: int
    """Of the vector that the last step gives."""
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()
    """Each is a `Dense` or `normalize`. They run on the host, in float32."""
    dimensions: int | None = None
    """Keep only this many, after the steps, unless a call asks for a number of its own."""

    @property
    def normalizes(self) -> bool:
        return self.steps[-1:] == (normalize,)

    def finish(self, pooled: np.ndarray, dimensions: int | None) -> np.ndarray:
        """`[rows, size]`. A row that is not finite anywhere on the way comes out as NaN."""
        vectors, finite = pooled, np.isfinite(pooled).all(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            for step in self.steps:
                vectors = step(vectors)
            vectors = vectors[:, : dimensions or self.dimensions]
            vectors = normalize(vectors) if dimensions and self.normalizes else vectors
        return vectors if finite.all() else np.where(finite, vectors, np.nan)


def pool(
    modes: tuple[str, ...], h: Float[Array, "tokens hidden"], lengths: Int[Array, " rows"]
) -> Float[Array, "rows size"]:
    """In float32. The vector of an unused row means nothing."""
    return jnp.concatenate([_pool(mode, h, lengths).astype(jnp.float32) for mode in modes], axis=1)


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
