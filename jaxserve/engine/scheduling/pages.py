"""The page allocator and the prefix cache. Plain Python over integers.

A full page is known by a hash of all that decides its values: a salt, and every token and image up to its end. A page
is free, held by requests, or held by none but still cached; those last are evicted in least-recently-used order.
"""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.engine.scheduling.host_cache import Block, HostCache
from jaxserve.images.prompts import ImageSpan

RELEASED = 0
"""Stands in a page list for a page that has left the window. It is the spare page, which no request owns."""


class PoolKind(NamedTuple):
    """The layers that keep all positions, or those that keep the same window of them."""

    pages: int
    """Not counting the spare page."""
    window: int | None = None


@dataclass(eq=False)
class Holder:
    """A token sequence and its pages, one list for each pool kind."""

    tokens: list[int]
    salt: bytes = b""
    """Whatever changes the cached values besides the tokens."""
    pages: list[list[int]] = field(default_factory=list)
    unsent: list[tuple[int, int, int]] = field(default_factory=list)
    """(kind, index, page) entries that the device's page table has not been given."""
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    """How many pages were found in the prefix cache or offered to it."""
    added: list[tuple["PagePool", bytes]] = field(default_factory=list)
    """The cache entries that came from this holder."""
    epoch: int = 0
    images: Sequence[ImageSpan] = ()

    def cut_before(self, position: int) -> int:
        """`position`, or the start of an image that has to stay whole, if it is inside that."""
        return next((each.start for each in self.images if each.whole and each.start < position < each.end), position)

    def images_between(self, start: int, end: int) -> list[ImageSpan]:
        return [image for image in self.images if image.start < end and start < image.end]


class PagePool:
    """The pages of one kind, numbered from 1."""

    def __init__(self, kind: PoolKind, host: HostCache | None = None, number: int = 0) -> None:
        """The `host` keeps what it evicts, and knows it by `number`."""
        self.size, self.window = kind
        self._host, self._number = host, number
        self.free = list(range(self.size, 0, -1))
        self.evictable: OrderedDict[int, None] = OrderedDict()
        self.holders = [0] * (self.size + 1)
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    def take(self) -> int:
        if not self.free:
            key = self.key_of[next(iter(self.evictable))]
            if self._host is not None and not self.on_host(key):  # Those that will be evicted next fill its block.
                size = self._host.sizes[self._number].pages
                soon = (self.key_of[page] for page in itertools.islice(self.evictable, 4 * size))
                keys = itertools.islice(itertools.filterfalse(self.on_host, soon), size)
                self._host.keep(self._number, {each: self.page_of[each] for each in keys})
            self._evict(key)
        return self.hold(self.free.pop())

    def on_host(self, key: bytes) -> tuple[Block, int] | None:
        return None if self._host is None else self._host.find(self._number, key)

    def away(self, keys: Iterable[bytes]) -> dict[bytes, tuple[Block, int]]:
        """The places of those that only the host has."""
        return {key: place for key in keys if key not in self.page_of and (place := self.on_host(key))}

    def hold_cached(self, keys: Sequence[bytes], away: dict[bytes, tuple[Block, int]]) -> list[int]:
        """Their pages. Those that are `away` get new ones, which the next step fills before it runs."""
        pages = {key: self.hold(self.page_of[key]) for key in keys if key not in away}
        for key, place in away.items():
            assert self._host is not None
            self.remember(key, pages.setdefault(key, self.take()))
            self._host.restore(place, pages[key])
        return [pages[key] for key in keys]

    def hold(self, page: int) -> int:
        self.evictable.pop(page, None)
        self.holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self.key_of:
                self.evictable[page] = None
            else:
                self.free.append(page)

    def remember(self, key: bytes, page: int) -> bool:
        """False if another page has these values already."""
        if key in self.page_of:
            return False
        self.page_of[key], self.key_of[page] = page, key
        return True

    def forget(self, key: bytes) -> None:
        self._evict(key)
        if self._host is not None:
            self._host.forget(self._number, key)

    def _evict(self, key: bytes) -> None:
        if (page := self.page_of.pop(key, None)) is not None:
            del self.key_of[page]
            if page in self.evictable:
                del self.evictable[page]
                self.free.append(page)

    def forget_all(self) -> None:
        for key in list(self.page_of):
            self.forget(key)


