"""Decides what each step runs. Plain Python over integers.

Requests start in the order of `Waiting`, except that one waits for a prefix that another is computing.
Every running request decodes in every step, and prompt chunks fill the rest.
The scheduler works ahead of the device: it plans a step while the one before is still *in flight*, not yet read.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.engine.scheduling.host_cache import Copy
from jaxserve.engine.scheduling.pages import Holder, PageCache
from jaxserve.engine.scheduling.snapshots import Moves, SnapshotCache
from jaxserve.engine.scheduling.waiting import Waiting, gives_way
from jaxserve.images.prompts import ImageSpan


@dataclass(eq=False)
class Sequence(Holder):
    """All that the scheduler knows of a request."""

    max_length: int = 0
    """It ends when it has this many tokens."""
    reach: int = 0
    """Its drafts may go past that, up to this length. Its last rounds can then be whole ones, and run in a loop."""
    cached_tokens: int | None = None
    """The prefix that its first admission found."""
    group: int = 0
    slot: int = -1
    prefill_end: int = 0
    """Its length when last admitted. Later tokens are fed from the device, where they were sampled."""
    dispatched: int = 0
    """Its length once the steps in flight are done, if they accept all of its drafts."""
    in_flight: int = 0
    """Its tokens in those steps."""
    in_doubt: int = 0
    """The drafts among those."""
    priority: int = 0
    caller: Hashable = None
    paused: bool = False
    """It keeps its slot and pages, but does not decode."""
    adapter: Hashable = None
    overtaken: int = 0
    """How many have started while it waited for a place for its adapter."""
    ended: bool = False
    aborted: bool = False
    """Nobody checks the results of its steps any more, so their pages are not cached."""
    restart_at: int | None = None
    """Once it has more tokens than this, all of them have to be computed again."""

    def restart(self) -> None:
        self.restart_at, self.keys = None, []

    def drafts(self, depth: int) -> int:
        """How many it would have in the next round, if that drafts to this depth."""
        return depth

    def reusable(self) -> int:
        """How many positions may come from the prefix cache. The last never does, since its logits are needed."""
        return len(self.tokens) - 1


class Row[S: Sequence](NamedTuple):
    """One sequence's tokens in a step: a chunk of its prompt, or its last token with any drafts."""

    sequence: S
    start: int
    """For a decode row, only an upper bound: the device knows how many drafts the step before accepted."""
    size: int
    """For a decode row, its last token and its drafts."""
    fresh: bool
    """The first row since the sequence was given its slot."""

    @property
    def decodes(self) -> bool:
        return self.start >= self.sequence.prefill_end

    @property
    def images(self) -> list[ImageSpan]:
        """Those that it has any part of."""
        return self.sequence.images_between(self.start, self.start + self.size)

    @property
    def yields_token(self) -> bool:
        return self.decodes or self.sequence.prefill_end <= self.start + self.size < self.sequence.max_length


