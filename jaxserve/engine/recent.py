"""Which of many things, such as images or adapters, a bank of a few slots on the device holds."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class Recent[K: Hashable](OrderedDict[K, int]):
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
