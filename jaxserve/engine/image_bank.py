"""The encoded images on the device: what fills the bank, and the host's record of what is in it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxserve.engine.pages import ImageSpan
from jaxserve.kernels.ops import Ops
from jaxserve.models.vision import ImageEncoder

BATCH_SIZES = (8, 4, 2, 1)
"""Any number of images is a sum of these, so the tower never runs on padding."""


class ImageBatch(TypedDict):
    slots: np.ndarray
    pixels: np.ndarray


class ImageBank:
    """Least recently used first. A slot can be reused at once, since the device runs the steps in order."""

    def __init__(self, slots: int) -> None:
        self.encoded = 0
        self._size = slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()

    def __getitem__(self, image: ImageSpan) -> int:
        return self._slots[image.digest]

    def hold(self, images: Sequence[ImageSpan]) -> list[ImageBatch]:
        """Gives each of one step's images a slot. Returns those that have to be encoded first."""
        new = {image.digest: image.pixels for image in images if image.digest not in self._slots}
        for image in images:
            if image.digest in self._slots:
                self._slots.move_to_end(image.digest)
        for digest in new:
            full = len(self._slots) == self._size
            self._slots[digest] = self._slots.popitem(last=False)[1] if full else len(self._slots)
        self.encoded += len(new)
        left, batches = list(new), []
        while left:
            size = next(size for size in BATCH_SIZES if size <= len(left))
            taken, left = left[:size], left[size:]
            slots = np.array([self._slots[digest] for digest in taken], np.int32)
            batches.append(ImageBatch(slots=slots, pixels=np.stack([new[digest] for digest in taken])))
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
