"""From images to the vectors that stand for them in a prompt: SigLIP, pooled and projected as in Gemma 3."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import precision_of
from jaxserve.kernels.ops import Ops
from jaxserve.models.config import Settings
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import declare
from jaxserve.models.siglip import SiglipTower


class ImageTokens(NamedTuple):
    """An image in a prompt is `start`, then `length` times `placeholder`, then `end`."""

    start: int
    placeholder: int
    end: int
    length: int


class ImageEncoder(nnx.Module):
    def __init__(self, config: Settings, hidden_size: int, dtype: DTypeLike) -> None:
        def token(name: str, default: int) -> int:  # transformers has used both spellings.
            key = f"{name}_token_index" if f"{name}_token_index" in config else f"{name}_token_id"
            return config.integer(key, default, minimum=0)

        vision = config.section("vision_config")
        self.tower = SiglipTower.from_config(vision, dtype)
        count, side = config.integer("mm_tokens_per_image", 256), self.tower.image_size // self.tower.patch_size
        if math.isqrt(count) ** 2 != count or side % math.isqrt(count):
            raise config.refuse("mm_tokens_per_image", f"the square of a divisor of the {side} patches on a side")
        self.tokens = nnx.static(
            ImageTokens(token("boi", 255_999), token("image", 262_144), token("eoi", 256_000), count)
        )
        self.norm = RMSNorm(self.tower.hidden_size, vision.number("layer_norm_eps", 1e-6), dtype, offset=1.0)
        shape = (self.tower.hidden_size, hidden_size)  # Stored the other way round from every other matrix.
        self.projection = declare(shape, dtype, (None, "embed"), std=self.tower.hidden_size**-0.5)

    @property
    def values_per_image(self) -> int:
        """About the most activations that an image has at one time."""
        return 12 * self.tower.positions.size

    def __call__(self, pixels: Float[Array, "images size size 3"], ops: Ops) -> Float[Array, "images count hidden"]:
        patches, cells = self.tower(pixels, ops), math.isqrt(self.tokens.length)
        each = math.isqrt(patches.shape[1]) // cells
        pooled = patches.reshape(len(patches), cells, each, cells, each, -1).mean((2, 4), jnp.float32)
        x = self.norm(pooled.reshape(len(patches), cells * cells, -1)).astype(patches.dtype)
        return jnp.matmul(x, self.projection[...], precision=precision_of(x.dtype))
