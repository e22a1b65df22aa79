"""How SmolVLM and Idefics3 read an image: SigLIP on each of its tiles and on the whole, with neighbours joined."""

import math
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.images.framing import Framed, FramingProcessor, view_of
from jaxserve.kernels.ops import Ops
from jaxserve.models.config import PixelSettings, Settings
from jaxserve.models.layers.context import plain_context
from jaxserve.models.layers.image_encoder import Grids
from jaxserve.models.layers.linear import Linear
from jaxserve.models.vision.siglip import SiglipEncoder, SiglipTower

if TYPE_CHECKING:
    from PIL.Image import Image

_LANCZOS, _LONGEST_SIDE = 1, 4096
_AROUND = "<fake_token_around_image>"


class SmolVlmImageEncoder(SiglipEncoder):
    def __init__(self, config: Settings, hidden_size: int, dtype: DTypeLike) -> None:
        defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        tower = SiglipTower.from_config(config.section("vision_config").with_defaults(**defaults), dtype)
        self.merge, patches = config.integer("scale_factor", 2), tower.image_size // tower.patch_size
        if patches % self.merge:
            raise config.refuse(
                "scale_factor", f"a divisor of the {patches} patches on a side (image_size / patch_size)"
            )
        super().__init__(tower, patches // self.merge, hidden_size, whole=False)
        self.placeholder = config.integer("image_token_id", 128_257, minimum=0)
        self.projection = Linear({"_cell": tower.hidden_size * self.merge**2}, {"embed": hidden_size}, dtype)

    def processor(self, config: PixelSettings) -> FramingProcessor:
        size, placeholder, grid = self.tower.image_size, self.placeholder, (self.side, self.side)
        config.section("max_image_size").expect(longest_edge=size)
        longest = config.section("size").integer("longest_edge", 4 * size) if config.flag("do_resize", True) else None
        splits, resample = config.flag("do_image_splitting", True), config.resample(_LANCZOS)

        def frame(image: "Image") -> Framed:
            if longest is not None:
                image = image.resize(_with_longest(image.size, longest), resample)
            tiles, text = list["Image"](), list[str | int]()
            if splits:
                image = image.resize(_in_whole_tiles(image.size, size), resample)
            for row in range(image.height // size) if splits and image.size != (size, size) else ():
                for column in range(image.width // size):
                    tiles.append(image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)))
                    text += [f"{_AROUND}<row_{row + 1}_col_{column + 1}>", placeholder]
                text.append("\n")
            text += ["\n" * bool(tiles) + f"{_AROUND}<global-img>", placeholder, _AROUND]
            squares = (*tiles, image.resize((size, size), resample))
            return Framed([view_of(np.asarray(square)[None], grid) for square in squares], text)

        return FramingProcessor(placeholder, *config.normalization(0.5, 0.5), frame)

    def __call__(self, pixels: Array, grids: Grids, ops: Ops | None) -> Float[Array, "tokens hidden"]:
        patches = self.tower(pixels, ops or Ops())
        cells = patches.reshape(-1, self.side, self.merge, self.side, self.merge, patches.shape[2]).swapaxes(2, 3)
        cells = cells.reshape(1, -1, *self.projection.input_shape)
        return self.projection(cells, plain_context(cells))[0]


def _scaled(sizes: tuple[int, int], longer: int) -> tuple[int, int]:
    """The width and the height, with the longer of them changed. The arithmetic is the processor's, to the bit."""
    ratio = sizes[0] / sizes[1]
    return (longer, int(longer / ratio)) if sizes[0] >= sizes[1] else (int(longer * ratio), longer)


def _with_longest(sizes: tuple[int, int], longest: int) -> tuple[int, int]:
    """The shorter side becomes even."""
    width, height = _scaled(sizes, longest)
    wide = sizes[0] >= sizes[1]
    sizes = (width, max(height + height % 2, 1)) if wide else (max(width + width % 2, 1), height)
    width, height = _scaled(sizes, _LONGEST_SIDE) if max(sizes) > _LONGEST_SIDE else sizes
    return max(width, 1), max(height, 1)


def _in_whole_tiles(sizes: tuple[int, int], tile: int) -> tuple[int, int]:
    width, height = _scaled(sizes, math.ceil(max(sizes) / tile) * tile)
    return max(math.ceil(width / tile), 1) * tile, max(math.ceil(height / tile), 1) * tile
