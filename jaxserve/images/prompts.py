"""What the engine needs of a family that reads images, in order to put them into a prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jaxserve.errors import InvalidArgumentError


class ImageSpan(NamedTuple):
    """A run of placeholders. Its tokens see each other, so no chunk and no cached prefix may end inside it."""

    start: int
    end: int
    digest: bytes
    pixels: Any = None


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
