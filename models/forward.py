"""The served model as a plain differentiable function."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.decoder import Decoder


def forward(
    model: Decoder,
    input_ids: ArrayLike | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    input_embeds: ArrayLike | None = None,
) -> Float[Array, "batch length vocab"]:
    """float32 logits for `input_ids` `[batch, length]`, or for `input_embeds` `[batch, length, hidden]`.

    `attention_mask` is 0 at padding, which may be on either side; the logits there mean nothing. This works under
    `jax.jit` and `nnx.grad`. Traced ids cannot be checked, so there an id outside the vocabulary gives NaN.
    """
    if not isinstance(model, Decoder):
        raise InvalidArgumentError(f"model is a {type(model).__name__}, but must be a module from load_model.")
    if (input_ids is None) == (input_embeds is None):
        raise InvalidArgumentError("Pass exactly one of input_ids and input_embeds.")
    if input_embeds is None:
        x = model.embed(_checked_ids(input_ids, model.config.vocab_size))
    else:
        x = jnp.asarray(input_embeds, model.dtype)
        if x.ndim != 3 or x.shape[2] != model.config.hidden_size:
            raise InvalidArgumentError(
                f"input_embeds has shape {x.shape}, but must be [batch, length, {model.config.hidden_size}]."
            )
    present = jnp.ones(x.shape[:2], bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    if present.shape != x.shape[:2]:
        raise InvalidArgumentError(
            f"attention_mask has shape {present.shape}, but must match the input's {x.shape[:2]}."
        )
    seen = jnp.cumsum(present, axis=1, dtype=jnp.int32)
    ctx = Context(jnp.maximum(seen - 1, 0), jnp.broadcast_to(seen[:, -1:], seen.shape), present)
    return model.unembed(model(x, ctx)[0], norm=False)


def _checked_ids(input_ids: ArrayLike | None, vocab_size: int) -> Array:
    try:
        ids = input_ids if isinstance(input_ids, jax.core.Tracer) else np.asarray(input_ids)
    except ValueError:
        raise InvalidArgumentError(
            "input_ids has rows of different lengths. Pad them and pass attention_mask."
        ) from None
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InvalidArgumentError(f"input_ids is {ids.dtype}{list(ids.shape)}, but must be integers [batch, length].")
    if isinstance(ids, np.ndarray) and (bad := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise InvalidArgumentError(f"input_ids holds {bad[0]}, but ids run from 0 to {vocab_size - 1}.")
    return jnp.asarray(ids)
