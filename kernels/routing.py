"""Choosing each token's experts, in float32 and in plain XLA."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

NO_EXPERT = -1


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    sigmoid: bool = False
    """Score each expert alone, and not by a softmax over all."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many of the consecutive groups."""
    group_rank: int = 1
    """A group scores the sum of this many of its best experts."""
    normalize: bool = False
    scale: float = 1.0
    always: int = 0
    """Experts after the routed ones that every token takes, with weight 1."""


def route(
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    present: Bool[Array, " tokens"],
    routing: Routing,
    forced: Int[Array, "tokens top_k"] | None = None,
) -> tuple[Int[Array, "tokens top_k+always"], Float[Array, "tokens top_k+always"]]:
    """The chosen experts, best first, and their weights. The bias affects only the choice. Padding gets `NO_EXPERT`.

    A token whose `forced` experts are not `NO_EXPERT` takes those, with the weights that its own scores give them.
    """
    tokens = len(logits)
    scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    ranks = jax.lax.stop_gradient(scores if bias is None else scores + bias)
    if routing.top_groups < routing.groups:
        grouped = ranks.reshape(tokens, routing.groups, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, routing.group_rank)[0].sum(-1), routing.top_groups)[1]
        kept = (best[:, :, None] == jnp.arange(routing.groups)).any(1)
        ranks = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(tokens, -1)
    chosen = jax.lax.top_k(ranks, routing.top_k)[1]
    chosen = chosen if forced is None else jnp.where(forced[:, :1] == NO_EXPERT, chosen, forced)
    weights = jnp.take_along_axis(scores, chosen, 1)
    if routing.normalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    always = jnp.tile(routing.experts + jnp.arange(routing.always, dtype=jnp.int32), (tokens, 1))
    chosen = jnp.where(present[:, None], jnp.hstack((chosen, always)), NO_EXPERT)
    return chosen, jnp.hstack((weights * routing.scale, jnp.ones(always.shape, jnp.float32)))
