"""What the engine needs of a family that reads images, in order to put them into a prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxserve.errors import InvalidArgumentError


class ImageSpan(NamedTuple):
    """A run of placeholders."""

    start: int
    end: int
    digest: bytes
    pixels: Any = None
    """`[units, *ImageShapes.unit]`."""
    grid: tuple[int, int] = (0, 0)
    """The rows and the columns of its tokens."""
    whole: bool = True
    """Its tokens see each other, so no chunk and no cached prefix may end inside it."""
    adapter: Any = None
    """The one whose own tower encodes it."""


class ImageShapes(NamedTuple):
    """How a family's encoder takes pixels, and how its decoder sees the tokens."""

    unit: tuple[int, ...]
    """The shape of a unit of pixels: a square that the tower reads alone, or else the cell of one token."""
    unit_tokens: int
    unit_patches: int
    buckets: tuple[int, ...]
    """The numbers of units that it is compiled for, rising. The last holds any one image."""
    most_tokens: int
    """Of one image or tile."""
    width: int
    """Of a token's vector. Any more than the hidden size is added after the decoder's first layers."""
    whole: bool = False
    """As for an `ImageSpan`."""
    on_grid: bool = False
    """Rope turns a token by its time, row and column, and the text after an image goes on from its longer side."""

    def within(self, context: int) -> "ImageShapes":
        """Without the sizes that no prompt can have. An encoder of squares takes those of several prompts at once."""
        if self.unit_tokens > 1 or context >= self.most_tokens:
            return self
        return self._replace(buckets=(*(size for size in self.buckets if size < context), context), most_tokens=context)

    def tokens_in_step(self, chunk: int) -> int:
        """The most tokens of all the images that a step has any part of. A chunk may begin and end inside one."""
        return chunk if self.whole else chunk + 2 * self.most_tokens


def rope_offsets(images: Sequence[ImageSpan]) -> np.ndarray:
    """On a grid, each position's time, row and column, less the position. The last entry holds for all after it."""
    offsets = np.zeros((images[-1].end + 1, 3), np.int32)
    shift = done = 0
    for start, end, _, _, (rows, columns), *_ in images:
        index = np.arange(end - start)
        offsets[done:start] = shift
        offsets[start:end] = shift - index[:, None] + np.column_stack((0 * index, *np.divmod(index, columns)))
        shift, done = shift + max(rows, columns) - (end - start), end
    offsets[done:] = shift
    return offsets


class ImagePrompts(Protocol):
    """It serves one call, whose prompts then share the images that they repeat."""

    def build(
        self,
        prompt: str | list[int],
        sources: Sequence[Any],
        pan_and_scan: bool | None,
        encode: Callable[[str], list[int]],
    ) -> tuple[list[int], list[ImageSpan]]:
        """The prompt's ids, with a run of placeholders for each image or crop, and where those runs lie.

        `sources` are for `open_image`. `pan_and_scan` is None for the checkpoint's own default.
        """


class ImageProcessor(Protocol):
    """A family's conventions for images, with one checkpoint's settings. `ImageEncoder.processor` makes it.

    Pixels stay bytes on the host. The encoder's input is `pixels * scale + offset`, by channel.
    """

    @property
    def placeholder(self) -> int:
        """The id of each of an image's tokens. It may lie outside the vocabulary."""

    @property
    def scale(self) -> tuple[float, ...]: ...

    @property
    def offset(self) -> tuple[float, ...]: ...

    def prompts(self, decode: Callable[[list[int]], str] | None) -> ImagePrompts:
        """For one call. `decode` is the tokenizer's, or None if there is no tokenizer."""


def images_per_prompt(image_data: Any, count: int, single: bool) -> list[list[Any]]:
    """A list is one prompt's images if there is one prompt, and else has an entry for each. One image goes to all."""

    def as_images(entry: Any) -> list[Any]:
        return [] if entry is None else list(entry) if isinstance(entry, list | tuple) else [entry]

    if single or not isinstance(image_data, list | tuple):
        return [as_images(image_data)] * count
    if len(image_data) != count:
        raise InvalidArgumentError(
            f"image_data has {len(image_data)} entries for {count} prompts. Pass one for each: an image, a list "
            "or None."
        )
    return [as_images(entry) for entry in image_data]
