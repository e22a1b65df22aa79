"""The host's record of cached pages that have been copied to its own memory. Plain Python over integers.

Pages go there and come back in *blocks*, since one copy of many pages is much quicker than many copies.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class BlockSize(NamedTuple):
    pages: int
    bytes: int


@dataclass(eq=False)
class Block:
    pool: int
    """A kind of pages or, after the last of those, the snapshots."""
    keys: list[bytes]
    arrays: Any = None
    """Set once the block is on its way. They are freed with it."""


class Copy(NamedTuple):
    """One that restores may write over the pages of one that leaves before the same step."""

    block: Block
    pages: Sequence[int]
    """For each of the block's keys, a page on the device, or 0 for none."""
    restores: bool


class HostCache:
    def __init__(self, room: int, sizes: Sequence[BlockSize], bytes_for_a_token: tuple[float, float]) -> None:
        """`sizes` are by pool. Computing the token at position p takes as long as copying `a + b * p` bytes."""
        self.sizes, self._room, self._costs = sizes, room, bytes_for_a_token
        self.held = 0
        self._blocks = OrderedDict[Block, None]()
        self._places: dict[tuple[int, bytes], tuple[Block, int]] = {}
        self._leaving: list[Copy] = []
        self._returning: dict[Block, list[int]] = {}

    def find(self, pool: int, key: bytes) -> tuple[Block, int] | None:
        return self._places.get((pool, key))

    def pays(self, blocks: Iterable[Block], start: int, end: int) -> bool:
        """Whether copying these back is quicker than computing the tokens from `start` to `end`."""
        each, growth = self._costs
        computing = (end - start) * (each + growth * (start + end) / 2)
        return sum(self.sizes[block.pool].bytes for block in blocks) < computing

    def keep(self, pool: int, pages: dict[bytes, int]) -> None:
        """Copies up to a block of pages, in place of the blocks that were least recently used."""
        block = Block(pool, list(pages))
        self._blocks[block], self.held = None, self.held + self.sizes[pool].bytes
        self._places |= {(pool, key): (block, index) for index, key in enumerate(pages)}
        self._leaving.append(Copy(block, list(pages.values()), False))
        while self.held > self._room:
            oldest, _ = self._blocks.popitem(last=False)
            self.held -= self.sizes[oldest.pool].bytes
            for key in oldest.keys:
                if (self.find(oldest.pool, key) or (None,))[0] is oldest:
                    self.forget(oldest.pool, key)

    def restore(self, place: tuple[Block, int], page: int) -> None:
        block, index = place
        self._returning.setdefault(block, [0] * len(block.keys))[index] = page
        if block in self._blocks:
            self._blocks.move_to_end(block)

    def forget(self, pool: int, key: bytes) -> None:
        self._places.pop((pool, key), None)

    def clear(self) -> None:
        self._blocks.clear()
        self._places.clear()
        self._leaving.clear()
        self.held = 0

    def take_copies(self) -> list[Copy]:
        copies = self._leaving + [Copy(block, pages, True) for block, pages in self._returning.items()]
        self._leaving, self._returning = [], {}
        return copies
