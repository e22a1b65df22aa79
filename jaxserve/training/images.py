"""Images in `forward`: from the arrays of transformers' processor to embeddings and positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.prompts import ImageShapes
from jaxserve.kernels.paged import spread
from jaxserve.models.ids import checked_ids
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.image_encoder import with_images


class WithImages(NamedTuple):
    embeds: Float[Array, "batch length hidden"]
    added: list[Array]
    ids: Int[Array, "batch length"]
    """-1 within images."""
    number: Int[Array, "batch length"]
    grid: Int[Array, "batch length 2"]
    """Each token's place in its image, and that image's rows and columns. A token of text is an image of one."""
    shapes: ImageShapes

    def placed(self, ctx: Context) -> Context:
        ahead = self.grid.prod(2) - 1 - self.number
        if self.shapes.whole:
            return replace(ctx, last_visible=ctx.positions + ahead)
        if not self.shapes.on_grid:
            return ctx
        moves = jnp.where(ctx.present & (ahead == 0), self.grid.max(2), 0)
        within = jnp.stack((0 * self.number, *jnp.divmod(self.number, self.grid[..., 1])), 2)
        return replace(ctx, rope_positions=(jnp.cumsum(moves, 1) - moves)[..., None] + within)


def embed_with_images(
    model: Decoder, input_ids: ArrayLike | None, pixel_values: Array, layouts: Mapping[str, ArrayLike | None]
) -> WithImages:
    """`layouts` has every family's `grid_argument`."""
    if (vision := model.vision) is None:
        raise InvalidArgumentError("pixel_values needs a model that reads images, and this one reads only text.")
    for name, value in layouts.items():
        if (value is None) == (name == vision.grid_argument):
            remedy = "needs it beside pixel_values" if value is None else "has no use for it"
            raise InvalidArgumentError(f"{name} is {'missing' if value is None else 'given'}, but this model {remedy}.")
    if not jnp.issubdtype(pixel_values.dtype, jnp.floating):
        raise InvalidArgumentError(
            f"pixel_values is {pixel_values.dtype}, but must be floats that are already normalised."
        )
    layout = None if vision.grid_argument is None else jnp.asarray(layouts[vision.grid_argument], jnp.int32)
    pixels, grids = vision.from_processor(pixel_values, layout)
    ids = checked_ids("input_ids", input_ids, max(model.config.vocab_size, vision.placeholder + 1))
    is_image, counts, room = ids == vision.placeholder, grids.prod(1), len(pixels) * vision.shapes.unit_tokens
    fits = (is_image.sum() == counts.sum()) & (counts.sum() <= room)
    if not isinstance(fits, jax.core.Tracer) and not fits:
        raise InvalidArgumentError(
            f"input_ids has {is_image.sum()} image placeholders, but the {jnp.count_nonzero(counts)} images need "
            f"{counts.sum()}, and pixel_values holds {room}."
        )
    number = jnp.maximum(jnp.cumsum(is_image).reshape(ids.shape) - 1, 0)
    image, index = (each[number] for each in spread(counts, room))
    # As with a bad id, a traced count that is wrong gives NaN.
    vectors = jnp.where(fits, vision(pixels, grids, None)[number], jnp.nan)
    return WithImages(
        *with_images(model.embed(jnp.where(is_image, 0, ids)), is_image, vectors),
        jnp.where(is_image, -1, ids),
        jnp.where(is_image, index, 0),
        jnp.where(is_image[..., None], grids[image], 1),
        vision.shapes,
    )
