"""From an image to the squares of pixels that Gemma 3's tower takes, as `preprocessor_config.json` describes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt8

from jaxserve.models.config import PixelSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_BILINEAR = 2


@dataclass(frozen=True)
class Gemma3Pixels:
    """Resizing and cropping. Pixels stay bytes: the tower's input is `pixels * scale + offset`, by channel."""

    size: int
    resample: int
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    pan_and_scan: bool
    """Whether the checkpoint asks for `crops` by default."""
    min_crop_size: int
    max_crops: int
    min_ratio: float

    @classmethod
    def from_config(cls, config: PixelSettings, image_size: int) -> "Gemma3Pixels":
        """Absent keys have Gemma 3's values. `image_size` is the tower's, the only one that it has positions for."""
        config.expect(do_resize=True, do_pad=False)
        square = {"height": image_size, "width": image_size}
        size = config.get("size", square)
        if isinstance(size, Mapping):
            size = {key: value for key, value in size.items() if value is not None}
        elif size == image_size:
            config.expect(default_to_square=True)
        if size not in (square, image_size, [image_size] * 2):
            raise config.refuse("size", f"the vision tower's {square}")
        scale, offset = config.normalization(0.5, 0.5)
        return cls(
            size=image_size,
            resample=config.resample(_BILINEAR),
            scale=scale,
            offset=offset,
            pan_and_scan=config.flag("do_pan_and_scan", False),
            min_crop_size=config.integer("pan_and_scan_min_crop_size", 256),
            max_crops=config.integer("pan_and_scan_max_num_crops", 4),
            min_ratio=config.number("pan_and_scan_min_ratio_to_activate", 1.2),
        )

    def resize(self, image: "Image") -> UInt8[np.ndarray, "size size 3"]:
        """`image` is from `open_image` or `crops`. It is stretched, not padded."""
        return np.asarray(image.resize((self.size, self.size), self.resample))

    def crops(self, image: "Image") -> list["Image"]:
        """Pan and scan: a long image cut across into nearly square strips. Empty if it is too square or too small."""
        long, short = max(image.size), min(image.size)
        count = min(max(min(int(long / short + 0.5), long // self.min_crop_size), 2), self.max_crops)
        step = math.ceil(long / count)
        if long / short < self.min_ratio or min(step, short) < self.min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        wide = image.width >= image.height
        return [image.crop((start, 0, end, short) if wide else (0, start, short, end)) for start, end in spans]
