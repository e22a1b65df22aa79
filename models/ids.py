"""Checking ids that a caller hands straight to a model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxserve.errors import InvalidArgumentError


def checked_ids(name: str, value: ArrayLike | None, count: int) -> Int[Array, "batch length"]:
    """Ids from 0 to `count - 1`. Of traced ones, only the shape and the type can be checked."""
    try:
        ids = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    except ValueError:
        raise InvalidArgumentError(f"{name} has rows of different lengths. Pad them and pass attention_mask.") from None
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InvalidArgumentError(f"{name} is {ids.dtype}{list(ids.shape)}, but must be integers [batch, length].")
    if isinstance(ids, np.ndarray) and (bad := ids[(ids < 0) | (ids >= count)]).size:
        raise InvalidArgumentError(f"{name} holds {bad[0]}, but ids run from 0 to {count - 1}.")
    return jnp.asarray(ids)
