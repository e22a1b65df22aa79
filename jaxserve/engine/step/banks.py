"""The host's record of which images and adapters the device's banks hold."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxserve.engine.adapters import Adapters, Loaded, Ranks, widest_ranks
from jaxserve.engine.step.programs.variants import IMAGES_AT_ONCE
from jaxserve.images.prompts import ImageShapes, ImageSpan


class LruSlots[K: Hashable](OrderedDict[K, int]):
    """Slots, least recently used first. One can be reused at once, since the device runs the steps in order."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def hold(self, keys: Iterable[K]) -> list[K]:
        """Gives each of one step's keys a slot. Returns those whose slots have to be filled first."""
        wanted = dict.fromkeys(keys)
        new = [key for key in wanted if key not in self]
        for key in filter(self.__contains__, wanted):
            self.move_to_end(key)
        for key in new:
            self[key] = self.popitem(last=False)[1] if len(self) == self._size else len(self)
        return new


class ImageBatch(TypedDict):
    """Padded to one of the encoder's buckets."""

    rows: np.ndarray
    pixels: np.ndarray
    grids: np.ndarray
    adapter: Loaded | None
    """One that has its own tower."""


class ImageRows:
    """An image has a row of the bank for each of its tokens, anywhere. The least recently used give theirs up."""

    def __init__(self, shapes: ImageShapes | None, rows: int) -> None:
        self.encoded = 0
        self._shapes, self._size = shapes, rows
        self.clear()

    def __getitem__(self, image: ImageSpan) -> np.ndarray:
        return self._held[image.digest]

    def clear(self) -> None:
        self._held, self._free = OrderedDict[bytes, np.ndarray](), np.arange(self._size, dtype=np.int32)

    def hold(self, images: Sequence[ImageSpan]) -> list[ImageBatch]:
        """Gives rows to each of one step's images. Returns those that have to be encoded first."""
        wanted = {image.digest: image for image in images}
        new = [image for image in wanted.values() if image.digest not in self._held]
        for digest in filter(self._held.__contains__, wanted):
            self._held.move_to_end(digest)
        for image in new:
            while len(self._free) < image.end - image.start:
                self._free = np.concatenate((self._free, self._held.popitem(last=False)[1]))
            rows, self._free = np.split(self._free, [image.end - image.start])
            self._held[image.digest] = rows.copy()
        self.encoded += len(new)
        adapters = dict.fromkeys(image.adapter for image in new)
        return [batch for own in adapters for batch in self._batches([each for each in new if each.adapter is own])]

    def _batches(self, left: list[ImageSpan]) -> Iterator[ImageBatch]:
        """Each fills the largest bucket that the images left can, as far as they fit it."""
        while left and (shapes := self._shapes) is not None:
            ends = list(itertools.accumulate(len(image.pixels) for image in left[:IMAGES_AT_ONCE]))
            filled = shapes.buckets[max(bisect.bisect_right(shapes.buckets, ends[-1]) - 1, 0)]
            count = max(bisect.bisect_right(ends, filled), 1)
            taken, left = left[:count], left[count:]
            units = shapes.buckets[bisect.bisect_left(shapes.buckets, ends[count - 1])]
            yield ImageBatch(
                rows=_padded([self[image] for image in taken], units * shapes.unit_tokens, self._size),
                pixels=_padded([image.pixels for image in taken], units, 0),
                grids=_padded([np.array([image.grid], np.int32) for image in taken], min(units, IMAGES_AT_ONCE), 0),
                adapter=taken[0].adapter,
            )


def _padded(arrays: list[np.ndarray], length: int, value: int) -> np.ndarray:
    padding = np.full((length - sum(map(len, arrays)), *arrays[0].shape[1:]), value, arrays[0].dtype)
    return np.concatenate((*arrays, padding))


class LoraInput(NamedTuple):
    ranks: Ranks
    writes: list[tuple[int, Loaded]]
    """The slots to fill before the step."""
    own: list[tuple[int, Loaded]]
    """The slot of each adapter that brings weights of its own to the trunk."""


class AdapterSlots:
    def __init__(self, count: int, adapters: Adapters) -> None:
        self._adapters, self._slots = adapters, LruSlots[Any](count)
        self._ranks: Ranks = ()

    def __getitem__(self, adapter: Any) -> int:
        return -1 if adapter is None else self._slots[adapter.number]

    def hold(self, adapters: list[Any]) -> LoraInput:
        """Gives each of one step's adapters a slot. Slots that grow do so for all that are loaded, to compile once."""
        if any(adapter.number not in self._slots for adapter in adapters):
            ranks = widest_ranks(map(dict, (self._ranks, self._adapters.widest(*adapters))))
            if ranks != self._ranks:
                self._ranks = ranks
                self._slots.clear()
            for pinned in {each.number for each in self._adapters.pinned()} & self._slots.keys():
                self._slots.move_to_end(pinned)
        new = self._slots.hold(each.number for each in adapters)
        writes = [(self[each], each) for each in adapters if each.number in new]
        own = [(self[each], each) for each in adapters if each.own_in_trunk]
        return LoraInput(self._ranks, writes, sorted(own, key=lambda pair: str(list(pair[1].own_in_trunk))))
