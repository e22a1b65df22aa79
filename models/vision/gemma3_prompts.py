"""How Gemma 3 has images in a prompt: the text around each, its run of placeholders, and the pixels for that run."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.open import open_image
from jaxserve.images.prompts import ImageSpan
from jaxserve.models.vision.gemma3_pixels import Gemma3Pixels

type View = tuple[bytes, np.ndarray]
"""The digest and the pixels of a whole image or of one crop."""


class ImageTokens(NamedTuple):
    """An image in a prompt is `start`, then `length` times `placeholder`, then `end`."""

    start: int
    placeholder: int
    end: int
    length: int


class Gemma3Prompts:
    """Gemma 3's `ImagePrompts`."""

    def __init__(self, tokens: ImageTokens, pixels: Gemma3Pixels, decode: Callable[[list[int]], str] | None) -> None:
        self._tokens, self._pixels = tokens, pixels
        self._marker = None if decode is None else decode([tokens.start])
        self._opened: dict[tuple[Any, bool], list[View]] = {}

    def build(
        self,
        prompt: str | list[int],
        sources: Sequence[Any],
        pan_and_scan: bool | None,
        encode: Callable[[str], list[int]],
    ) -> tuple[list[int], list[ImageSpan]]:
        """A text marks each image with the start token. Ids do too, or already have the placeholders."""
        crops = self._pixels.pan_and_scan if pan_and_scan is None else pan_and_scan
        images = [self._views(source, crops) for source in sources]
        ids = encode(self._framed(prompt, images)) if isinstance(prompt, str) else prompt
        return self._expanded(ids, [view for views in images for view in views])

    def _views(self, source: Any, crops: bool) -> list[View]:
        key = (source if isinstance(source, str | bytes) else id(source), crops)
        if key not in self._opened:
            image = open_image(source)
            squares = map(self._pixels.resize, [image, *(self._pixels.crops(image) if crops else ())])
            self._opened[key] = [(hashlib.sha256(pixels.tobytes()).digest(), pixels[None]) for pixels in squares]
        return self._opened[key]

    def _framed(self, text: str, images: list[list[View]]) -> str:
        """The words are those that the model was trained with.

        As text, the newlines can merge with their neighbours.
        """
        first, *rest = text.split(self._marker) if self._marker else [text]
        self._check_count(len(rest), len(images))
        one = f"\n\n{self._marker}\n\n"
        for (_, *crops), after in zip(images, rest, strict=True):
            cropped = f"Here is the original image {one} and here are some crops to help you see better "
            first += (cropped + " ".join([one] * len(crops)) if crops else one) + after
        return first

    def _expanded(self, ids: list[int], views: list[View]) -> tuple[list[int], list[ImageSpan]]:
        start, placeholder, end, count = self._tokens
        body = [*[placeholder] * count, end]
        self._check_count(ids.count(start), len(views))
        expanded: list[int] = []
        spans, done = [], 0
        for view in views:
            after = ids.index(start, done) + 1
            expanded += ids[done:after]
            spans.append(ImageSpan(len(expanded), len(expanded) + count, *view))
            expanded += body
            done = after + len(body) * (ids[after : after + len(body)] == body)
        expanded += ids[done:]
        if expanded.count(placeholder) != count * len(views):
            raise InvalidArgumentError(
                f"The prompt has image placeholders (id {placeholder}) that are not {count} in a row between the ids "
                f"{start} and {end}. Mark each image with id {start} alone, or pass the whole run."
            )
        return expanded, spans

    def _check_count(self, marked: int, given: int) -> None:
        if marked != given:
            marker = f"{self._marker} (id {self._tokens.start})" if self._marker else f"id {self._tokens.start}"
            raise InvalidArgumentError(
                f"image_data has {given} images, but the prompt has places for {marked}. Mark each image's place "
                f"with {marker}, or use image parts in chat messages."
            )


class Gemma3Processor:
    """Gemma 3's `ImageProcessor`."""

    def __init__(self, tokens: ImageTokens, pixels: Gemma3Pixels) -> None:
        self._tokens, self._pixels = tokens, pixels
        self.placeholder, self.scale, self.offset = tokens.placeholder, pixels.scale, pixels.offset

    def prompts(self, decode: Callable[[list[int]], str] | None) -> Gemma3Prompts:
        return Gemma3Prompts(self._tokens, self._pixels, decode)
