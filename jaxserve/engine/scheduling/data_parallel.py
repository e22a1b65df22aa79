"""Sharing requests among data-parallel groups, each with its own scheduler and pages. Plain Python over integers."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable

from jaxserve.engine.scheduling.pages import PageCache
from jaxserve.engine.scheduling.scheduler import Batch, Drafting, Scheduler, Sequence
from jaxserve.engine.scheduling.waiting import Waiting, gives_way


class DataParallelScheduler[S: Sequence]:
    """Requests wait here, in order, until some group could start them, so that no group is left with a long tail."""

    def __init__(
        self,
        caches: list[PageCache],
        max_running: int,
        chunk: int,
        step_tokens: int,
        drafting: Drafting,
        adapters: int,
        pinned: Callable[[], Collection[Hashable]] = tuple,
        image_tokens: float = math.inf,
    ) -> None:
        """`adapters` is the number of slots for them, and `pinned` gives those that always have one."""
        self.schedulers: list[Scheduler[S]] = [
            Scheduler(cache, max_running, chunk, step_tokens, drafting, self._adapter_fits, image_tokens)
            for cache in caches
        ]
        self._unplaced = Waiting[S]()
        self._max_running, self._chunk, self._adapters = max_running, chunk, adapters
        self._pinned, self.drafting = pinned, drafting

    @property
    def running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self.schedulers)

    @property
    def busiest(self) -> list[S]:
        """The running requests of the group that has the most."""
        return max((scheduler.running for scheduler in self.schedulers), key=len)

    def add(self, sequence: S) -> None:
        if len(self.schedulers) == 1:
            self.schedulers[0].add(sequence)
        else:
            self._unplaced.add(sequence)

    def schedule(self, most_tokens: int | None = None, depth: int = 0) -> list[Batch[S]] | None:
        """A batch for each group, empty for an idle one. None if all are idle."""
        if self._unplaced:
            self._place()
        batches = [scheduler.schedule(most_tokens, depth) or Batch([], []) for scheduler in self.schedulers]
        return batches if any(batch.rows for batch in batches) else None

    def lengthened(self, batches: list[Batch[S]], steps: int) -> list[Batch[S]]:
        """The latest batches as a loop of so many steps, or as they are if some row has no room for that."""
        pairs = list(zip(self.schedulers, batches, strict=True))
        fits = all(scheduler.has_room_for(batch, steps) for scheduler, batch in pairs)
        return [scheduler.lengthened(batch, steps if fits else 1) for scheduler, batch in pairs]

    def complete(self, batches: list[Batch[S]]) -> None:
        for scheduler, batch in zip(self.schedulers, batches, strict=True):
            if batch.rows:
                scheduler.complete(batch)

    def end(self, sequence: S, *, aborted: bool = False) -> None:
        if sequence in self._unplaced:
            self._unplaced.remove(sequence)
            sequence.ended, sequence.aborted = True, aborted
        else:
            self.schedulers[sequence.group].end(sequence, aborted=aborted)

    def preempt_all(self) -> None:
        """No step may be in flight."""
        for scheduler in self.schedulers:
            while scheduler.running:
                scheduler.requeue(scheduler.running[-1])

    def retract(self, sequence: S) -> None:
        self.schedulers[sequence.group].cache.retract(sequence)

    def flush(self) -> None:
        for scheduler in self.schedulers:
            scheduler.cache.flush()

    def _adapter_fits(self, adapter: Hashable) -> bool:
        """All groups share the device's slots."""
        running = {s.adapter for group in self.schedulers for s in group.running}
        return len(running - {None} | {adapter, *self._pinned()}) <= self._adapters

    def _place(self) -> None:
        """Each goes to the group that holds the fewest tokens, less those of its prompt that the group has cached."""
        groups = self.schedulers
        held = [[*group.running, *group.waiting] for group in groups]
        shares = [Counter(s.caller for s in own) for own in held]
        overall = Counter(s.caller for own in held for s in own)
        backlog = [sum(len(s.tokens) for s in group.waiting) for group in groups]
        load = [sum(len(s.tokens) for s in group.running) for group in groups]
        while self._unplaced:
            sequence = next(self._unplaced.in_turn(overall))
            costs = [
                (load[index] + backlog[index] - group.cache.cached(sequence, sequence.reusable()), index)
                for index, group in enumerate(groups)
                if (backlog[index] < self._chunk and len(held[index]) < self._max_running)
                or gives_way(held[index], sequence, shares[index])
            ]
            if not costs:
                return
            sequence.group = index = min(costs)[1]
            self._unplaced.remove(sequence)
            groups[index].add(sequence)
            held[index].append(sequence)
            shares[index][sequence.caller] += 1
            overall[sequence.caller] += 1
            backlog[index] += len(sequence.tokens)