class PageCache:
    def __init__(
        self,
        kinds: Iterable[PoolKind],
        page_size: int,
        reuse: bool = True,
        looks_ahead: bool = False,
        host: HostCache | None = None,
    ) -> None:
        """With `looks_ahead`, a page's values also depend on the token after it."""
        self.pools, self.host = [PagePool(kind, host, number) for number, kind in enumerate(kinds)], host
        self.page_size = page_size
        self._reuse, self._ahead = reuse, int(looks_ahead)
        self._epoch = 0

    def cached(self, holder: Holder, reusable: int) -> int:
        """The length of the longest cached prefix of at most `reusable` tokens."""
        if not self._reuse:
            return 0
        most, size = reusable // self.page_size, self.page_size
        here = self._match(holder, most, with_host=False)
        if self.host is None or (anywhere := self._match(holder, most)) == here:
            return here * size
        blocks = {block for pool, keys in self._needed(holder, anywhere) for block, _ in pool.away(keys).values()}
        return (anywhere if self.host.pays(blocks, here * size, anywhere * size) else here) * size

    def is_coming(self, holder: Holder, reusable: int, others: Iterable[Holder]) -> bool:
        """Whether one of `others`, which are attached, is about to lengthen `holder`'s cached prefix."""
        most = reusable // self.page_size
        return self._reuse and self._page_is_coming(holder, self._match(holder, most), most, others)

    def attach(self, holder: Holder, reusable: int, chunk: int, reserve: int) -> int | None:
        """Gives `holder` its longest cached prefix of at most `reusable` tokens, and returns that length.

        Returns None, and changes nothing, unless the rest of its tokens would fit too, `chunk` at a time, with
        `reserve` pages to spare.
        """
        hit = self.cached(holder, reusable) // self.page_size
        wanted = [(pool, keys, pool.away(keys)) for pool, keys in self._needed(holder, hit)]
        for pool, keys, away in wanted[: len(self.pools)]:
            needed = self._pages_for(len(holder.tokens)) - hit
            if pool.window is not None:
                needed = min(needed, window_pages(pool.window, chunk, self.page_size) - len(keys))
            taken = len(away) + sum(pool.page_of.get(key) in pool.evictable for key in keys)
            if needed + reserve > pool.available - taken:
                return None
        held = [pool.hold_cached(keys, away) for pool, keys, away in wanted]
        holder.pages = [[RELEASED] * (hit - len(pages)) + pages for pages in held[: len(self.pools)]]
        holder.unsent = [
            (kind, index, page) for kind, pages in enumerate(holder.pages) for index, page in enumerate(pages) if page
        ]
        holder.published, holder.epoch = hit, self._epoch
        return hit * self.page_size

    def grow(self, holder: Holder, length: int) -> bool:
        """Gives `holder` pages for `length` tokens, or returns False and changes nothing."""
        have = len(holder.pages[0])
        if length <= have * self.page_size:
            return True
        want = self._pages_for(length)
        if any(pool.available < want - have for pool in self.pools):
            return False
        for kind, pool in enumerate(self.pools):
            for index in range(have, want):
                holder.pages[kind].append(page := pool.take())
                holder.unsent.append((kind, index, page))
        return True

    def confirm(self, holder: Holder, length: int) -> None:
        """The first `length` tokens are stored and sound: caches their full pages, and lets go of those no
        window sees.
        """
        full = min(length, len(holder.tokens) - self._ahead) // self.page_size
        if full > holder.published and self._reuse and holder.epoch == self._epoch:
            self._extend_keys(holder, full)
            for kind, pool in enumerate(self.pools):
                for index in range(holder.published, full):
                    if pool.remember(holder.keys[index], holder.pages[kind][index]):
                        holder.added.append((pool, holder.keys[index]))
            holder.published = full
        for pool, pages in zip(self.pools, holder.pages, strict=True):
            if pool.window is not None:
                index = self._first_needed(pool, length) - 1
                while index >= 0 and pages[index] != RELEASED:
                    pool.release(pages[index])
                    pages[index] = RELEASED
                    index -= 1

    def detach(self, holder: Holder) -> None:
        for pool, pages in zip(self.pools, holder.pages, strict=True):
            for page in reversed(pages):  # The tail is then evicted before the head, without which it is of no use.
                if page != RELEASED:
                    pool.release(page)
        holder.pages, holder.unsent = [], []

    def retract(self, holder: Holder) -> None:
        """Removes from the prefix cache all that `holder` put there."""
        for pool, key in holder.added:
            pool.forget(key)

    def flush(self) -> None:
        """Empties the prefix cache. Holders that are attached now add nothing more to it."""
        self._epoch += 1
        for pool in self.pools:
            pool.forget_all()
        if self.host is not None:
            self.host.clear()

    def _needed(self, holder: Holder, hit: int) -> list[tuple[PagePool, list[bytes]]]:
        """What each pool must hold for a prefix of `hit` pages."""
        return [(pool, holder.keys[self._first_needed(pool, hit * self.page_size) : hit]) for pool in self.pools]

    def _page_is_coming(self, holder: Holder, index: int, most: int, others: Iterable[Holder]) -> bool:
        return index < most and any(
            o.published <= index < len(o.keys) and o.keys[index] == holder.keys[index] and o.epoch == self._epoch
            for o in others
        )

    def _match(self, holder: Holder, most: int, with_host: bool = True) -> int:
        """The most pages such that every kind has all that the next token would attend to."""
        self._extend_keys(holder, most)
        best, runs = 0, [0] * len(self.pools)
        for count, key in enumerate(holder.keys[:most], 1):
            usable = not holder.images or holder.cut_before(count * self.page_size) == count * self.page_size
            for kind, pool in enumerate(self.pools):
                runs[kind] = runs[kind] + 1 if key in pool.page_of or (with_host and pool.on_host(key)) else 0
                if runs[kind] < count - self._first_needed(pool, count * self.page_size):
                    if pool.window is None:
                        return best
                    usable = False
            best = count if usable else best
        return best

    def _extend_keys(self, holder: Holder, count: int) -> None:
        keys, size = holder.keys, self.page_size
        for index in range(len(keys), count):
            before = keys[-1] if keys else hashlib.blake2b(holder.salt, digest_size=16).digest()
            tokens = array("i", holder.tokens[index * size : (index + 1) * size + self._ahead])
            images = b"".join(image.digest for image in holder.images if image.start // size == index)
            keys.append(hashlib.blake2b(before + tokens.tobytes() + images, digest_size=16).digest())

    def _first_needed(self, pool: PagePool, position: int) -> int:
        """The first page that a token at `position` attends to."""
        return 0 if pool.window is None else max(position - pool.window + 1, 0) // self.page_size

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)


def window_pages(window: int, chunk: int, page_size: int) -> int:
    """The most pages of a window pool that one request needs for a step of `chunk` tokens."""
    return (window + chunk) // page_size + 2
