"""Prompts that mark each image's place with its placeholder, as those of most families do."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.open import open_image
from jaxserve.images.prompts import ImageSpan

if TYPE_CHECKING:
    from PIL.Image import Image


class Framed(NamedTuple):
    """One image as a model sees it."""

    views: list[ImageSpan]
    """Of the whole image or its tiles, each as if it began a prompt."""
    frame: list[str | int]
    """The text and the ids that take the mark's place, with one placeholder for each view."""


def view_of(pixels: np.ndarray, grid: tuple[int, int], *, whole: bool = False) -> ImageSpan:
    digest = hashlib.sha256(b"%d %d " % grid)
    digest.update(np.ascontiguousarray(pixels).data)
    return ImageSpan(0, grid[0] * grid[1], digest.digest(), pixels, grid, whole)


@dataclass(frozen=True)
class FramingProcessor:
    """An `ImageProcessor`."""

    placeholder: int
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    frame: Callable[["Image"], Framed]

    def prompts(self, decode: Callable[[list[int]], str] | None) -> "_FramedPrompts":
        return _FramedPrompts(self, decode)


class _FramedPrompts:
    def __init__(self, processor: FramingProcessor, decode: Callable[[list[int]], str] | None) -> None:
        self._placeholder, self._frame, self._decode = processor.placeholder, processor.frame, decode
        self._mark = decode and decode([processor.placeholder])
        self._opened: dict[Any, Framed] = {}

    def build(
        self,
        prompt: str | list[int],
        sources: Sequence[Any],
        pan_and_scan: bool | None,
        encode: Callable[[str], list[int]],
    ) -> tuple[list[int], list[ImageSpan]]:
        """Ids bring their own frames, with one placeholder or the whole run for each view."""
        if pan_and_scan:
            raise InvalidArgumentError("pan_and_scan is for Gemma 3. This model keeps an image's shape. Leave it out.")
        images = list(map(self._framed, sources))
        ids = encode(self._with_frames(prompt, images)) if isinstance(prompt, str) else prompt
        views, marks = [view for image in images for view in image.views], ids.count(self._placeholder)
        if marks not in (len(views), total := sum(view.end for view in views)):
            raise self._mismatch(len(images), marks, f"They need {len(views)}, or else all their {total} tokens.")
        expanded, spans, done = list[int](), [], 0
        for view in views:
            start, given = ids.index(self._placeholder, done), 1 if marks == len(views) else view.end
            if ids[start : start + given] != [self._placeholder] * given:
                raise self._mismatch(len(images), marks, f"Those from {start} on must be {given} in a row.")
            expanded += ids[done:start]
            spans.append(view._replace(start=len(expanded), end=len(expanded) + view.end))
            expanded += [self._placeholder] * view.end
            done = start + given
        return expanded + ids[done:], spans

    def _framed(self, source: Any) -> Framed:
        if (key := source if isinstance(source, str | bytes) else id(source)) not in self._opened:
            self._opened[key] = self._frame(open_image(source))
        return self._opened[key]

    def _with_frames(self, text: str, images: list[Framed]) -> str:
        """As text, so that a frame's newlines can merge with their neighbours."""
        if not self._mark or self._decode is None:
            return text
        first, *rest = text.split(self._mark)
        if len(rest) != len(images):
            raise self._mismatch(len(images), len(rest), "Mark each image's place once, or use image parts in a chat.")
        for image, after in zip(images, rest, strict=True):
            first += "".join(part if isinstance(part, str) else self._decode([part]) for part in image.frame) + after
        return first

    def _mismatch(self, images: int, marks: int, remedy: str) -> InvalidArgumentError:
        mark = f"{self._mark} (id {self._placeholder})" if self._mark else f"id {self._placeholder}"
        return InvalidArgumentError(f"image_data has {images} images, but the prompt has {marks} of {mark}. {remedy}")
