"""What a decoder that reads images has as its `vision`."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxserve.images.prompts import ImageProcessor, ImageShapes
from jaxserve.kernels.ops import Ops
from jaxserve.models.config import PixelSettings

type Grids = Int[Array, "images 2"]
"""The rows and the columns of each image's tokens. Unused entries are 0."""


class ImageEncoder(nnx.Module):
    """From images to the vectors that stand for them in a prompt. A family subclasses this."""

    shapes: ImageShapes
    placeholder: int
    """The id that a prompt has for each of an image's tokens."""
    values_per_unit: int
    """About the most activations that a unit of pixels has at one time."""
    grid_argument: ClassVar[str | None] = None
    """What transformers' processor gives beside `pixel_values`, to say how those are laid out."""

    def processor(self, config: PixelSettings) -> ImageProcessor:
        """What prepares this encoder's images and prompts on the host. It refuses a setting that it cannot honour."""
        raise NotImplementedError

    def from_processor(self, pixel_values: Array, grid_argument: Array | None) -> tuple[Array, Grids]:
        """The arguments of a call, from the arrays of transformers' processor, which may be traced."""
        raise NotImplementedError

    def __call__(
        self, pixels: Float[Array, "units *unit"], grids: Grids, ops: Ops | None
    ) -> Float[Array, "tokens width"]:
        """The pixels are already normalised, and the images lie end to end. Without `ops`, it is differentiable."""
        raise NotImplementedError


def with_images(
    embeds: Float[Array, "batch tokens hidden"], is_image: Bool[Array, "batch tokens"], vectors: Array
) -> tuple[Array, list[Array]]:
    """The embeddings with each image token's vector in its place, and `Edits.added` from the rest of a wider one."""
    first, *rest = jnp.split(vectors, vectors.shape[-1] // embeds.shape[-1], axis=-1)
    return jnp.where(is_image[..., None], first, embeds), [jnp.where(is_image[..., None], each, 0) for each in rest]
