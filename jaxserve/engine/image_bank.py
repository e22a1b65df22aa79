"""The encoded images on the device: what fills the bank, and the host's record of what is in it."""

from collections.abc import Sequence
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxserve.engine.pages import ImageSpan
from jaxserve.engine.recent import Recent
from jaxserve.kernels.ops import Ops
from jaxserve.models.vision import ImageEncoder

BATCH_SIZES = (8, 4, 2, 1)
"""Any number of images is a sum of these, so the tower never runs on padding."""


class ImageBatch(TypedDict):
    slots: np.ndarray
    pixels: np.ndarray


class ImageBank:
    def __init__(self, slots: int) -> None:
        self.encoded = 0
        self._slots = Recent[bytes](slots)

    def __getitem__(self, image: ImageSpan) -> int:
        return self._slots[image.digest]

    def clear(self) -> None:
        self._slots.clear()

    def hold(self, images: Sequence[ImageSpan]) -> list[ImageBatch]:
        """Gives each of one step's images a slot. Returns those that have to be encoded first."""
        pixels = {image.digest: image.pixels for image in images}
        left, batches = self._slots.hold(pixels), []
        self.encoded += len(left)
        while left:
            size = next(size for size in BATCH_SIZES if size <= len(left))
            taken, left = left[:size], left[size:]
            slots = np.array([self._slots[digest] for digest in taken], np.int32)
            batches.append(ImageBatch(slots=slots, pixels=np.stack([pixels[digest] for digest in taken])))
        return batches


def encode_images(
    bank: Float[Array, "slots count hidden"],
    slots: Int[Array, " images"],
    pixels: UInt8[Array, "images size size 3"],
    scale_and_offset: Float[Array, "2 3"],
    encoder: ImageEncoder,
    ops: Ops,
) -> Array:
    scale, offset = scale_and_offset
    return bank.at[slots].set(encoder(pixels.astype(jnp.float32) * scale + offset, ops))
