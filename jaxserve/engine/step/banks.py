"""The host's record of which images and adapters the device's banks hold."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxserve.engine.adapters import Adapters, Loaded, Ranks, widest_ranks
from jaxserve.engine.limits import IMAGE_BATCH_SIZES
from jaxserve.images.prompts import ImageSpan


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
    slots: np.ndarray
    pixels: np.ndarray


class ImageSlots:
    def __init__(self, slots: int) -> None:
        self.encoded = 0
        self._slots = LruSlots[bytes](slots)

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
            size = next(size for size in IMAGE_BATCH_SIZES if size <= len(left))
            taken, left = left[:size], left[size:]
            slots = np.array([self._slots[digest] for digest in taken], np.int32)
            batches.append(ImageBatch(slots=slots, pixels=np.stack([pixels[digest] for digest in taken])))
        return batches


class LoraInput(NamedTuple):
    ranks: Ranks
    writes: list[tuple[int, Loaded]]
    """The slots to fill before the step."""


class AdapterSlots:
    def __init__(self, count: int, adapters: Adapters) -> None:
        self._adapters, self._slots = adapters, LruSlots[Any](count)
        self._ranks: Ranks = ()

    def __getitem__(self, adapter: Any) -> int:
        return -1 if adapter is None else self._slots[adapter]

    def hold(self, adapters: list[Any]) -> LoraInput:
        """Gives each of one step's adapters a slot. Slots that grow do so for all that are loaded, to compile once."""
        if any(adapter not in self._slots for adapter in adapters):
            ranks = widest_ranks(map(dict, (self._ranks, self._adapters.widest(*adapters))))
            if ranks != self._ranks:
                self._ranks = ranks
                self._slots.clear()
            for pinned in self._adapters.pinned() & self._slots.keys():
                self._slots.move_to_end(pinned)
        return LoraInput(self._ranks, [(self._slots[adapter], adapter) for adapter in self._slots.hold(adapters)])
