"""What the towers for images of any size have in common.

A *cell* is the square of patches that becomes one token. An image is its cells, row by row, and several images lie end
to end, so one program serves all shapes that add up to its size.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxserve.images.prompts import ImageShapes
from jaxserve.kernels.attention.bidirectional import full_attention
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import spread
from jaxserve.kernels.store import Rotation
from jaxserve.models.layers.image_encoder import Grids

if TYPE_CHECKING:
    from PIL.Image import Image


def cell_shapes(patch: int, merge: int, buckets: tuple[int, ...], most: int, width: int, **kind: bool) -> ImageShapes:
    """A cell has `merge` patches on a side."""
    return ImageShapes((merge * patch, merge * patch, 3), 1, merge * merge, buckets, most, width, **kind)


def cells_of(image: "Image", grid: tuple[int, int], side: int, resample: int) -> UInt8[np.ndarray, "cells side side 3"]:
    pixels = np.asarray(image.resize((grid[1] * side, grid[0] * side), resample))
    return pixels.reshape(grid[0], side, grid[1], side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)


def patches_of(cells: Float[Array, "cells side side 3"], merge: int) -> Float[Array, "patches size size 3"]:
    size = cells.shape[1] // merge
    return cells.reshape(-1, merge, size, merge, size, 3).swapaxes(2, 3).reshape(-1, size, size, 3)


def joined(patches: Float[Array, "patches size size 3"], merge: int) -> Float[Array, "cells side side 3"]:
    """The reverse of `patches_of`."""
    size = patches.shape[1]
    return patches.reshape(-1, merge, merge, size, size, 3).swapaxes(2, 3).reshape(-1, merge * size, merge * size, 3)


class Patches(NamedTuple):
    """Where each patch lies."""

    image: Int[Array, " patches"]
    """-1 past the last one."""
    place: Int[Array, "patches 2"]
    """Its row and its column."""
    extent: Int[Array, "patches 2"]
    """Those that its image has."""
    lengths: Int[Array, " images"]

    @classmethod
    def of(cls, grids: Grids, cells: int, merge: int) -> "Patches":
        lengths = grids.prod(1) * merge**2
        image, index = spread(lengths, cells * merge**2)
        cell, within = jnp.divmod(index, merge**2)
        corner = jnp.stack(jnp.divmod(cell, jnp.maximum(grids[image, 1], 1)), 1) * merge
        present = index < lengths[image]
        place = jnp.where(present[:, None], corner + jnp.stack(jnp.divmod(within, merge), 1), 0)
        return cls(jnp.where(present, image, -1), place, grids[image] * merge, lengths)

    def rotation(self, head_dim: int, theta: float) -> Rotation:
        """`[patches, 2, head_dim / 4]`: a quarter of a head's dimensions' worth of pairs for each axis."""
        angles = self.place[..., None] * jnp.asarray(theta ** (-np.arange(0, head_dim, 4) / head_dim), jnp.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    def attend(self, q: Array, k: Array, v: Array, scale: float, ops: Ops | None) -> Float[Array, "patches heads dim"]:
        """Each patch sees its own image."""
        if ops is None:
            return full_attention(q[None], k[None], v[None], scale=scale, segments=self.image[None])[0]
        return ops["packed_attention"](q, k, v, self.lengths, scale=scale)
