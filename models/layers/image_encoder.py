"""What a decoder that reads images has as its `vision`."""

from collections.abc import Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from jaxserve.images.prompts import ImageProcessor
from jaxserve.kernels.ops import Ops


class ImageEncoder(nnx.Module):
    """From images to the vectors that stand for them in a prompt. A family subclasses this."""

    image_size: int
    """The side of the square that it takes, in pixels."""
    patches: int
    """The rows that it multiplies for one image."""
    tokens_per_image: int
    placeholder: int
    """The id that a prompt has for each of an image's tokens."""
    values_per_image: int
    """About the most activations that an image has at one time."""

    def processor(self, preprocessor_config: Mapping[str, Any]) -> ImageProcessor:
        """What prepares this encoder's images and prompts on the host. It refuses a setting that it cannot honour."""
        raise NotImplementedError

    def __call__(self, pixels: Float[Array, "images size size 3"], ops: Ops) -> Float[Array, "images tokens hidden"]:
        """The pixels are already normalised."""
        raise NotImplementedError
