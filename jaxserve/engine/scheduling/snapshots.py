"""The prefix cache of a model with recurrent layers. Plain Python over integers.

A running request has one state, in its slot, which is only right for its newest token. A prefix can therefore be
reused only as far as a *snapshot*: a copy of the state at the end of a page, known by that page's key. Snapshots are
too large to keep for every page, so they are taken where a later request is likely to go on from.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.engine.scheduling.host_cache import HostCache
from jaxserve.engine.scheduling.pages import Holder, PageCache, PagePool, PoolKind

_REWRITTEN = 8
"""A chat template may write so many of a prompt's last tokens in another way once the answer follows them."""


class Moves(NamedTuple):
    """What a row does with snapshots, which are numbered from 1."""

    restores: int
    """The one that it starts from, or 0 to go on from its slot."""
    saves: list[tuple[int, int]]
    """(length, snapshot). Each is written only if the row passes that length."""


@dataclass
class _Claims:
    """An attached holder's snapshots."""

    stored: int
    """The length that was last confirmed."""
    restores: int
    """Held until its first row has been read."""
    wanted: list[int]
    """The lengths within its prompt at which it has yet to save."""
    saving: int = 0
    """How many its rows in flight write."""
    latest: int = 0
    """That of its output, which it holds."""


class SnapshotCache(PageCache):
    def __init__(
        self,
        kinds: Iterable[PoolKind],
        page_size: int,
        snapshots: int,
        reuse: bool = True,
        looks_ahead: bool = False,
        host: HostCache | None = None,
    ) -> None:
        super().__init__(kinds, page_size, reuse, looks_ahead, host)
        self.snapshots = PagePool(PoolKind(snapshots), host, len(self.pools))
        self._claims: dict[Holder, _Claims] = {}

    def is_coming(self, holder: Holder, reusable: int, others: Iterable[Holder]) -> bool:
        """Also waits for pages, which tell it where to save for those that come after it."""
        if not self._reuse:
            return False
        others, size = [other for other in others if other.epoch == self._epoch], self.page_size
        hit, most = self.cached(holder, reusable), reusable // size
        return self._page_is_coming(holder, super()._match(holder, most), most, others) or any(
            hit < length <= reusable and other.keys[length // size - 1] == holder.keys[length // size - 1]
            for other in others
            for length in self._claims[other].wanted
        )

    def attach(self, holder: Holder, reusable: int, chunk: int, reserve: int) -> int | None:
        if (hit := super().attach(holder, reusable, chunk, reserve)) is None:
            return None
        size, length, wanted = self.page_size, len(holder.tokens), []
        if self._reuse:
            # Where it parts from the cached prompts, and where its own next turn will part from it.
            last = (length - 1) // size * size
            points = {
                super()._match(holder, reusable // size) * size,
                last,
                last - size * (length - last <= _REWRITTEN),
            }
            wanted = sorted(point for point in points if point > hit)
            self._extend_keys(holder, last // size)
        restores = self.snapshots.page_of[holder.keys[hit // size - 1]] if hit else 0  # It is held already.
        self._claims[holder] = _Claims(hit, restores, wanted)
        return hit

    def moves(self, holder: Holder, start: int, end: int, *, fresh: bool, decodes: bool) -> Moves:
        """For a row that lies within `start` and `end`. Each of them is answered by one `finish_row`, in order."""
        claims, lengths = self._claims[holder], list[int]()
        if not decodes:
            lengths = [length for length in claims.wanted if start < length <= end]
        elif self.may_save(start, end) and self._may_follow(claims):
            lengths = [end - end % self.page_size]
        saves = [(length, self.snapshots.take()) for length in reversed(lengths) if self.snapshots.available]
        claims.saving += len(saves)
        return Moves(claims.restores * fresh, saves)

    def may_save(self, start: int, end: int) -> bool:
        """Whether a decode row might save a snapshot on this stretch. Those are planned step by step."""
        return self._reuse and end - end % self.page_size > start

    def finish_row(self, holder: Holder, moves: Moves, length: int | None, *, decodes: bool) -> None:
        """The row has been read, and the first `length` tokens are confirmed. None if nothing of it is to be kept."""
        claims, pool = self._claims[holder], self.snapshots
        if moves.restores:
            pool.release(claims.restores)
            claims.restores = 0
        for at, snapshot in reversed(moves.saves):
            claims.saving -= 1
            # It is void if the row began past it, or reached it only through a wrong draft or after a stop.
            is_sound = length is not None and claims.stored < at <= length and holder.epoch == self._epoch
            if is_sound and pool.remember(key := holder.keys[at // self.page_size - 1], snapshot):
                holder.added.append((pool, key))
                if decodes:
                    snapshot, claims.latest = claims.latest, snapshot
                    if snapshot in pool.key_of:
                        pool.forget(pool.key_of[snapshot])
            if snapshot:
                pool.release(snapshot)
        if length is not None:
            claims.stored, claims.wanted = length, [each for each in claims.wanted if each > length]

    def detach(self, holder: Holder) -> None:
        super().detach(holder)
        if latest := self._claims.pop(holder).latest:
            self.snapshots.release(latest)

    def flush(self) -> None:
        super().flush()
        self.snapshots.forget_all()

    def _may_follow(self, claims: _Claims) -> bool:
        """Outputs pass a page's end all the time, and would soon evict every prompt's snapshot. They get half."""
        following = (bool(each.latest or each.saving) for each in self._claims.values())
        return bool(claims.latest) or sum(following) < self.snapshots.size // 2

    def _needed(self, holder: Holder, hit: int) -> list[tuple[PagePool, list[bytes]]]:
        return [*super()._needed(holder, hit), (self.snapshots, holder.keys[max(hit - 1, 0) : hit])]

    def _match(self, holder: Holder, most: int, with_host: bool = True) -> int:
        pool = self.snapshots

        def has_snapshot(pages: int) -> bool:
            key = holder.keys[pages - 1]
            return key in pool.page_of or bool(with_host and pool.available and pool.on_host(key))

        while (most := super()._match(holder, most, with_host)) and not has_snapshot(most):
            most = max(filter(has_snapshot, range(1, most)), default=0)
        return most
