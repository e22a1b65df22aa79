"""The served model as a plain differentiable function."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.ops import Ops
from jaxserve.models.bert import BertModel
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.ids import checked_ids


def forward(
    model: Decoder | BertModel,
    input_ids: ArrayLike | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    input_embeds: ArrayLike | None = None,
    pixel_values: ArrayLike | None = None,
    token_type_ids: ArrayLike | None = None,
) -> Float[Array, "batch length vocab"]:
    """float32 logits for `input_ids` `[batch, length]`, or for `input_embeds` `[batch, length, hidden]`.

    `attention_mask` is 0 at padding, which may be on either side; the logits there mean nothing. This works under
    `jax.jit` and `nnx.grad`. Traced ids cannot be checked, so there an id outside the vocabulary gives NaN.

    `pixel_values` `[images, 3, size, size]`, normalised, fill the ids' runs of image placeholders in order. An encoder
    takes `token_type_ids`, and gives its last hidden states or, if it has a classifier, that one's logits.
    """
    if isinstance(model, BertModel):
        _refuse_unused("a decoder", input_embeds=input_embeds, pixel_values=pixel_values)
        return model.forward(checked_ids("input_ids", input_ids, 2**31), attention_mask, token_type_ids)
    if not isinstance(model, Decoder):
        raise InvalidArgumentError(f"model is a {type(model).__name__}, but must be a module from load_model.")
    _refuse_unused("an encoder", token_type_ids=token_type_ids)
    if (input_ids is None) == (input_embeds is None):
        raise InvalidArgumentError("Pass exactly one of input_ids and input_embeds.")
    ahead = None
    if input_embeds is not None:
        _refuse_unused("input_ids", pixel_values=pixel_values)
        x = jnp.asarray(input_embeds, model.dtype)
        if x.ndim != 3 or x.shape[2] != model.config.hidden_size:
            raise InvalidArgumentError(
                f"input_embeds has shape {x.shape}, but must be [batch, length, {model.config.hidden_size}]."
            )
    elif pixel_values is None or np.shape(pixel_values)[:1] == (0,):
        x = model.embed(checked_ids("input_ids", input_ids, model.config.vocab_size))
    else:
        x, ahead = _with_images(model, input_ids, jnp.asarray(pixel_values))
    present = jnp.ones(x.shape[:2], bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    if present.shape != x.shape[:2]:
        raise InvalidArgumentError(
            f"attention_mask has shape {present.shape}, but must match the input's {x.shape[:2]}."
        )
    seen = jnp.cumsum(present, axis=1, dtype=jnp.int32)
    positions = jnp.maximum(seen - 1, 0)
    last_visible = None if ahead is None else positions + ahead
    ctx = Context(positions, jnp.broadcast_to(seen[:, -1:], seen.shape), present, last_visible)
    return model.unembed(model(x, ctx)[0], norm=False)


def _with_images(model: Decoder, input_ids: ArrayLike | None, pixels: Array) -> tuple[Array, Array]:
    """The embeddings, and how far ahead each token sees."""
    if (vision := model.vision) is None:
        raise InvalidArgumentError("pixel_values needs a model that reads images, and this one reads only text.")
    _, placeholder, _, count = vision.tokens
    if pixels.shape[1:] != (3, size := vision.tower.image_size, size):
        raise InvalidArgumentError(f"pixel_values has shape {pixels.shape}, but must be [images, 3, {size}, {size}].")
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise InvalidArgumentError(f"pixel_values is {pixels.dtype}, but must be floats that are already normalised.")
    ids = checked_ids("input_ids", input_ids, max(model.config.vocab_size, placeholder + 1))
    is_image = ids == placeholder
    if not isinstance(is_image, jax.core.Tracer) and is_image.sum() != len(pixels) * count:
        raise InvalidArgumentError(
            f"input_ids has {is_image.sum()} image placeholders, but {len(pixels)} images need {count} each."
        )
    vectors = vision(pixels.transpose(0, 2, 3, 1), Ops()).reshape(len(pixels) * count, -1)
    number = jnp.cumsum(is_image).reshape(ids.shape) - 1
    # As with a bad id, a traced count that is wrong gives NaN.
    images = jnp.where(is_image.sum() == len(vectors), vectors[number], jnp.nan)
    x = jnp.where(is_image[..., None], images, model.embed(jnp.where(is_image, 0, ids)))
    return x, jnp.where(is_image, count - 1 - number % count, 0)


def _refuse_unused(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidArgumentError(f"{name} needs {needed}. Leave it out.")