class Batch[S: Sequence](NamedTuple):
    """One group's part of a step."""

    rows: list[Row[S]]
    page_updates: list[tuple[int, int, int, int]]
    """(kind, slot, index, page) entries for the device's page table."""
    moves: tuple[Moves, ...] = ()
    """For each row, if the model has recurrent layers."""
    copies: tuple[Copy, ...] = ()
    """Between the device and the host's cache, to be made before the step."""
    steps: int = 1
    """Above 1, every row decodes so many times, one after the other."""

    def steps_left(self) -> float:
        """How many times, this one included, every row could decode before one is sure to have ended or has no room."""
        return 1 + min((min(_room(s) // size, _needed(s)) for s, _, size, _ in self.rows), default=math.inf)


class Drafting(NamedTuple):
    steps: int
    max_running: int
    in_all: int

    def most(self, running: int) -> int:
        """The drafts that each of so many requests may have in a round."""
        return min(self.steps, self.in_all // running) if 0 < running <= self.max_running else 0


NO_DRAFTS = Drafting(0, 0, 0)
_MOST_OVERTAKEN = 256


class Scheduler[S: Sequence]:
    """The caller ensures that a sequence of `max_length` would fit if it ran alone. Then every sequence ends."""

    def __init__(
        self,
        cache: PageCache,
        max_running: int,
        chunk: int,
        step_tokens: int,
        drafting: Drafting = NO_DRAFTS,
        adapter_fits: Callable[[Hashable], bool] = lambda _: True,
        image_tokens: float = math.inf,
    ) -> None:
        """A chunk holds any image that stays whole, and a step holds a chunk, or that image beside every decode row.

        The images that a step has any part of have at most `image_tokens` in all, which is enough for any one chunk.
        """
        self.cache = cache
        self._snapshots = cache if isinstance(cache, SnapshotCache) else None
        self.waiting = Waiting[S]()
        self.running: list[S] = []
        self._slots_of = Counter[Hashable]()
        """By caller."""
        self.preemptions = 0
        self._chunk = chunk
        self._step_tokens, self._image_tokens = step_tokens, image_tokens
        self._drafting, self._adapter_fits = drafting, adapter_fits
        self._free_slots = list(range(max_running, 0, -1))  # Slot 0 is spare, for padding rows.
        self._steps_in_flight = 0
        self._blocked: S | None = None
        """The last to find no slot or no pages."""

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def schedule(self, most_tokens: int | None = None, depth: int = 0) -> Batch[S] | None:
        """The next step, drafted to `depth`. None if nothing can run, or nothing before the step in flight is read.

        `most_tokens` makes it smaller than usual, but must leave room for every decode row and an image beside them.
        """
        self._step_tokens = most_tokens or self._step_tokens
        blocked = self._blocked
        if blocked and blocked in self.waiting and gives_way(self.running, blocked, self._slots_of):
            if self._steps_in_flight:
                return None
            self._preempt()
        self._blocked = None
        preemptions = self.preemptions
        drafts = self._drafting.most(len(self.running))
        while (rows := self._continue_running(drafts, depth)) is None:
            if self._steps_in_flight:
                return None  # It may free pages, and a victim's own pages cannot be reused until it is read.
            if not drafts:
                self._preempt()
            drafts = 0
        if preemptions == self.preemptions:
            self._admit(rows)
        if not rows:
            return None

        moves = () if self._snapshots is None else tuple(_moves(self._snapshots, row) for row in rows)
        self._steps_in_flight += 1
        return self._dispatched(Batch(rows, [], moves), 1)

    def has_room_for(self, batch: Batch[S], steps: int) -> bool:
        """Whether the latest batch can be `lengthened` so far. It takes the pages for that."""
        snapshots = self._snapshots
        return (
            not any(moves.saves for moves in batch.moves)
            and not (snapshots and any(snapshots.may_save(r.start, r.start + steps * r.size) for r in batch.rows))
            and all(row.decodes for row in batch.rows)
            and batch.steps_left() >= steps
            and all(self.cache.grow(row.sequence, row.start + steps * row.size) for row in batch.rows)
        )

    def lengthened(self, batch: Batch[S], steps: int) -> Batch[S]:
        return self._dispatched(batch._replace(steps=steps), steps - 1)

    def _dispatched(self, batch: Batch[S], steps: int) -> Batch[S]:
        """Counts its rows so many times more, and adds the pages that the device does not know of."""
        for sequence, start, size, _ in batch.rows:
            sequence.dispatched += size * steps
            sequence.in_flight += size * steps
            if size > 1 and start >= sequence.prefill_end:
                sequence.in_doubt += (size - 1) * steps
            if sequence.unsent:
                batch.page_updates.extend((kind, sequence.slot, index, page) for kind, index, page in sequence.unsent)
                sequence.unsent = []
        return batch._replace(copies=(*batch.copies, *self.cache.host.take_copies())) if self.cache.host else batch

    def complete(self, batch: Batch[S]) -> None:
        """Call once the step's tokens are appended, and the sequences that they finish are ended."""
        self._steps_in_flight -= 1
        for index, (sequence, start, size, _) in enumerate(batch.rows):
            sequence.in_flight -= size * batch.steps
            # What was stored past a wrong draft or a stop is not cached.
            end = len(sequence.tokens) - 1 if (decodes := start >= sequence.prefill_end) else start + size
            sequence.dispatched = end + sequence.in_flight
            sequence.in_doubt -= (size - 1) * batch.steps * decodes
            if not sequence.aborted:
                self.cache.confirm(sequence, end)
            if self._snapshots is not None:
                sound = None if sequence.aborted else end
                self._snapshots.finish_row(sequence, batch.moves[index], sound, decodes=decodes)
            if sequence.ended and not sequence.in_flight:
                self._release(sequence)
            elif not sequence.ended and len(sequence.tokens) > (sequence.restart_at or math.inf):
                self.requeue(sequence)
                sequence.restart()

    def end(self, sequence: S, *, aborted: bool = False) -> None:
        """Stops scheduling `sequence`. Its pages are released once no step in flight touches them."""
        sequence.ended, sequence.aborted = True, aborted
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._stop_running(sequence)
            if not sequence.in_flight:
                self._release(sequence)

    def _continue_running(self, drafts: int, depth: int) -> list[Row[S]] | None:
        """A row for each running sequence with work left, or None if pages run out."""
        rows = [
            Row(s, s.dispatched, min(room, 1 + min(drafts, s.drafts(depth))) if drafts and needed > 1 else 1, False)
            for s in self.running
            if s.prefill_end <= s.dispatched and not s.paused and (needed := _needed(s)) > 0 and (room := _room(s)) > 0
        ]
        free = self._step_tokens - (sum(row.size for row in rows) if drafts else len(rows))
        for sequence in self.running:
            if (size := min(sequence.prefill_end - sequence.dispatched, self._chunk)) > 0:
                end = sequence.cut_before(sequence.dispatched + min(size, free))
                rows.append(Row(sequence, sequence.dispatched, end - sequence.dispatched, False))
        return rows if all(self.cache.grow(row.sequence, row.start + row.size) for row in rows) else None

    def _admit(self, rows: list[Row[S]]) -> None:
        if self.waiting and not self._free_slots:
            self._blocked = next(self.waiting.in_turn(self._slots_of))
        # An image can cut a chunk short. Still only one prompt at a time is left part-way.
        if not self.waiting or any(row.start + row.size < row.sequence.prefill_end for row in rows):
            return
        prefill = sum(row.size for row in rows if not row.decodes)
        budget = min(self._chunk - prefill, self._step_tokens - sum(row.size for row in rows))
        passed, without_adapter = 0, list[S]()
        # Those that are passed over keep their claim to a slot, which also bounds this loop.
        for sequence in list(itertools.islice(self.waiting.in_turn(self._slots_of), len(self._free_slots))):
            if budget <= 0:
                return
            if sequence.adapter is not None and not self._adapter_fits(sequence.adapter):
                if sequence.overtaken >= _MOST_OVERTAKEN:
                    return
                without_adapter.append(sequence)
                continue
            if self.cache.is_coming(sequence, sequence.reusable(), self.running):
                passed += 1
                continue
            length = len(sequence.tokens)
            if sequence.images and not self._images_fit(sequence, budget, rows):
                return
            # A page in reserve for each running request keeps a newcomer from being preempted at once.
            hit = self.cache.attach(sequence, sequence.reusable(), self._chunk, reserve=len(self.running) + passed)
            if hit is None:
                self._blocked = sequence
                return
            size = sequence.cut_before(min(length, hit + budget)) - hit
            self.cache.grow(sequence, hit + size)
            sequence.slot, sequence.prefill_end, sequence.dispatched = self._free_slots.pop(), length, hit
            if sequence.cached_tokens is None:
                sequence.cached_tokens = hit
            for earlier in without_adapter:
                earlier.overtaken += 1
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._slots_of[sequence.caller] += 1
            rows.append(Row(sequence, hit, size, True))
            budget = budget - size if hit + size == length else 0

    def _images_fit(self, sequence: S, budget: int, rows: list[Row[S]]) -> bool:
        start = self.cache.cached(sequence, sequence.reusable())
        end = sequence.cut_before(start + budget)
        images = [*sequence.images_between(start, end), *(image for row in rows for image in row.images)]
        return (
            end > start and sum({each.digest: each.end - each.start for each in images}.values()) <= self._image_tokens
        )

    def _preempt(self) -> None:
        """The newest sequence of the caller with the most slots, among those of the lowest priority."""
        self.requeue(min(reversed(self.running), key=lambda s: (s.priority, -self._slots_of[s.caller])))
        self.preemptions += 1

    def requeue(self, sequence: S) -> None:
        self._stop_running(sequence)
        self._release(sequence)
        self.waiting.add(sequence, first=True)

    def _stop_running(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._slots_of[sequence.caller] -= 1
        if not self._slots_of[sequence.caller]:
            del self._slots_of[sequence.caller]

    def _release(self, sequence: S) -> None:
        self.cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1


def _room(sequence: Sequence) -> int:
    """How many more tokens it may be given to decode from."""
    return min((sequence.reach or sequence.max_length) - 1, sequence.restart_at or 2**31) - sequence.dispatched


def _needed(sequence: Sequence) -> int:
    """How many more steps it would take if all its drafts were wrong, those in flight too."""
    return sequence.max_length - 1 - sequence.dispatched + sequence.in_doubt


def _moves[S: Sequence](cache: SnapshotCache, row: Row[S]) -> Moves:
    sequence, start, size, fresh = row
    # A step in flight adds at least one token, and only its drafts are in doubt.
    earliest = len(sequence.tokens) - (not sequence.in_flight) if row.decodes else start
    return cache.moves(sequence, earliest, start + size, fresh=fresh, decodes=row.decodes)
