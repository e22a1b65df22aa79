"""What each token's own LoRA adapter adds to a product, in plain XLA."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.kernels.experts import Gate
from jaxserve.kernels.matmul import added_up, dense, finished, narrow_dense


def own_slot(h: Float[Array, "batch tokens *any slots rank"], slots: Int[Array, "batch tokens"] | None) -> Array:
    """Zero but for each token's own adapter. Multiplying by all of a few adapters costs less than gathering one."""
    if slots is None:
        return h
    own = slots[..., None] == jnp.arange(h.shape[-2])
    return jnp.where(own.reshape(*slots.shape, *(1,) * (h.ndim - 4), -1, 1), h, 0)


def add_low_rank(
    parts: Float[Array, "parts 1 tokens *outputs"],
    x: Float[Array, "1 tokens *inputs"],
    a: Float[Array, "slots rank *inputs"],
    b: Float[Array, "*outputs slots rank"],
    slots: Int[Array, "1 tokens"],
    *,
    gate: Gate | None,
) -> Array:
    """The sum of the `parts` of a product of `x`, and of the adapters' own. A token with slot -1 has none."""
    return finished(added_up(parts) + dense(own_slot(narrow_dense(x, a), slots), b), gate, in_parts=False)
