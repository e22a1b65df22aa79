"""Putting images into a prompt: the text around each, its run of placeholders, and the pixels that the run
stands for.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine import checks
from jaxserve.engine.images import ImageProcessor, open_image
from jaxserve.engine.pages import ImageSpan
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.vision import ImageTokens

type View = tuple[bytes, np.ndarray]
"""The digest and the pixels of a whole image or of one crop."""


class ImagePrompts:
    """Gemma 3's conventions. One of these serves one call, whose prompts then share the images that they repeat."""

    def __init__(self, tokens: ImageTokens, processor: ImageProcessor, tokenizer: Tokenizer | None) -> None:
        self._tokens, self._processor = tokens, processor
        self._marker = None if tokenizer is None else tokenizer.decode([tokens.start])
        self._opened: dict[tuple[Any, bool], list[View]] = {}

    def build(
        self,
        prompt: str | list[int],
        sources: Sequence[Any],
        pan_and_scan: bool | None,
        encode: Callable[[str], list[int]],
    ) -> tuple[list[int], list[ImageSpan]]:
        """A text marks each image with the start token. Ids do too, or already have the placeholders."""
        crops = self._processor.pan_and_scan if pan_and_scan is None else checks.flag("pan_and_scan", pan_and_scan)
        images = [self._views(source, crops) for source in sources]
        ids = encode(self._framed(prompt, images)) if isinstance(prompt, str) else prompt
        return self._expanded(ids, [view for views in images for view in views])

    def _views(self, source: Any, crops: bool) -> list[View]:
        key = (source if isinstance(source, str | bytes) else id(source), crops)
        if key not in self._opened:
            image = open_image(source)
            squares = map(self._processor.resize, [image, *(self._processor.crops(image) if crops else ())])
            self._opened[key] = [(hashlib.sha256(pixels.tobytes()).digest(), pixels) for pixels in squares]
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
