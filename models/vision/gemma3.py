"""From images to the vectors that stand for them in a prompt: SigLIP, pooled and projected as in Gemma 3."""

import math

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.matmul import precision_of
from jaxserve.kernels.ops import Ops
from jaxserve.models.config import PixelSettings, Settings
from jaxserve.models.layers.image_encoder import Grids
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import declare
from jaxserve.models.vision.gemma3_pixels import Gemma3Pixels
from jaxserve.models.vision.gemma3_prompts import Gemma3Processor, ImageTokens
from jaxserve.models.vision.siglip import SiglipEncoder, SiglipTower


class Gemma3ImageEncoder(SiglipEncoder):
    def __init__(self, config: Settings, hidden_size: int, dtype: DTypeLike) -> None:
        def token(name: str, default: int) -> int:  # transformers has used both spellings.
            key = f"{name}_token_index" if f"{name}_token_index" in config else f"{name}_token_id"
            return config.integer(key, default, minimum=0)

        vision = config.section("vision_config")
        tower = SiglipTower.from_config(vision, dtype)
        count, side = config.integer("mm_tokens_per_image", 256), tower.image_size // tower.patch_size
        if math.isqrt(count) ** 2 != count or side % math.isqrt(count):
            raise config.refuse("mm_tokens_per_image", f"the square of a divisor of the {side} patches on a side")
        super().__init__(tower, math.isqrt(count), hidden_size, whole=True)
        self.tokens = nnx.static(
            ImageTokens(token("boi", 255_999), token("image", 262_144), token("eoi", 256_000), count)
        )
        self.norm = RMSNorm(self.tower.hidden_size, vision.number("layer_norm_eps", 1e-6), dtype, offset=1.0)
        shape = (self.tower.hidden_size, hidden_size)  # Stored the other way round from every other matrix.
        self.projection = declare(shape, dtype, (None, "embed"), std=self.tower.hidden_size**-0.5)
        self.placeholder = self.tokens.placeholder

    def processor(self, config: PixelSettings) -> Gemma3Processor:
        return Gemma3Processor(self.tokens, Gemma3Pixels.from_config(config, self.tower.image_size))

    def __call__(self, pixels: Array, grids: Grids, ops: Ops | None) -> Float[Array, "tokens hidden"]:
        patches, cells = self.tower(pixels, ops or Ops()), self.side
        each = math.isqrt(patches.shape[1]) // cells
        pooled = patches.reshape(len(patches), cells, each, cells, each, -1).mean((2, 4), jnp.float32)
        x = self.norm(pooled.reshape(-1, patches.shape[2])).astype(patches.dtype)
        return jnp.matmul(x, self.projection[...], precision=precision_of(x.dtype))
